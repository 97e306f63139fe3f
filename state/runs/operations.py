"""Shows concurrent code its results one at a time, in the journal's order.

An operation is one use of the task, such as a step or a call. Its place in that order is the entry
that ended it. Between two results the code runs until it is blocked, so every run sees the same.
"""

import asyncio
import contextvars
import heapq
import itertools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from stepline.state.journal.entries import Entry
from stepline.state.journal.journal import current_branch

from .activity import Activity, discard_result
from .branches import AsyncTask

T = TypeVar("T")

# The place of one that has not reached its first step yet, or ended without any.
_AT_ONCE = -1


@dataclass(slots=True, eq=False)
class Operation:
    show: Callable[[], object]
    # The step that it has reached, and that step's place once it is journaled.
    path: str = ""
    index: int | None = None
    has_ended: bool = False


current_operation: ContextVar[Operation | None] = ContextVar("operation", default=None)


class Operations:
    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self.open: set[Operation] = set()
        self.tasks: set[AsyncTask] = set()
        self._order: list[tuple[int, int, Operation]] = []
        self._arrivals = itertools.count()

    async def perform(
        self, branch: str, work: Callable[[], Awaitable[T]], path: str | None, entry: Entry | None
    ) -> T:
        """The work has a task of its own, so that cancelling it takes no time on any run."""
        loop = self._activity.loop
        turn: asyncio.Future[None] = loop.create_future()
        operation = Operation(lambda: None if turn.done() else turn.set_result(None), path or "")
        self.open.add(operation)
        self.place(operation, entry.index if entry else None if path else _AT_ONCE)

        async def run() -> T:
            current_branch.set(branch)
            try:
                return await work()
            finally:
                self.end(operation)

        context = contextvars.copy_context()
        context.run(current_operation.set, operation)
        task = context.run(loop.create_task, run())
        tasks = {task, asyncio.current_task() or task}
        self.tasks |= tasks
        try:
            await turn
        except asyncio.CancelledError:
            task.cancel()
            task.add_done_callback(discard_result)
            raise
        finally:
            self.open.discard(operation)
            self.tasks -= tasks
        return task.result()

    def reach(self, path: str, entry: Entry | None) -> None:
        """The current operation has come to a step, or that step has been journaled."""
        if operation := current_operation.get():
            operation.path = path
            self.place(operation, entry.index if entry else None)

    def place(self, operation: Operation, index: int | None) -> None:
        if index is not None and index != operation.index:
            heapq.heappush(self._order, (index, next(self._arrivals), operation))
        operation.index = index

    def end(self, operation: Operation) -> None:
        operation.has_ended = True
        self.place(operation, _AT_ONCE if operation.index is None else operation.index)
        self._activity.stir()

    @property
    def first(self) -> Operation | None:
        """Of those that have their place."""
        while self._order:
            index, _, operation = self._order[0]
            if operation in self.open and operation.index == index:
                return operation
            heapq.heappop(self._order)
        return None

    def show_next(self, before: float) -> bool:
        first = self.first
        if first is None or not first.has_ended or (first.index or 0) > before:
            return False
        self.open.remove(first)
        first.show()
        return True
