"""Reads a list in batches that fit the model's window.

A batch is pending once its plan is journaled, in progress from `started`, and done with `done`.
"""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

from stepline.agents.models import tokens
from stepline.agents.models.exchange import CUT_OFF
from stepline.agents.models.prompts import CheckedPrompt, ShownList, UserMessage
from stepline.agents.models.provider_errors import OVERFLOW
from stepline.agents.program import Context
from stepline.agents.prompting import answers, documents
from stepline.agents.prompting.attachments import Shown
from stepline.schemas.errors import JsonError, PromptTooLarge, ShapeError, StepFailed, name_some
from stepline.schemas.support import exact_json, json_schemas
from stepline.state.journal.entries import Batch

Items = dict[str, Any]

_AT_ONCE = 4
_NOTE_WORDS = 120
_TOKENS_FOR_NOTES = 200
_TOKENS_PER_VERDICT = 20
_TOKENS_PER_TEXT = 30
# For the sentence that says why records are asked about again.
_TOKENS_SPARE = 60
_JOBS = {
    "notes": "Do not answer yet. Write the notes on these records that you will need for the "
    "task, with the IDs and figures that matter, in at most {words} words.",
    "summary": "Do not answer yet. Merge these notes into one of at most {words} words, keeping "
    "the IDs and figures that matter for the task.",
    "verdicts": "Give exactly one verdict for each record, by its ID. In notes, say in at most "
    "{words} words what you will need for your final answer.",
}


