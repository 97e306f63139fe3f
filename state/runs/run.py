"""Durable steps: one worker's run of a task, from its journal to its end or its next wait.

Resuming is running again: a step that is in the journal returns its stored result. A step that
must not go on never returns. Once every step has finished or stopped like that, the run cancels
the task's code. A wait or a handover therefore cuts no call off, whatever the code does with
exceptions.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from stepline.schemas.errors import OwnershipLost, StepFailed, Suspended, UnusableJournal
from stepline.schemas.support import exact_json
from stepline.schemas.support.logs import Logger
from stepline.state.journal.entries import STEP_KINDS, Entry, root_of
from stepline.state.journal.journal import Journal

T = TypeVar("T")

# A longer back-off parks the task.
LONGEST_PAUSE_SECONDS = 30
# How long parallel branches get to reach their next step before the run counts as idle.
_IDLE_SECONDS = 0.005
_CATCH_UP_SECONDS = 1
_EXPLAIN_EVERY_SECONDS = 2


@dataclass(slots=True)
class Wait:
    reason: str
    until: int | None = None
    request: dict[str, Any] | None = None
    # A write in doubt keeps the task waiting even if its code has ended without that step.
    delays_outcome: bool = False
    # Whether time alone will not end it.
    is_outage: bool = False


class Run:
    def __init__(self, journal: Journal, log: Logger) -> None:
        self.journal = journal
        self.log = log
        self.waits: list[Wait] = []
        self.handing_over = False
        # Until its first new step ends, it may be repeating what a dead worker had begun.
        self.follows_crash = False
        # Called whenever the task shows that it does not bring its worker down.
        self.on_harmless: Callable[[], None] | None = None
        self._unvisited = {entry.root for entry in journal} - {""} - journal.optional_roots
        self._main: asyncio.Task[Any] | None = None
        self._busy = 0
        self._stopped: set[asyncio.Task[Any]] = set()
        self._abandoned: set[asyncio.Task[Any]] = set()
        # Each with a way to ask whether its write is in doubt.
        self._seen_through: dict[asyncio.Task[Any] | None, Callable[[], bool]] = {}
        self._fault: Exception | None = None
        self._closed = False
        self._changed = asyncio.Event()
        self._explained = ("", 0.0)

    @property
    def moved_at(self) -> int:
        """When it last journaled, or last waited out an outage."""
        paused_ms_ago = int((time.monotonic() - self._explained[1]) * 1000)
        return max(self.journal.touched_at, self.journal.now_ms() - paused_ms_ago)

    @property
    def held_up_by(self) -> str:
        """The reason for a pause in place that is under way."""
        reason, at = self._explained
        return reason if time.monotonic() - at < 2 * _EXPLAIN_EVERY_SECONDS else ""

    async def drive(self, code: Coroutine[Any, Any, T]) -> T:
        """Run the task's code. Raises Suspended, OwnershipLost or UnusableJournal if it stops."""
        main = asyncio.create_task(code)
        self._main = main
        main.add_done_callback(lambda _: self._changed.set())
        try:
            await self._until_idle(main)
            if self._fault:
                raise self._fault
            if not main.done() or any(wait.delays_outcome for wait in self.waits):
                raise Suspended
            if main.cancelled():
                raise StepFailed("The handler cancelled itself.", cause="handler_error")
            return main.result()
        finally:
            self._closed = True
            for task in filter(None, {main, *self._seen_through, *self._stopped}):
                task.cancel()
                task.add_done_callback(_discard_result)

    async def _until_idle(self, main: asyncio.Task[Any]) -> None:
        while not isinstance(self._fault, OwnershipLost):
            self._changed.clear()
            if self._busy or not (main.done() or self._stopped):
                await self._changed.wait()
            elif main.done():
                return
            else:
                await asyncio.sleep(_IDLE_SECONDS)
                if not self._changed.is_set() and not self._busy:
                    return

    async def step(
        self, path: str, kind: str, work: Callable[[], Awaitable[Entry]], *, writes: bool = False
    ) -> Any:
        """The journaled result at `path`. If there is none, `work` runs and must journal it."""
        root = root_of(path)
        begun = root in self._unvisited
        self._unvisited.discard(root)
        entry = self.journal.get(path)
        self._busy += 1
        try:
            if entry is None:
                if self._unvisited and root and not begun:
                    await self._check_order(path, writes)
                await self.checkpoint()
                entry = await work()
            elif entry.kind not in (kind, "failure"):
                raise _mismatch(f"has '{path}' as a {entry.kind}, not as a {kind}")
            elif entry.kind == "failure":
                await self._let_branches_replay()
        except (OwnershipLost, UnusableJournal) as fault:
            await self._stop(fault)
        finally:
            self._busy -= 1
            if self._stopped or (self._main and self._main.done()):
                self._changed.set()
        if entry.kind == "failure":
            raise StepFailed(entry.value["reason"], cause=entry.value["cause"], step=path)
        return entry.value

    async def _let_branches_replay(self) -> None:
        """A failure cancels its siblings, which first got as far as the journal shows."""
        left = None
        while self._unvisited and len(self._unvisited) != left:
            left = len(self._unvisited)
            await asyncio.sleep(_IDLE_SECONDS)

    async def see_through(
        self, path: str, step: Coroutine[Any, Any, T], in_doubt: Callable[[], bool]
    ) -> T:
        """If the caller is cancelled, let the step settle what it has sent, but send no more."""
        task = asyncio.create_task(step)
        self._seen_through[task] = in_doubt
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self._abandoned.add(task)
            if task in self._stopped:
                task.cancel()
            # Journaled before the code goes on, or a replay would take the step up again.
            if not (self._closed or self.journal.get(path) or self.journal.is_abandoned(path)):
                await self._note_abandoned(path)
            raise

    async def _note_abandoned(self, path: str) -> None:
        self._busy += 1
        try:
            await self.journal.append(f"{path}/abandoned", "abandoned", None)
        except OwnershipLost as fault:
            self._fault = fault
        finally:
            self._busy -= 1
            self._changed.set()

    def _is_settling(self) -> bool:
        in_doubt = self._seen_through.get(asyncio.current_task())
        return in_doubt is not None and in_doubt()

    async def _check_order(self, path: str, writes: bool) -> None:
        """New work while journaled steps lie unvisited means that the code has changed."""
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while self._unvisited and time.monotonic() < deadline:
            await asyncio.sleep(_IDLE_SECONDS)
        # Parallel branches may overtake each other, which is harmless unless this one writes.
        if self._unvisited and (writes or asyncio.current_task() is self._main):
            raise _mismatch(f"has the step '{min(self._unvisited)}', but the code ran '{path}'")

    async def record(self, path: str, kind: str, value: Any, **details: Any) -> Entry:
        entry = await self.journal.append(path, kind, value, **details)
        if kind in STEP_KINDS:
            self._explained, self.follows_crash = ("", 0.0), False
            if self.on_harmless:
                self.on_harmless()
        return entry

    async def note(self, path: str, kind: str, value: Any) -> Any:
        """A step that does no work: the value as it was first journaled."""
        return await self.step(path, kind, lambda: self.record(path, kind, value))

    async def fail(self, path: str, cause: str, reason: str, **details: Any) -> Entry:
        return await self.record(path, "failure", {"cause": cause, "reason": reason}, **details)

    async def checkpoint(self) -> None:
        """Stop here if no new work may begin."""
        ended = self._closed or (self._main is not None and self._main.done())
        abandoned = self._abandoned and asyncio.current_task() in self._abandoned
        if (ended or abandoned) and (self._closed or not self._is_settling()):
            await self._stop()
        if self._fault or self.handing_over or self.journal.cancel_requested:
            await self._stop()

    async def park(self, wait: Wait) -> NoReturn:
        wait.delays_outcome = self._is_settling()
        self.waits.append(wait)
        try:
            await self._stop()
        finally:
            # The code gave this step up and goes on without it.
            if not self._closed and not wait.delays_outcome:
                self.waits.remove(wait)

    async def _stop(self, fault: Exception | None = None) -> NoReturn:
        task = asyncio.current_task()
        self._fault = self._fault or fault
        self._changed.set()
        if self._closed or task is None or task in self._abandoned:
            raise asyncio.CancelledError
        self._stopped.add(task)
        self._busy -= 1
        never: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()
        try:
            await never
        finally:
            self._busy += 1
            self._stopped.remove(task)

    async def deadline(self, path: str, seconds: float) -> int:
        """A time that is fixed when `path` is first reached."""
        timer = self.journal.get(path) or await self.record(
            path, "timer", {"until": self.journal.now_ms() + int(seconds * 1000)}
        )
        return int(timer.value["until"])

    async def sleep_until(self, until: int, reason: str) -> None:
        if self.journal.now_ms() < until:
            await self.park(Wait(reason, until))

    async def receive(self, path: str, wait: Wait) -> Any:
        """Park until the signal named `path` has come. If the wait ends first, return None."""
        entry = self.journal.get(f"{path}/answer")
        if entry is None:
            if path in self.journal.signals:
                answer = exact_json.loads(self.journal.signals[path])
            elif wait.until is not None and self.journal.now_ms() >= wait.until:
                answer = await self.journal.answer(path, None)
            else:
                await self.park(wait)
            entry = await self.record(f"{path}/answer", "answer", answer)
        return entry.value

    async def back_off(self, attempt: Entry) -> None:
        """Wait until a failed attempt may be followed by the next, parked if that is far off."""
        until, reason = attempt.value["retry_at"], attempt.value["reason"]
        seconds = (until - self.journal.now_ms()) / 1000
        if seconds > LONGEST_PAUSE_SECONDS:
            await self.park(Wait(reason, until))
        await self.pause(seconds, reason)

    async def pause(self, seconds: float, reason: str, until: asyncio.Event | None = None) -> None:
        """Wait in place, keeping the slot, with the reason on show. `until` cuts it short."""
        deadline = time.monotonic() + seconds
        until = until or asyncio.Event()
        while not until.is_set() and (left := deadline - time.monotonic()) > 0:
            last_reason, explained_at = self._explained
            # Explaining again is how a paused task learns of a cancellation or a takeover.
            if reason != last_reason or time.monotonic() - explained_at > _EXPLAIN_EVERY_SECONDS:
                self._explained = (reason, time.monotonic())
                await self.journal.explain(reason)
            if self.on_harmless:
                self.on_harmless()
            await self.checkpoint()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(left, 0.5)):
                    await until.wait()
        await self.checkpoint()

    async def outage(self, seconds: float, reason: str, over: asyncio.Event | None = None) -> None:
        """A pause that may be repeated for as long as a service is down."""
        await self.pause(seconds, reason, over)


def _discard_result(task: asyncio.Task[Any]) -> None:
    """Until it is asked, a cancelled task keeps its traceback, and so the whole run, in a cycle."""
    with contextlib.suppress(asyncio.CancelledError):
        task.exception()


def _mismatch(difference: str) -> UnusableJournal:
    return UnusableJournal(
        f"The journal {difference}. Deploy code that takes the journaled steps (it can branch on "
        "task.version), or cancel the task."
    )
