"""One worker's run of a task, from its journal to its end or its next wait.

Resuming is running again: a step that is in the journal returns its stored result.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, cast

from stepline.schemas.errors import OwnershipLost, StepFailed, Suspended, UnusableJournal
from stepline.schemas.support import Logger
from stepline.state.journal import Journal
from stepline.state.journal.entries import STEP_KINDS, Abandoned, Entry, Failure
from stepline.state.journal.journal import current_branch
from stepline.state.store import MemoryWrite

from . import loop_hooks
from .activity import Activity, discard_result
from .branches import AsyncTask, Branch
from .idleness import Idleness
from .loop_hooks import watcher
from .operations import current_operation
from .replay import Replay
from .waiting import Slots, Wait, Waiting

T = TypeVar("T")
E = TypeVar("E", bound=Entry)
_ONE_SLOT = Slots(1)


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
        self.activity = activity = Activity(journal)
        self.waiting = waiting(journal, activity)
        self._replay = Replay(journal, activity)
        self._idleness = Idleness(journal, activity, self._replay)
        self.operations, self._timeouts = self._idleness.operations, self._idleness.timeouts
        self.on_callback, self.on_timer = activity.stir, self._timeouts.take
        # Whether the results of format 1 come at once, as they did, and not in the journal's order.
        self.as_format_1 = False
        # The first step that had no result.
        self.first_new_step: str | None = None
        # A service may be down for one tenant alone. Without tenants, each user counts as one.
        self.tenant = ""
        self.slots = _ONE_SLOT

    @property
    def is_inside_step(self) -> bool:
        return watcher.get() is False

    def on_task(self, code: Any, options: dict[str, Any], usual: Callable[..., Any]) -> AsyncTask:
        is_helper = current_operation.get() is not None
        return self.activity.branches.start(code, options, usual, is_helper=is_helper)

    def on_thread(self, result: asyncio.Future[Any]) -> None:
        self.activity.branches.threads.add(result)
        result.add_done_callback(self.activity.branches.threads.discard)

    async def execute(self, code: Coroutine[Any, Any, T]) -> T:
        """Run the task's code. Raises Suspended, OwnershipLost or UnusableJournal if it stops."""
        activity, context = self.activity, contextvars.copy_context()
        loop_hooks.install(activity.loop)
        activity.main = main = activity.loop.create_task(code, context=context)
        context.run(self._begin)
        activity.branches.alive[main] = Branch()
        main.add_done_callback(activity.stir)
        try:
            await self._idleness.reached(main)
            if activity.fault:
                raise activity.fault
            if not main.done():
                await self._timeouts.fix_deadlines()
                for timeout in self._timeouts.pending[:1]:
                    self.waiting.parked.append(
                        Wait("a timer of asyncio's is running", timeout.until)
                    )
                raise Suspended
            if any(wait.delays_outcome for wait in self.waiting.parked):
                raise Suspended
            if main.cancelled():
                raise StepFailed("The handler cancelled itself.", cause="handler_error")
            return main.result()
        finally:
            self._timeouts.close()
            activity.close([*self.operations.tasks, *self._replay.waiters])
            activity.branches.alive.pop(main)

    def _begin(self) -> None:
        watcher.set(self)
        if current_operation.get():  # A step of another task runs this one, as a test may.
            current_operation.set(None)
            current_branch.set("")

    async def number(self, name: str, root: Callable[[int], str]) -> int:
        """Counts the operations of one name. `root` gives the path that a number leads to."""
        branch = self.activity.branches.current
        return await self._replay.number(name, branch.name if branch else "", root)

    def operate(
        self, path: str, work: Callable[[], Awaitable[T]], *, is_root: bool = False
    ) -> Awaitable[T]:
        """One of a handler's operations. It ends with the step at `path`, or one below a root."""
        activity, entry = self.activity, self._replay.visit(path)
        branch = activity.branches.current or Branch()
        branch.operate()
        is_alone = len(activity.branches.alive) == 1 and not self._timeouts.pending
        if (is_alone and not self.operations.open) or activity.closed or self._was_at_once(path):
            return work()
        return self.operations.perform(branch.name, work, None if is_root else path, entry)

    def _was_at_once(self, path: str) -> bool:
        entry = self.as_format_1 and (self.journal.get(path) or self.journal.get(f"{path}/turn1"))
        return bool(entry and entry.format == 1 and not isinstance(entry, Failure))

    async def step(self, path: str, kind: type[E], work: Callable[[], Awaitable[Entry]]) -> E:
        """The journaled result at `path`. If there is none, `work` runs and must journal it."""
        activity, fault = self.activity, None
        try:
            entry = self._replay.visit(path, kind.KIND)
        except UnusableJournal as error:
            entry, fault = None, error
        if self.operations.open:
            self.operations.reach(path, entry)
        if entry is None:
            if not fault and self._replay.must_hold(path):
                await self._replay.hold(path)
            self.first_new_step = self.first_new_step or path
            watched = watcher.get()
            watcher.set(False)
            activity.busy += 1
            try:
                if fault or activity.must_stop:
                    await activity.stop(fault)
                entry = await work()
            except (OwnershipLost, UnusableJournal) as error:
                await activity.stop(error)
            finally:
                activity.end_work()
                watcher.set(watched)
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
            task.add_done_callback(discard_result)
            is_news = self._replay.is_over and not (journal.get(path) or journal.is_abandoned(path))
            if is_news and not activity.closed:
                await self.abandon(path)
            raise

    async def abandon(self, path: str, lock: asyncio.Lock | None = None) -> None:
        """Journal that the code has cancelled a step. The run does not end meanwhile."""
        watched = watcher.get()
        watcher.set(False)
        self.activity.busy += 1
        try:
            async with lock or contextlib.nullcontext():
                await self.journal.append(Abandoned(path=f"{path}/abandoned"))
        except OwnershipLost as fault:
            self.activity.note_fault(fault)
        finally:
            self.activity.end_work()
            watcher.set(watched)

    async def record(self, entry: E, memory: MemoryWrite | None = None) -> E:
        await self.journal.append(entry, memory=memory)
        if (operation := current_operation.get()) and operation.path == entry.path:
            self.operations.place(operation, entry.index)
        if entry.KIND in STEP_KINDS:
            self.waiting.note_progress()
        return entry

    async def note(self, entry: E) -> E:
        """A step that does no work: the entry as it was first journaled."""
        return await self.step(entry.path, type(entry), lambda: self.record(entry))

    async def fail(self, path: str, cause: str, reason: str) -> Entry:
        return await self.record(Failure(path=path, cause=cause, reason=reason))
