"""Chooses how a list reaches the model: whole, slimmed, or in batches and then as their notes."""

from collections import Counter

from stepline.agents.models import tokens
from stepline.agents.models.prompts import ShownList
from stepline.agents.models.provider_errors import OVERFLOW
from stepline.agents.program import EVENT_LIST, Context
from stepline.agents.prompting import documents
from stepline.agents.prompting.attachments import Shown
from stepline.agents.prompting.documents import Document
from stepline.schemas.errors import StepFailed
from stepline.schemas.support import exact_json
from stepline.state.journal.entries import Entry, Fit
from stepline.tools.policy.screening import WARNING

from .batches import Batches
from .lists import Listing

_MOST_LEVELS = 8
_VERDICTS_TALLIED = 12
_IDS_JOURNALED = 20


class Fitting:
    def __init__(self, context: Context, listing: Listing, background: Shown, round: int) -> None:
        self.listing = listing
        self._context = context
        self._background = background
        self._round = round
        self._choices = 0
        # What stands for the list at present: its records, or the notes of the last level.
        self._items = listing.records
        self._level = 0
        self._tally: Counter[str] = Counter()
        self._summarised_size = float("inf")
        self.document: Document = {}
        self.shown: ShownList

    @property
    def size(self) -> int:
        return tokens.most(documents.render(self.document))

    async def fit(self, room: float, *, overflowed: bool = False) -> None:
        """Set `document` and `shown`. Each choice is journaled, so that a replay makes the same."""
        run = self._context.run
        while True:
            self._choices += 1
            path = f"{self.listing.path}/fit{self._choices}"

            async def record(path: str = path) -> Entry:
                try:
                    choice = self._choose(path, room, room if overflowed else float("inf"))
                except StepFailed as error:
                    return await run.fail(path, error.cause, str(error))
                return await run.record(choice)

            choice = await run.step(path, Fit, record)
            if choice.batches is None:
                return self._show(choice.form)
            await self._read_in_batches(path, choice.batches)

    def _choice(self, path: str, form: str) -> Fit:
        fit = Fit(path=path, name=self._name_of_items(), count=len(self._items), form=form)
        if self._choices == 1 and self.listing.name == EVENT_LIST:
            fit.ids = list(self._items)  # A tool's are in its result.
        if self._choices == 1 and (counts := self.listing.control_characters()):
            fit.control_characters = sum(counts.values())
            fit.with_control_characters = list(counts)[:_IDS_JOURNALED]
        return fit

    def _wants_verdicts(self) -> bool:
        has_schema = self._context.program.verdict_shape is not None
        return has_schema and self._level == 0 and not self.listing.is_search

    def _batches(self, path: str) -> Batches:
        name = self._name_of_items()
        job = "verdicts" if self._wants_verdicts() else "summary" if self._level else "notes"
        return Batches(self._context, path, self._round, name, self._background, job)

    def _choose(self, path: str, room: float, batch_room: float) -> Fit:
        forms = ["notes"] if self._level else ["whole", "slim"][: 1 + bool(self.listing.key_fields)]
        for form in [] if self._wants_verdicts() and self._items else forms:
            self._show(form)
            if self.size <= room:
                return self._choice(path, form)
        size = tokens.most_in(list(self._items.values()))
        stuck = self._level > 1 and size >= self._summarised_size
        if stuck or not self._items or self._level >= _MOST_LEVELS:
            raise StepFailed(
                f"What stands for {self.listing.name} takes up to {self.size} tokens, but the "
                f"conversation leaves room for {max(room, 0):.0f}. Nothing was cut to make it fit; "
                "use a larger model, or shorter instructions and fewer tools.",
                cause=OVERFLOW,
            )
        choice = self._choice(path, "summaries" if self._level else "batches")
        choice.batches = self._batches(path).plan(self._items, batch_room)
        return choice

    async def _read_in_batches(self, path: str, sizes: list[int]) -> None:
        done = await self._batches(path).read(self._items, sizes)
        self._summarised_size = tokens.most_in(list(self._items.values()))
        self._level += 1
        for batch in done:
            verdicts = batch.verdicts.values()
            self._tally.update(exact_json.dumps(verdict).decode() for verdict in verdicts)
        screen = self._context.screen
        self._items = {
            f"part {number}": {"id": f"part {number}", "notes": screen.apply(batch.notes)[0]}
            for number, batch in enumerate(done, 1)
            if batch.notes
        }

    def _name_of_items(self) -> str:
        return f"notes on {self.listing.name}" if self._level else self.listing.name

    def _show(self, form: str) -> None:
        listing, name = self.listing, self._name_of_items()
        items = listing.slimmed() if form == "slim" else self._items
        self.shown = ShownList(name, items)
        self.document = {"list": name, "count": len(items), **listing.remarks}
        if form == "slim":
            self.document["note"] = "Only key fields are shown. The details tool gives the rest."
        if form == "notes":
            count = len(listing.records)
            self.document["note"] = (
                f"You have read all {count} records in parts. These are your notes."
            )
        if 0 < len(self._tally) <= _VERDICTS_TALLIED:
            tally = self._tally.items()
            self.document["verdicts"] = [
                {"verdict": exact_json.loads(v), "count": n} for v, n in tally
            ]
        if listing.is_suspect:
            self.document["warning"] = WARNING
        self.document["data"] = list(items.values())
