"""One worker's run of a task, from its journal to its end or its next wait.

Resuming is running again: a step that is in the journal returns its stored result.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, cast

from stepline.schemas.errors import OwnershipLost, StepFailed, Suspended, UnusableJournal
from stepline.schemas.support import Logger
from stepline.state.journal import Journal
from stepline.state.journal.entries import STEP_KINDS, Abandoned, Entry, Failure
from stepline.state.store import MemoryWrite

from .activity import Activity
from .replay import Replay
from .waiting import Waiting

T = TypeVar("T")
E = TypeVar("E", bound=Entry)


class Run:
    def __init__(
        self,
        journal: Journal,
        log: Logger,
        back_up: Callable[[], Awaitable[None]],
        waiting: type[Waiting] = Waiting,
    ) -> None:
        self.journal = journal
        self.log = log
        # Copies the journal to where it outlives the store. Raises Unavailable.
        self.back_up = back_up
        self.activity = Activity(journal)
        self.waiting = waiting(journal, self.activity)
        self._replay = Replay(journal)

    async def execute(self, code: Coroutine[Any, Any, T]) -> T:
        """Run the task's code. Raises Suspended, OwnershipLost or UnusableJournal if it stops."""
        try:
            main = await self.activity.until_idle(code)
            if self.activity.fault:
                raise self.activity.fault
            if not main.done() or any(wait.delays_outcome for wait in self.waiting.parked):
                raise Suspended
            if main.cancelled():
                raise StepFailed("The handler cancelled itself.", cause="handler_error")
            return main.result()
        finally:
            self.activity.close()

    async def step(
        self,
        path: str,
        kind: type[E],
        work: Callable[[], Awaitable[Entry]],
        *,
        writes: bool = False,
    ) -> E:
        """The journaled result at `path`. If there is none, `work` runs and must journal it."""
        activity = self.activity
        # Parallel branches may overtake each other, which is harmless unless this one writes.
        strict = writes or asyncio.current_task() is activity.main
        with activity:
            try:
                entry = await self._replay.visit(path, kind.KIND, strict=strict)
                if entry is None:
                    await activity.checkpoint()
                    entry = await work()
            except (OwnershipLost, UnusableJournal) as fault:
                await activity.stop(fault)
        if isinstance(entry, Failure):
            raise StepFailed(entry.reason, cause=entry.cause, step=path)
        return cast(E, entry)

    async def see_through(
        self, path: str, step: Coroutine[Any, Any, T], in_doubt: Callable[[], bool]
    ) -> T:
        """If the caller is cancelled, let the step settle what it has sent, but send no more."""
        activity, journal, task = self.activity, self.journal, asyncio.create_task(step)
        activity.seen_through[task] = in_doubt
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            activity.abandon(task)
            # Journaled before the code goes on, or a replay would take the step up again.
            if not (activity.closed or journal.get(path) or journal.is_abandoned(path)):
                with activity:
                    try:
                        await journal.append(Abandoned(path=f"{path}/abandoned"))
                    except OwnershipLost as fault:
                        activity.note_fault(fault)
            raise

    async def record(self, entry: E, memory: MemoryWrite | None = None) -> E:
        await self.journal.append(entry, memory=memory)
        if entry.KIND in STEP_KINDS:
            self.waiting.note_progress()
        return entry

    async def note(self, entry: E) -> E:
        """A step that does no work: the entry as it was first journaled."""
        return await self.step(entry.path, type(entry), lambda: self.record(entry))

    async def fail(self, path: str, cause: str, reason: str) -> Entry:
        return await self.record(Failure(path=path, cause=cause, reason=reason))
