"""One task's journal, as its owner sees it."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from stepline.schemas.errors import OwnershipLost, UnusableJournal
from stepline.schemas.support import exact_json
from stepline.state.store import CANCEL, Append, Claim, MemoryWrite, Store, StoredTask

from . import codec
from .entries import (
    STEP_KINDS,
    UNCONFIRMED,
    VIOLATION,
    Abandoned,
    Asked,
    Created,
    Delegated,
    Elapsed,
    Ended,
    Entry,
    FailedAttempt,
    Failure,
    Intent,
    Joined,
    Published,
    Remembered,
    Replayed,
    Retried,
    root_of,
)

# Set while an operation of a concurrent handler runs.
current_branch = ContextVar("branch", default="")

E = TypeVar("E", bound=Entry)


class Journal:
    def __init__(self, store: Store, claim: Claim, stored: StoredTask) -> None:
        self.store = store
        self.claim = claim
        self.generation = stored.snapshot.generation
        self.signals = stored.signals
        self.cancel_requested = CANCEL in stored.signals
        self.usage: Counter[str] = Counter()
        self.touched_at = self.now_ms()
        # Steps that followed a failure which has since been retried. The code may skip them.
        self.optional_roots: set[str] = set()
        # Every entry in order, including those that a retry has superseded.
        self.history: list[Entry] = []
        self._raw = list(stored.entries)
        self._acknowledged = len(stored.entries)
        # The terms of the replay that began this run of generations, and all that came before it.
        self.replay: Replayed | None = None
        self.before_replay: list[Entry] = []
        # Each retry by an operator grants the allowances of calls and answers again.
        self.tries = 1
        self.has_written = self.has_timeouts = self.has_relatives = False
        self._parents: set[str] = set()
        self._unread, self._damage = stored.entries, stored.damage
        self._entries: dict[str, Entry] = {}
        self._appending = asyncio.Lock()

    def load(self, *, skip_unreadable: bool = False) -> None:
        """Read the stored entries. Raises UnusableJournal."""
        if self._damage and not skip_unreadable:
            raise UnusableJournal(self._damage)
        for index, raw in enumerate(self._unread):
            try:
                self._add(codec.decode(raw, index))
            except Exception:
                if not skip_unreadable:
                    raise
        self._unread = []

    def begin(self, created: Created) -> None:
        """In place of `load`, for a task that has just been stored."""
        self._add(created)
        self._unread = []

    def _add(self, entry: Entry) -> None:
        kind = type(entry)
        if kind is FailedAttempt and not entry.parent:
            self._forget_last_timeouts()
        elif kind is Elapsed:
            self.has_timeouts = True
        elif (
            kind is Joined or kind is Delegated or (isinstance(entry, Remembered) and entry.passed)
        ):
            self.has_relatives = True
        elif isinstance(entry, Retried):
            self.tries += 1
            self._forget_last_timeouts()
            self._forget_failure(entry.step)
        elif isinstance(entry, Replayed):
            self._start_over(entry)
        if entry.usage:
            for name, count in entry.usage.items():
                self.usage[name] += count
        self._entries[entry.path] = entry
        self._parents.add(entry.path.rpartition("/")[0])
        entry.index = len(self.history)
        self.history.append(entry)
        self.has_written |= kind is Intent

    def _forget_last_timeouts(self) -> None:
        """If the task failed of one, the next try gets its time anew. No step was built on them."""
        given_up: list[str] = []
        for entry in reversed(list(self)):
            if isinstance(entry, Elapsed):
                for path in (entry.path, entry.parent, *given_up):
                    self._entries.pop(path, None)
            elif isinstance(entry, Abandoned) or (
                isinstance(entry, Failure) and entry.cause == "abandoned"
            ):
                given_up.append(entry.path)
            elif entry.root and (
                isinstance(entry, Intent | Asked) or not self.is_abandoned(entry.root)
            ):
                return

    @property
    def is_from_format_1(self) -> bool:
        return any(entry.root and entry.format == 1 for entry in self)

    @property
    def is_rerun(self) -> bool:
        return self.replay is not None and self.generation > 1

    def _start_over(self, terms: Replayed) -> None:
        self.replay, self.before_replay, self.tries = terms, list(self.history), 1
        self._entries = {path: e for path, e in self._entries.items() if isinstance(e, Created)}
        self._parents, self.optional_roots = set(), set()
        self.usage.clear()

    @property
    def raw(self) -> list[bytes]:
        """The stored bytes of each entry, as far as the store has acknowledged them."""
        return self._raw[: self._acknowledged]

    def since_published(self, before: int) -> list[Entry]:
        """This generation's entries after its last wait that came before an index."""
        entries = self.this_generation
        marks = [e.index for e in entries if isinstance(e, Published) and e.index < before]
        return [entry for entry in entries if entry.index > max(marks, default=0)]

    @property
    def this_generation(self) -> list[Entry]:
        if self.generation == 1:
            return self.history
        starts = [
            n for n, entry in enumerate(self.history) if isinstance(entry, Retried | Replayed)
        ]
        return self.history[max(starts, default=0) :]

    def _forget_failure(self, failed_step: str) -> None:
        """A new generation keeps what succeeded, and tries again what ended the last one."""
        self.usage.clear()
        entries = list(self._entries.values())
        split = next((n for n, e in enumerate(entries, 1) if e.path == failed_step), len(entries))
        later = entries[split:]
        self.optional_roots |= {e.root for e in later} - {e.root for e in entries[:split]}
        roots = ("", root_of(failed_step))
        forgotten = {
            entry.path
            for entry in entries
            if isinstance(entry, FailedAttempt | Failure | Ended) and entry.root in roots
        }
        # Writes that the failure cut short go again, unless the code has written in their place.
        abandoned = {e.parent for e in later if isinstance(e, Abandoned)}
        if all(e.parent in abandoned for e in later if isinstance(e, Intent)):
            forgotten |= {f"{path}/abandoned" for path in abandoned}
            forgotten |= {e.path for e in later if isinstance(e, Failure) and e.path in abandoned}
        failed = self.find(failed_step, Failure)
        if failed and failed.cause in (UNCONFIRMED, VIOLATION):
            # What came after was built on the gap, so only its writes stand.
            kept = {e.root for e in entries[:split]} | {
                e.root for e in later if isinstance(e, Intent)
            }
            forgotten |= {e.path for e in later if e.root not in kept}
        self._entries = {entry.path: entry for entry in entries if entry.path not in forgotten}

    def has_begun(self, path: str) -> bool:
        return path in self._entries or path in self._parents

    def wrote_since(self, entry: Entry) -> bool:
        """Whether a write was under way after this entry's step began."""
        began = entry.at - entry.duration_ms
        writes = {intent.parent for intent in self.all(Intent)}
        return any((result := self.get(path)) is None or result.at >= began for path in writes)

    def is_abandoned(self, path: str) -> bool:
        return f"{path}/abandoned" in self._entries

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def get(self, path: str) -> Entry | None:
        return self._entries.get(path)

    def find(self, path: str, kind: type[E]) -> E | None:
        entry = self._entries.get(path)
        return entry if isinstance(entry, kind) else None

    def all(self, kind: type[E]) -> list[E]:
        return [entry for entry in self._entries.values() if isinstance(entry, kind)]

    def count(self, prefix: str) -> int:
        """How many of `prefix1`, `prefix2` and so on there are."""
        count = 0
        while f"{prefix}{count + 1}" in self._entries:
            count += 1
        return count

    def now_ms(self) -> int:
        return self.store.now_ms()

    async def append(
        self, entry: E, *, replicas: int | None = None, memory: MemoryWrite | None = None
    ) -> E:
        """Store an entry, and return it as a resumed task would read it."""
        entry.at = self.now_ms()
        if branch := current_branch.get():
            entry.branch = branch
        raw = codec.encode(entry)
        await self._appending.acquire()
        try:
            index = len(self._raw)
            self._raw.append(raw)  # It is sent even if this call is cancelled.
            self._add(entry)
            self.touched_at = entry.at
            totals = exact_json.dumps_trusted(self.usage).decode() if self.usage else ""
            step = entry.path if entry.KIND in STEP_KINDS else ""
            if await self.store.append(
                self.claim, Append(index, raw, step, totals, replicas, memory)
            ):
                self.cancel_requested = True
            self._acknowledged = index + 1
        finally:
            self._appending.release()
        return entry

    async def attest(self) -> None:
        """Make sure that the store has every entry, and that their loss would show."""
        await self.store.attest(self.claim, self._acknowledged)

    async def explain(self, reason: str, *, alone: bool = False, requests: bytes = b"") -> None:
        if await self.store.explain(self.claim, reason, alone=alone, requests=requests):
            self.cancel_requested = True

    async def answer(self, name: str, payload: Any) -> Any:
        """Signal this task from within. If someone else was first, theirs is returned."""
        first = await self.store.signal(self.claim.task_id, name, exact_json.dumps(payload))
        if first is None:
            raise OwnershipLost
        self.signals[name] = first
        return exact_json.loads(first)
