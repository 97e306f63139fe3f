"""A key's memory. Only the task at the head of the key's queue reads and writes it."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from stepline.schemas.definitions.memory import Memory
from stepline.schemas.errors import ExpressionError, JsonError, StepFailed
from stepline.schemas.support import Expression, exact_json, expressions, secrets
from stepline.schemas.wire import Event
from stepline.schemas.wire.messages import FORMAT_VERSION
from stepline.state.journal import sharing
from stepline.state.journal.entries import Entry, Remembered
from stepline.state.runs import Run
from stepline.state.store import MemoryWrite

Data = dict[str, Any]
_USERS_KEPT = 1000


def write_of(key: bytes, stored: Data, *, is_news: bool = True) -> MemoryWrite:
    about = (stored["keep_ms"], stored.get("users", ()), stored.get("erased", 0), is_news)
    return MemoryWrite(key, stored["revision"], exact_json.dumps(stored), *about)


def blank(stored: Data, now: int) -> Data:
    """What stands in place of an erased memory, and outranks every copy of it."""
    at = max(now, stored["revision"] + 1)
    return {"version": FORMAT_VERSION, "revision": at, "keep_ms": stored["keep_ms"], "erased": at}


def stored_in(entry: Entry) -> Data | None:
    """What an entry wrote to its key's memory, as it is on the memory topic."""
    return entry.stored if isinstance(entry, Remembered) else None


class TaskMemory:
    def __init__(self, terms: Memory, run: Run, event: Event) -> None:
        self._terms = terms
        self._run = run
        self._event = event
        self._key = event.record.key or b""
        self.data: Data = {}
        self._latest = -1
        self._changing = asyncio.Lock()

    async def stored(self) -> Data:
        raw = await sharing.recall(self._run.journal, self._key)
        return dict(exact_json.load_stored(raw or b"{}"))

    def evaluate(self, rules: Mapping[str, Expression], memory: Data, seen: Data) -> Data:
        variables = seen | {"memory": memory}
        found = {}
        for name, rule in rules.items():
            try:
                found[name] = expressions.evaluate(rule, variables, may_have_gaps=True)
            except ExpressionError as error:
                reason = (
                    f"The memory's rule for '{name}' failed: {error}. Guard an optional field "
                    "with has(), or give one of the memory's an `initial` value."
                )
                raise StepFailed(reason, cause="memory_error") from None
        return found

    async def remember(self, path: str, changes: Data) -> Data:
        return await self._change(path, lambda: self.data | changes)

    async def count_in(self, path: str, events: list[Event]) -> None:
        """Apply `each_event` for events that have joined the task."""

        def changed() -> Data:
            data = self.data
            for event in events:
                data = data | self.evaluate(self._terms.each_event, data, event.variables)
            return data

        await self._change(path, changed)

    async def _change(self, path: str, changed: Callable[[], Data]) -> Data:
        async def record() -> Entry:
            async with self._changing:
                try:
                    data = changed()
                except StepFailed as error:
                    return await self._run.fail(path, error.cause, str(error))
                entry = await self.record(Remembered(path=path), await self.stored(), data)
                self._note(entry)
                return entry

        return self._note(await self._run.step(path, Remembered, record))

    def _note(self, entry: Entry) -> Data:
        if not isinstance(entry, Remembered):
            return {}
        if entry.index > self._latest:
            self.data, self._latest = entry.data or {}, entry.index
        return entry.data or {}

    def storable(self, data: Data) -> Data:
        """The data as the next task would read it. Raises StepFailed."""
        try:
            raw, data = exact_json.round_trip(secrets.scrub(self._terms.trimmed(data)))
        except JsonError as error:
            raise StepFailed(f"The memory is not JSON: {error}.", cause="memory_error") from None
        if len(raw) > self._terms.max_bytes:
            reason = f"The memory would take {len(raw)} bytes. Keep less, or raise its max_bytes."
            raise StepFailed(reason, cause="memory_error")
        return dict(data)

    async def record(
        self, entry: Remembered, stored: Data, data: Data, event: Event | None = None
    ) -> Entry:
        """Journal the step and write the memory, as one. `event` is the last that it counts."""
        journal, event, terms = self._run.journal, event or self._event, self._terms
        try:
            data = self.storable(data)
        except StepFailed as error:
            return await self._run.fail(entry.path, error.cause, str(error))
        place, newest = [event.record.timestamp, event.record.offset], stored.get("newest", [])
        out_of_turn = journal.generation > 1 or journal.replay is not None
        is_stale = out_of_turn and stored.get("task_id") != event.task_id and place <= newest
        if erased_at := stored.get("erased"):  # What the task read before then must not return.
            is_stale |= any(
                isinstance(e, Remembered) and e.at <= erased_at for e in journal.history
            )
        is_news = data != stored.get("data")
        entry.data = data
        if is_stale or event.delegation or not (is_news or place > newest):
            return await self._run.record(entry)
        users = stored.get("users", [])
        stored = {
            "version": FORMAT_VERSION,
            "revision": max(journal.now_ms(), stored.get("revision", 0) + 1),
            "task_id": event.task_id,
            "newest": max(place, newest),
            "keep_ms": int(terms.keep_seconds * 1000),
            "data": data,
        }
        if event.identity.user and is_news:
            users = [*(user for user in users if user != event.subject), event.subject]
        stored |= {"users": users[-_USERS_KEPT:]} if users else {}
        stored |= {"erased": erased_at} if erased_at else {}
        # Unchanged data is stored too, so that a retry of an older event sees that it is older.
        if is_news:
            entry.stored = stored
        return await self._run.record(entry, write_of(self._key, stored, is_news=is_news))
