"""One task's journal, as its owner sees it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from stepline.schemas.errors import OwnershipLost
from stepline.schemas.support import clock, exact_json
from stepline.state.journal.entries import PUBLISHED, STEP_KINDS, Entry, root_of
from stepline.state.store import CANCEL, Claim, MemoryWrite, Store, StoredTask

# The causes of a broken contract: one ends the task as insufficient_information, one as failed.
UNCONFIRMED, VIOLATION = "unconfirmed", "contract_violation"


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
        self.replay: dict[str, Any] | None = None
        self.before_replay: list[Entry] = []
        # Each retry by an operator grants the allowances of calls and answers again.
        self.tries = 1
        self.has_written = False
        # Copies the journal to where it outlives the store.
        self.back_up: Callable[[], Awaitable[None]] | None = None
        self._parents: set[str] = set()
        self._unread = stored.entries
        self._entries: dict[str, Entry] = {}
        self._appending = asyncio.Lock()

    def load(self, *, skip_unreadable: bool = False) -> None:
        """Read the stored entries. Raises UnusableJournal."""
        for index, raw in enumerate(self._unread):
            try:
                self._add(Entry.decode(raw, index))
            except Exception:
                if not skip_unreadable:
                    raise
        self._unread = []

    def _add(self, entry: Entry) -> None:
        if entry.kind == "retry":
            self.tries += 1
            self._forget_failure(entry.value["step"])
        elif entry.kind == "replay":
            self._start_over(entry.value)
        if entry.usage:
            self.usage.update(entry.usage)
        self._entries[entry.path] = entry
        self._parents.add(entry.path.rpartition("/")[0])
        entry.index = len(self.history)
        self.history.append(entry)
        self.has_written |= entry.kind == "intent"

    def _start_over(self, terms: dict[str, Any]) -> None:
        self.replay, self.before_replay, self.tries = terms, list(self.history), 1
        self._entries = {path: e for path, e in self._entries.items() if e.kind == "event"}
        self._parents, self.optional_roots = set(), set()
        self.usage.clear()

    @property
    def raw(self) -> list[bytes]:
        """The stored bytes of each entry, as far as the store has acknowledged them."""
        return self._raw[: self._acknowledged]

    def since_published(self, before: int) -> list[Entry]:
        """This generation's entries after its last wait that came before an index."""
        entries = self.this_generation
        marks = [e.index for e in entries if e.kind == PUBLISHED and e.index < before]
        return [entry for entry in entries if entry.index > max(marks, default=0)]

    @property
    def this_generation(self) -> list[Entry]:
        if self.generation == 1:
            return self.history
        starts = [n for n, entry in enumerate(self.history) if entry.kind in ("retry", "replay")]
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
            if entry.kind in ("attempt", "failure", "outcome") and entry.root in roots
        }
        # Writes that the failure cut short go again, unless the code has written in their place.
        abandoned = {e.path.rpartition("/")[0] for e in later if e.kind == "abandoned"}
        if all(e.path.rpartition("/")[0] in abandoned for e in later if e.kind == "intent"):
            forgotten |= {f"{path}/abandoned" for path in abandoned}
            forgotten |= {e.path for e in later if e.kind == "failure" and e.path in abandoned}
        failed = self._entries.get(failed_step)
        if (
            failed
            and failed.kind == "failure"
            and failed.value["cause"] in (UNCONFIRMED, VIOLATION)
        ):
            # What came after was built on the gap, so only its writes stand.
            kept = {e.root for e in entries[:split]} | {e.root for e in later if e.kind == "intent"}
            forgotten |= {e.path for e in later if e.root not in kept}
        self._entries = {entry.path: entry for entry in entries if entry.path not in forgotten}

    def has_begun(self, path: str) -> bool:
        return path in self._entries or path in self._parents

    def wrote_since(self, entry: Entry) -> bool:
        """Whether a write was under way after this entry's step began."""
        began = entry.at - entry.duration_ms
        writes = {e.path.rpartition("/")[0] for e in self if e.kind == "intent"}
        return any((result := self.get(path)) is None or result.at >= began for path in writes)

    def is_abandoned(self, path: str) -> bool:
        return f"{path}/abandoned" in self._entries

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def get(self, path: str) -> Entry | None:
        return self._entries.get(path)

    def count(self, prefix: str) -> int:
        """How many of `prefix1`, `prefix2` and so on there are."""
        count = 0
        while f"{prefix}{count + 1}" in self._entries:
            count += 1
        return count

    def now_ms(self) -> int:
        return clock.now_ms()

    async def append(
        self,
        path: str,
        kind: str,
        value: Any,
        *,
        duration_ms: int = 0,
        usage: dict[str, int] | None = None,
        replicas: int = 0,
        memory: MemoryWrite | None = None,
    ) -> Entry:
        """Store an entry, and return it as a resumed task would read it."""
        entry = Entry(path, kind, value, self.now_ms(), duration_ms, usage)
        raw = entry.encode()
        async with self._appending:
            index = len(self._raw)
            self._raw.append(raw)  # It is sent even if this call is cancelled.
            self._add(entry)
            self.touched_at = entry.at
            totals = exact_json.dumps(dict(self.usage)).decode() if self.usage else ""
            step = path if kind in STEP_KINDS else ""
            if await self.store.append(self.claim, index, raw, step, totals, replicas, memory):
                self.cancel_requested = True
            self._acknowledged = index + 1
        return entry

    async def secure(self) -> None:
        """Make what has been journaled survive the loss of the store. Raises Unavailable."""
        await self.store.attest(self.claim, self._acknowledged)
        if self.back_up:
            await self.back_up()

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
