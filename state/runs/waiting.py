"""How a step waits: parked, which holds nothing, or for a short while in its slot."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from stepline.schemas.errors import StepFailed
from stepline.schemas.support import exact_json
from stepline.state.journal import Journal
from stepline.state.journal.entries import Answered, Asked, FailedAttempt, Timer

from .activity import Activity

LONGEST_PAUSE_SECONDS = 30
# A longer back-off parks the task.
_LONGEST_BACK_OFF_SECONDS = 0.5
_FIRST_LOOK_SECONDS = 2
_EXPLAIN_EVERY_SECONDS = 2


@dataclass(slots=True)
class Wait:
    reason: str
    until: int | None = None
    question: Asked | None = None
    # A write in doubt keeps the task waiting even if its code has ended without that step.
    delays_outcome: bool = False
    # Whether time alone will not end it.
    is_outage: bool = False
    is_back_off: bool = False
    is_for_child: bool = False
    # When an outage becomes an error.
    gives_up_at: int | None = None
    # Is given a function that wakes the task before its time.
    once_parked: Callable[[Callable[[], None]], None] | None = None


class Outage(Exception):
    """A call cannot be made now. Its caller waits, or turns to another service."""

    def __init__(self, wait: Wait) -> None:
        self.wait = wait


@dataclass(slots=True)
class Slots:
    """How many tasks of an agent a worker runs at once, and how many it has finished."""

    count: int
    finished: int = 0


class Waiting:
    def __init__(self, journal: Journal, activity: Activity) -> None:
        self._journal = journal
        self._activity = activity
        self.parked: list[Wait] = []
        # Whether a new event of the key is to wake the task.
        self.listens = False
        # The paths of delegations that the code has stopped waiting for.
        self.given_up: list[str] = []
        # Until its first new step ends, it may be repeating what a dead worker had begun.
        self.follows_crash = False
        self._explained = ("", 0.0)
        self._outage_began: float | None = None

    @property
    def moved_at(self) -> int:
        """When the task last journaled, or last waited out an outage."""
        paused_ms_ago = int((time.monotonic() - self._explained[1]) * 1000)
        return max(self._journal.touched_at, self._journal.now_ms() - paused_ms_ago)

    @property
    def held_up_by(self) -> str:
        """The reason for a pause that is under way."""
        reason, at = self._explained
        return reason if time.monotonic() - at < 2 * _EXPLAIN_EVERY_SECONDS else ""

    def note_progress(self) -> None:
        self._explained, self.follows_crash = ("", 0.0), False
        self._outage_began = None
        self._activity.is_harmless.set()

    async def park(self, wait: Wait) -> NoReturn:
        while True:
            await self._park([wait], None)

    async def _park(self, waits: Sequence[Wait], seconds: float | None) -> None:
        is_settling, is_over = self._activity.is_settling, False
        for wait in waits:
            wait.delays_outcome = is_settling
        self.parked += waits
        try:
            await self._activity.rest(seconds)
            is_over = True
        finally:
            # Or the code gave this step up, and goes on without it.
            if is_over or not (self._activity.closed or is_settling):
                for wait in waits:
                    self.parked.remove(wait)

    async def deadline(self, path: str, seconds: float) -> int:
        """A time that is fixed when `path` is first reached."""
        journal = self._journal
        timer = Timer(path=path, until=journal.now_ms() + int(seconds * 1000))
        return (journal.find(path, Timer) or await journal.append(timer)).until

    async def sleep_until(self, until: int, reason: str) -> None:
        """If other branches keep the run going for that long, it ends in place."""
        while (left_ms := until - self._journal.now_ms()) > 0:
            await self._park([Wait(reason, until)], left_ms / 1000)
            await self._activity.checkpoint()

    async def receive(self, path: str, wait: Wait) -> Answered:
        """Park until the signal named `path` has come. If the wait ends first, it holds None."""
        journal = self._journal
        if entry := journal.find(f"{path}/answer", Answered):
            return entry
        if path in journal.signals:
            answer = exact_json.loads(journal.signals[path])
        elif wait.until is not None and journal.now_ms() >= wait.until:
            answer = await journal.answer(path, None)
        else:
            await self.park(wait)
        entry = await journal.append(Answered(path=f"{path}/answer", value=answer))
        self.note_progress()
        return entry

    async def back_off(self, attempt: FailedAttempt) -> None:
        """Wait until a failed attempt may be followed by the next, parked unless that is soon."""
        seconds = (attempt.retry_at - self._journal.now_ms()) / 1000
        if seconds > _LONGEST_BACK_OFF_SECONDS:
            await self._park([Wait(attempt.reason, attempt.retry_at, is_back_off=True)], seconds)
        elif seconds > 0:
            await asyncio.sleep(seconds)
        await self._activity.checkpoint()

    async def pause(self, seconds: float, reason: str, until: asyncio.Event | None = None) -> None:
        """Wait in place, keeping the slot, with the reason on show. `until` cuts it short."""
        deadline = time.monotonic() + seconds
        until = until or asyncio.Event()
        while not until.is_set() and (left := deadline - time.monotonic()) > 0:
            last_reason, explained_at = self._explained
            # Explaining again is how a paused task learns of a cancellation or a takeover.
            if reason != last_reason or time.monotonic() - explained_at > _EXPLAIN_EVERY_SECONDS:
                self._explained = (reason, time.monotonic())
                await self._journal.explain(reason)
            self._activity.is_harmless.set()
            await self._activity.checkpoint()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(left, 0.5)):
                    await until.wait()
        await self._activity.checkpoint()

    async def outage(self, path: str, waits: Sequence[Wait], most_seconds: float | None) -> None:
        """Park the step at `path`. If other branches keep the run going, return to look again.

        Raises StepFailed after `most_seconds`, unless the step is a write in doubt.
        """
        journal, now = self._journal, time.monotonic()
        if most_seconds is not None and not self._activity.is_settling:
            end = await self.deadline(f"{path}/outage{journal.generation}", most_seconds)
            if journal.now_ms() >= end:
                reason = f"It was given up after {most_seconds:g} s, as {waits[0].reason}"
                raise StepFailed(reason, cause="outage")
            for wait in waits:
                wait.until, wait.gives_up_at = min(wait.until or end, end), end
        # Ever more rarely, since each look keeps the run from parking for a while.
        self._outage_began = self._outage_began or now
        seconds = max(_FIRST_LOOK_SECONDS, now - self._outage_began)
        soonest = min((wait.until or 0) - journal.now_ms() for wait in waits) / 1000
        await self._park(waits, min(seconds, max(soonest, 0)))
        await self._activity.checkpoint()
