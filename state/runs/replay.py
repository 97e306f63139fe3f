"""Follows a task's code through its journal, and notices when the two no longer agree."""

import asyncio
import time

from stepline.schemas.errors import UnusableJournal
from stepline.state.journal import Journal
from stepline.state.journal.entries import Entry, Failure, root_of

from .activity import IDLE_SECONDS

_CATCH_UP_SECONDS = 1


class Replay:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._unvisited = {entry.root for entry in journal} - {""} - journal.optional_roots

    async def visit(self, path: str, kind: str, *, strict: bool) -> Entry | None:
        """The step's entry, or None if its work may begin. Raises UnusableJournal."""
        root, entry = root_of(path), self._journal.get(path)
        is_new = root and root not in self._unvisited
        self._unvisited.discard(root)
        if isinstance(entry, Failure):
            await self._let_branches_replay()
        elif entry and kind != entry.KIND:
            raise _mismatch(f"has '{path}' as a {entry.KIND}, not as a {kind}")
        elif not entry and is_new and self._unvisited:
            deadline = time.monotonic() + _CATCH_UP_SECONDS
            while self._unvisited and time.monotonic() < deadline:
                await asyncio.sleep(IDLE_SECONDS)
            if self._unvisited and strict:
                raise _mismatch(f"has the step '{min(self._unvisited)}', but the code ran '{path}'")
        return entry

    async def _let_branches_replay(self) -> None:
        """A failure cancels its siblings, which first got as far as the journal shows."""
        left = None
        while self._unvisited and len(self._unvisited) != left:
            left = len(self._unvisited)
            await asyncio.sleep(IDLE_SECONDS)


def _mismatch(difference: str) -> UnusableJournal:
    return UnusableJournal(
        f"The journal {difference}. Deploy code that takes the journaled steps (it can branch on "
        "task.version), or cancel the task."
    )