@dataclass
class Batches:
    _context: Context
    _path: str
    _round: int
    _name: str
    _background: Shown
    _job: str

    def __post_init__(self) -> None:
        self._run = self._context.run
        self._shape = self._context.program.verdict_shape if self._job == "verdicts" else None
        self._schema = _answer_schema(self._shape.schema) if self._shape else None

    def _prompt(self, items: Items, complaint: str = "") -> CheckedPrompt:
        words = min(_NOTE_WORDS, tokens.answer_room(self._context.model.definition) // 4)
        brief = "The list is read in parts, and this is one. " + _JOBS[self._job].format(
            words=words
        )
        part = {"list": self._name, "count": len(items), "data": list(items.values())}
        document = (
            self._background.data | {"records": part} | ({"note": complaint} if complaint else {})
        )
        instructions = f"{self._context.agent.instructions}\n\n{documents.DATA_RULE}\n\n{brief}"
        message = UserMessage(documents.render(document), self._background.files)
        prompt = answers.begin(instructions, self._schema, message)
        prompt.lists = [ShownList(self._name, items)]
        return prompt

    def plan(self, items: Items, most_tokens: float) -> list[int]:
        """The size of each batch, filled in order."""
        model = self._context.model.definition
        room = tokens.room_left(model, self._prompt({})) - _TOKENS_SPARE
        answer_room = tokens.answer_room(model) - _TOKENS_FOR_NOTES
        per_verdict = _verdict_tokens(self._shape.schema) if self._shape else 0
        sizes, read, written = [0], 0, 0
        for record_id, record in items.items():
            to_read = tokens.most(documents.render(record)) + 1
            to_write = per_verdict and per_verdict + tokens.most(record_id)
            if to_read > room:
                raise StepFailed(
                    f"Record {record_id} of {self._name} takes up to {to_read} tokens, but a batch "
                    f"has room for {max(room, 0):.0f}. Nothing was cut to make it fit; list fewer "
                    "fields, or use a larger model.",
                    cause=OVERFLOW,
                )
            full = read + to_read > min(room, most_tokens) or (
                to_write and written + to_write > answer_room
            )
            if sizes[-1] and full:
                sizes.append(0)
                read = written = 0
            sizes[-1], read, written = sizes[-1] + 1, read + to_read, written + to_write
        return sizes

    async def read(self, items: Items, sizes: list[int]) -> list[Batch]:
        if sum(sizes) != len(items):
            reason = f"{self._name} has changed since its batches were planned."
            raise StepFailed(reason, cause="records_dropped", step=self._path)
        rest = iter(items.items())
        pending = ((n, dict(itertools.islice(rest, size))) for n, size in enumerate(sizes, 1))
        done: dict[int, Batch] = {}
        failures: list[StepFailed] = []

        async def work() -> None:
            for number, batch in pending:
                try:
                    done[number] = await self._batch(f"{self._path}/batch{number}", batch)
                except StepFailed as error:
                    failures.append(error)
                if failures:
                    return

        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
        if failures:
            raise failures[0]
        return [done[number] for number in sorted(done)]

    async def _batch(self, path: str, items: Items) -> Batch:
        run = self._run
        if finished := run.journal.find(f"{path}/done", Batch):
            return finished
        await run.note(Batch(path=f"{path}/started", name=self._name, count=len(items)))
        notes, verdicts = await self._ask(path, items)
        done = Batch(path=f"{path}/done", name=self._name, count=len(items), notes=notes)
        if self._shape:
            done.verdicts = {record_id: verdicts[record_id] for record_id in items}
        return await run.note(done)

    async def _ask(self, path: str, items: Items) -> tuple[str, Items]:
        """Notes and verdicts. Asks again about records without one, and halves what overflows."""
        context, left = self._context, dict(items)
        notes: list[str] = []
        verdicts: Items = {}
        complaint, fruitless = "", 0
        allowed = (context.agent.max_output_retries + 1) * self._run.journal.tries
        for number in itertools.count(1):
            shrink_on = (OVERFLOW, CUT_OFF) if len(left) > 1 else ()
            try:
                prompt = self._prompt(left, complaint)
                turn = await context.model.turn(
                    f"{path}/turn{number}", self._round, prompt, shrink_on
                )
            except PromptTooLarge:
                pairs = list(left.items())
                for name, half in (
                    ("a", pairs[: len(pairs) // 2]),
                    ("b", pairs[len(pairs) // 2 :]),
                ):
                    more_notes, more_verdicts = await self._ask(f"{path}/{name}", dict(half))
                    notes, verdicts = [*notes, more_notes], verdicts | more_verdicts
                break
            note, accepted = self._read_answer(turn.text, left)
            notes, verdicts = [*notes, note], verdicts | accepted
            left = {i: record for i, record in left.items() if i not in accepted}
            if not left:
                break
            fruitless += not accepted
            if fruitless >= allowed:
                what = "one valid verdict each" if self._shape else "any notes"
                reason = f"The model did not give {what} for {self._name}: {name_some(list(left))}."
                raise StepFailed(reason, cause="records_unanswered", step=path)
            complaint = (
                "The last answer did not cover each of these once and validly. Answer again."
            )
        return "\n".join(filter(None, notes)), verdicts

    def _read_answer(self, text: str, items: Items) -> tuple[str, Items]:
        """Invented IDs, contradictions and invalid verdicts are rejected, each on its own."""
        if self._shape is None:
            return text.strip(), dict.fromkeys(items if text.strip() else ())
        try:
            answer = answers.json_in(text)
            given = [(str(item["id"]), item["verdict"]) for item in answer["verdicts"]]
        except (JsonError, LookupError, TypeError):
            return "", {}
        opinions = Counter(i for i, _ in {(i, exact_json.digest(verdict)) for i, verdict in given})
        accepted = {i: v for i, v in given if i in items and opinions[i] == 1 and self._is_valid(v)}
        if invented := len(opinions.keys() - items.keys()):
            self._run.log.warning("invented IDs rejected", step=self._path, count=invented)
        # Notes beside an invented record are as doubtful as its verdict.
        notes = answer.get("notes") if accepted and not invented else ""
        return notes.strip() if isinstance(notes, str) else "", accepted

    def _is_valid(self, verdict: Any) -> bool:
        try:
            if self._shape:
                self._shape.parse(verdict)
        except ShapeError:
            return False
        return True


def _answer_schema(verdict: dict[str, Any]) -> dict[str, Any]:
    libraries = {name: verdict[name] for name in ("$defs", "definitions") if name in verdict}
    own = {keyword: value for keyword, value in verdict.items() if keyword not in libraries}
    item = _object({"id": {"type": "string"}, "verdict": own})
    return libraries | _object(
        {"verdicts": {"type": "array", "items": item}, "notes": {"type": "string"}}
    )


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "required": list(properties), "properties": properties}


def _verdict_tokens(schema: dict[str, Any]) -> int:
    """A guess. If it is too low, the answer is cut off and the batch is halved."""
    parts: list[dict[str, Any]] = []
    json_schemas.rewrite(schema, parts.append)
    texts = sum(part.get("type") == "string" and "enum" not in part for part in parts)
    return _TOKENS_PER_VERDICT + 5 * (len(parts) - 1) + _TOKENS_PER_TEXT * texts
