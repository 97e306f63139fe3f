"""Knows which of a run's steps are at work and which have stopped, and whether its code can move.

A step that must not go on never returns. Once every step has finished or stopped like that, the
code is cancelled. So a wait or a handover cuts no call off, whatever the code does with exceptions.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from stepline.state.journal import Journal

from .branches import AsyncTask, Branches

# Code that spins on `sleep(0)` until a step has ended must not keep that step's result from it.
_MOST_TURNS = 1000


class Activity:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.loop = asyncio.get_running_loop()
        self.main: AsyncTask | None = None
        self.branches = Branches(journal.claim.task_id)
        self.handing_over = self.closed = False
        # Set by code whose idle connections have tasks of their own, which no step waits for.
        self.has_idle_helpers = False
        self.fault: Exception | None = None
        # Set once the task has shown that it does not bring its worker down.
        self.is_harmless = asyncio.Event()
        # The writes that outlive their callers, each with a way to ask whether it is in doubt.
        self.seen_through: dict[AsyncTask | None, Callable[[], bool]] = {}
        self.busy = 0
        self.stopped: set[AsyncTask] = set()
        # When a step last began or ended.
        self.moved_at = time.monotonic()
        self._abandoned: set[AsyncTask] = set()
        self._stirred = False
        self._change: asyncio.Future[None] | None = None

    def stir(self, *_: object) -> None:
        """Something has happened that may let the code move."""
        self._stirred = True
        if change := self._change:
            self._change = None
            if not change.done():
                change.set_result(None)

    async def settled(self) -> None:
        """Returns when no callback of the code is left on the loop. The loop runs them in order."""
        for _ in range(_MOST_TURNS):
            if not self._stirred:
                return
            self._stirred = False
            await asyncio.sleep(0)

    async def changed(self, seconds: float | None = None) -> None:
        if not self._stirred:
            self._change = change = self.loop.create_future()
            timer = None if seconds is None else self.loop.call_later(seconds, self.stir)
            try:
                await change
            finally:
                if timer:
                    timer.cancel()

    def end_work(self) -> None:
        self.busy -= 1
        self.moved_at = time.monotonic()
        if self.stopped or len(self.branches.alive) > 1 or (self.main and self.main.done()):
            self.stir()

    def close(self, others: Iterable[AsyncTask]) -> None:
        self.closed = True
        for task in dict.fromkeys([self.main, *others, *self.seen_through, *self.stopped]):
            if task and task.done():
                discard_result(task)
            elif task:
                task.cancel()
                task.add_done_callback(discard_result)
        # Their contexts lead back here, and the cycle would keep the journal in memory.
        self.main = None
        self.seen_through.clear()
        self._abandoned.clear()

    def abandon(self, write: AsyncTask) -> None:
        self._abandoned.add(write)
        if write in self.stopped:
            write.cancel()

    @property
    def is_settling(self) -> bool:
        """Whether the caller is a write in doubt."""
        in_doubt = self.seen_through.get(asyncio.current_task())
        return in_doubt is not None and in_doubt()

    @property
    def is_abandoned(self) -> bool:
        """Whether the caller is a write that the code has given up."""
        return bool(self._abandoned) and asyncio.current_task() in self._abandoned

    @property
    def is_interrupted(self) -> bool:
        return bool(self.fault) or self.handing_over or self._journal.cancel_requested

    @property
    def must_stop(self) -> bool:
        """Whether no new work may begin."""
        given_up = (self.main is not None and self.main.done()) or self.is_abandoned
        return self.closed or (given_up and not self.is_settling) or self.is_interrupted

    async def checkpoint(self) -> None:
        if self.must_stop:
            await self.stop()

    def note_fault(self, fault: Exception | None) -> None:
        self.fault = self.fault or fault
        self.stir()

    async def stop(self, fault: Exception | None = None) -> NoReturn:
        self.note_fault(fault)
        while True:
            await self.rest(None)

    async def rest(self, seconds: float | None) -> None:
        """A step is not at work for this long, so the run may end without it."""
        task = asyncio.current_task()
        if self.closed or task is None or task in self._abandoned:
            raise asyncio.CancelledError
        self.stopped.add(task)
        self.end_work()
        try:
            await (self.loop.create_future() if seconds is None else asyncio.sleep(seconds))
        finally:
            self.busy += 1
            self.stopped.remove(task)


def discard_result(task: asyncio.Future[Any]) -> None:
    """Until it is asked, a cancelled task keeps its traceback, and so the whole run, in a cycle."""
    with contextlib.suppress(asyncio.CancelledError):
        task.exception()
