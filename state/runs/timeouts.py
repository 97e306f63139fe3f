"""Makes asyncio's own timers durable in a task's code: `sleep`, `timeout`, `wait_for` and `wait`.

One that goes off is journaled like a step's result, so a race with it ends the same on every run.
"""

import asyncio
import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from stepline.schemas.errors import OwnershipLost
from stepline.schemas.support import clock
from stepline.state.journal import Journal
from stepline.state.journal.entries import TIMEOUT, Elapsed, Timer

from .activity import Activity
from .branches import TIMERS_IN_A_ROW
from .operations import Operation, Operations

# After a run, its cancelled code has this long to end before any timer goes off unjournaled.
_UNWINDING_SECONDS = 5
_LONGEST_SECONDS = 10 * 365 * 86_400


@dataclass(slots=True, eq=False)
class Timeout:
    """It stands in for the loop's own handle."""

    path: str
    until: int
    is_sleep: bool
    go_off: Callable[[], asyncio.Handle]
    handle: asyncio.Handle | None = None
    is_due: bool = False
    is_cancelled: bool = False

    def fire(self) -> None:
        if not self.is_cancelled:
            self.handle = self.go_off()

    def cancelled(self) -> bool:
        return self.is_cancelled

    def when(self) -> float:
        return asyncio.get_running_loop().time() + (self.until - clock.now_ms()) / 1000

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.handle:
            self.handle.cancel()


class Timeouts:
    def __init__(self, journal: Journal, activity: Activity, operations: Operations) -> None:
        self._journal = journal
        self._activity = activity
        self._operations = operations
        self._pending: list[Timeout] = []
        self._elapsed: dict[Timeout, None] = {}
        self._are_let_go = False
        self._journaling: asyncio.Task[None] | None = None

    @property
    def pending(self) -> list[Timeout]:
        """Those that are not in the journal as elapsed, soonest first."""
        if self._pending:
            waiting = (timeout for timeout in self._pending if not timeout.is_cancelled)
            self._pending = sorted(waiting, key=lambda timeout: timeout.until)
        return self._pending

    def take(self, seconds: float, callback: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """None for a timer that is left to the loop."""
        journal, loop, branch = self._journal, self._activity.loop, self._activity.branches.current
        is_asyncios = str(getattr(callback, "__module__", "")).startswith("asyncio.")
        if not (branch and is_asyncios) or self._activity.closed or seconds > _LONGEST_SECONDS:
            return None
        branch.timers += 1
        if branch.timers > TIMERS_IN_A_ROW:
            return None
        path = f"{TIMEOUT}{branch.name}@{branch.operations}.{branch.timers}"
        if fixed := journal.find(path, Timer):
            seconds = (fixed.until - journal.now_ms()) / 1000
        go_off = partial(loop.call_soon, callback, *args, context=contextvars.copy_context())
        is_sleep = callback.__module__ == "asyncio.futures"
        timeout = Timeout(path, journal.now_ms() + round(seconds * 1000), is_sleep, go_off)
        if elapsed := journal.get(f"{path}/elapsed"):
            self._queue(timeout, elapsed.index)
        else:
            self._pending.append(timeout)
            timeout.handle = contextvars.Context().run(loop.call_later, seconds, self._due, timeout)
        return timeout

    def _due(self, timeout: Timeout) -> None:
        timeout.is_due = True
        self._activity.stir()
        if self._are_let_go:
            timeout.fire()

    def _queue(self, timeout: Timeout, index: int) -> None:
        def show() -> None:
            del self._elapsed[timeout]
            timeout.fire()

        operation = Operation(show)
        self._elapsed[timeout] = None
        self._operations.open.add(operation)
        self._operations.place(operation, index)
        self._operations.end(operation)

    def journal_one(self) -> None:
        """One at a time, since what the code makes of it may cancel the next."""
        due = next((timeout for timeout in self.pending if timeout.is_due), None)
        if due and not self._journaling:
            self._activity.busy += 1
            self._journaling = asyncio.create_task(self._journal_elapsed(due))

    async def _journal_elapsed(self, timeout: Timeout) -> None:
        try:
            entry = await self._journal.append(Elapsed(path=f"{timeout.path}/elapsed"))
            if timeout in self._pending:
                self._pending.remove(timeout)
                self._queue(timeout, entry.index)
        except OwnershipLost as fault:
            self._activity.note_fault(fault)
        finally:
            self._journaling = None
            self._activity.end_work()
            self._activity.stir()

    def fire_unjournaled(self, wanted: Callable[[Timeout], bool]) -> bool:
        """For a timer that the code did not have when the journal was written."""
        for timeout in self.pending:
            if timeout.is_due and wanted(timeout) and not self._journal.get(timeout.path):
                self._pending.remove(timeout)
                timeout.fire()
                return True
        return False

    async def fix_deadlines(self) -> None:
        """Before the task is parked, so that they go on running."""
        for timeout in list(self.pending):
            if not self._journal.get(timeout.path):
                await self._journal.append(Timer(path=timeout.path, until=timeout.until))

    def close(self) -> None:
        """What outlives the run, such as a library's background task, still needs its timers."""
        if self._journaling:
            self._journaling.cancel()
        if (self._elapsed or self.pending) and (main := self._activity.main):
            main.add_done_callback(self._let_go)
            self._activity.loop.call_later(_UNWINDING_SECONDS, self._let_go)

    def _let_go(self, *_: object) -> None:
        if not self._are_let_go:
            self._are_let_go = True
            for timeout in (*self._elapsed, *(t for t in self._pending if t.is_due)):
                timeout.fire()
            self._pending, self._elapsed = [], {}
            self._operations.open.clear()
