"""Knows which of a run's steps are at work and which have stopped, and so when the run is idle.

A step that must not go on never returns. Once every step has finished or stopped like that, the
code is cancelled. So a wait or a handover cuts no call off, whatever the code does with exceptions.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from stepline.schemas.errors import OwnershipLost
from stepline.state.journal import Journal

T = TypeVar("T")
Branch = asyncio.Task[Any]

# How long parallel branches get to reach their next step before the run counts as idle.
IDLE_SECONDS = 0.005


class Activity:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.main: Branch | None = None
        self.handing_over = self.closed = False
        self.fault: Exception | None = None
        # Set once the task has shown that it does not bring its worker down.
        self.is_harmless = asyncio.Event()
        # The writes that outlive their callers, each with a way to ask whether it is in doubt.
        self.seen_through: dict[Branch | None, Callable[[], bool]] = {}
        self._busy = 0
        self._stopped: set[Branch] = set()
        self._abandoned: set[Branch] = set()
        self._changed = asyncio.Event()

    def __enter__(self) -> None:
        """A step is at work."""
        self._busy += 1

    def __exit__(self, *_: object) -> None:
        self._busy -= 1
        if self._stopped or (self.main and self.main.done()):
            self._changed.set()

    async def until_idle(self, code: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self.main = main = asyncio.create_task(code)
        main.add_done_callback(lambda _: self._changed.set())
        while not isinstance(self.fault, OwnershipLost):
            self._changed.clear()
            if self._busy or not (main.done() or self._stopped):
                await self._changed.wait()
            elif main.done():
                break
            else:
                await asyncio.sleep(IDLE_SECONDS)
                if not self._changed.is_set() and not self._busy:
                    break
        return main

    def close(self) -> None:
        self.closed = True
        for task in filter(None, {self.main, *self.seen_through, *self._stopped}):
            task.cancel()
            task.add_done_callback(_discard_result)

    def abandon(self, write: Branch) -> None:
        self._abandoned.add(write)
        if write in self._stopped:
            write.cancel()

    @property
    def is_settling(self) -> bool:
        """Whether the caller is a write in doubt."""
        in_doubt = self.seen_through.get(asyncio.current_task())
        return in_doubt is not None and in_doubt()

    async def checkpoint(self) -> None:
        """Stop here if no new work may begin."""
        ended = self.main is not None and self.main.done()
        given_up = ended or (self._abandoned and asyncio.current_task() in self._abandoned)
        if self.closed or (given_up and not self.is_settling):
            await self.stop()
        if self.fault or self.handing_over or self._journal.cancel_requested:
            await self.stop()

    def note_fault(self, fault: Exception | None) -> None:
        self.fault = self.fault or fault
        self._changed.set()

    async def stop(self, fault: Exception | None = None) -> NoReturn:
        task = asyncio.current_task()
        self.note_fault(fault)
        if self.closed or task is None or task in self._abandoned:
            raise asyncio.CancelledError
        self._stopped.add(task)
        self._busy -= 1
        never: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()
        try:
            await never
        finally:
            self._busy += 1
            self._stopped.remove(task)


def _discard_result(task: Branch) -> None:
    """Until it is asked, a cancelled task keeps its traceback, and so the whole run, in a cycle."""
    with contextlib.suppress(asyncio.CancelledError):
        task.exception()
