"""How a step waits: parked, which holds nothing, or for a short while in its slot."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import NoReturn

from stepline.schemas.support import exact_json
from stepline.state.journal import Journal
from stepline.state.journal.entries import Answered, Asked, FailedAttempt, Timer

from .activity import Activity

# A longer back-off parks the task.
LONGEST_PAUSE_SECONDS = 30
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


class Waiting:
    def __init__(self, journal: Journal, activity: Activity) -> None:
        self._journal = journal
        self._activity = activity
        self.parked: list[Wait] = []
        # Until its first new step ends, it may be repeating what a dead worker had begun.
        self.follows_crash = False
        self._explained = ("", 0.0)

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
        self._activity.is_harmless.set()

    async def park(self, wait: Wait) -> NoReturn:
        while True:
            await self._park(wait, None)

    async def _park(self, wait: Wait, seconds: float | None) -> None:
        wait.delays_outcome = self._activity.is_settling
        self.parked.append(wait)
        is_over = False
        try:
            await self._activity.rest(seconds)
            is_over = True
        finally:
            # Or the code gave this step up, and goes on without it.
            if is_over or not (self._activity.closed or wait.delays_outcome):
                self.parked.remove(wait)

    async def deadline(self, path: str, seconds: float) -> int:
        """A time that is fixed when `path` is first reached."""
        journal = self._journal
        timer = Timer(path=path, until=journal.now_ms() + int(seconds * 1000))
        return (journal.find(path, Timer) or await journal.append(timer)).until

    async def sleep_until(self, until: int, reason: str) -> None:
        """If other branches keep the run going for that long, it ends in place."""
        while (left_ms := until - self._journal.now_ms()) > 0:
            await self._park(Wait(reason, until), left_ms / 1000)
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
        """Wait until a failed attempt may be followed by the next, parked if that is far off."""
        seconds = (attempt.retry_at - self._journal.now_ms()) / 1000
        if seconds > LONGEST_PAUSE_SECONDS:
            await self.park(Wait(attempt.reason, attempt.retry_at))
        await self.pause(seconds, attempt.reason)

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

    async def outage(self, seconds: float, reason: str, over: asyncio.Event | None = None) -> None:
        """A pause that may be repeated for as long as a service is down."""
        await self.pause(seconds, reason, over)
