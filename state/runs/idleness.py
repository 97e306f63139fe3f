"""Lets a run's code move one result at a time, and decides when it cannot move any more."""

import time

from stepline.schemas.errors import CodeChanged, OwnershipLost
from stepline.state.journal import Journal

from .activity import Activity
from .branches import AsyncTask, Awaits
from .operations import Operations
from .replay import Replay
from .timeouts import Timeout, Timeouts
from .waiting import LONGEST_PAUSE_SECONDS

_SOON_SECONDS = 1
# For how long after its last step a branch that awaits such a thing holds the run up.
_BEFORE_PARKING = {Awaits.OUTSIDE: LONGEST_PAUSE_SECONDS, Awaits.TICK: _SOON_SECONDS}
_IN_A_REPLAY = {
    Awaits.OUTSIDE: LONGEST_PAUSE_SECONDS,
    Awaits.TICK: LONGEST_PAUSE_SECONDS,
    Awaits.LOCK: _SOON_SECONDS,
}


class Idleness:
    def __init__(self, journal: Journal, activity: Activity, replay: Replay) -> None:
        self._journal = journal
        self._activity = activity
        self._replay = replay
        self.operations = Operations(activity)
        self.timeouts = Timeouts(journal, activity, self.operations)

    async def reached(self, main: AsyncTask) -> None:
        """Returns when the code has ended or is blocked for good, and no step is at work."""
        activity, replay = self._activity, self._replay
        while True:
            # The usual end, which needs no turn of the loop.
            if main.done() and not (activity.busy or activity.branches.alive.keys() - {main}):
                return
            await activity.settled()
            if isinstance(activity.fault, OwnershipLost):
                return
            if self._show_next(replay.next_index) or (
                not self.operations.first and replay.end_if_complete()
            ):
                continue
            if replay.is_over and not main.done():
                self.timeouts.journal_one()
            seconds: float | None = None
            if activity.busy:
                pass
            elif main.done():
                if not (replay.is_holding and replay.end(is_finished=True)):
                    return
                continue
            elif activity.fault or (activity.is_interrupted and activity.stopped):
                return
            elif not replay.is_over or replay.is_holding:
                seconds = self._unblock_replay()
            elif activity.stopped and (seconds := self._before_parking()) <= 0:
                return
            if seconds is None or seconds > 0:
                await activity.changed(seconds)

    def _show_next(self, before: float) -> bool:
        if shown := self.operations.show_next(before):
            self._activity.moved_at = time.monotonic()
        return shown

    def _patience(self, seconds: float) -> float:
        return self._activity.moved_at + seconds - time.monotonic()

    def _seconds_to(self, timeout: Timeout) -> float:
        return (timeout.until - self._journal.now_ms()) / 1000

    def _before_parking(self) -> float:
        if any(self._seconds_to(timeout) < _SOON_SECONDS for timeout in self.timeouts.pending):
            return _SOON_SECONDS
        seconds = _BEFORE_PARKING.get(self._activity.branches.awaits, 0)
        is_impatient = self._activity.has_idle_helpers
        return self._patience(min(seconds, _SOON_SECONDS) if is_impatient else seconds)

    def _unblock_replay(self) -> float | None:
        """The code has not asked for what is next in the journal. Returns how long to wait."""
        activity, replay, first = self._activity, self._replay, self.operations.first
        is_holding = bool(replay.is_holding or activity.stopped or (first and first.has_ended))
        is_holding |= any(t.is_due and self._journal.get(t.path) for t in self.timeouts.pending)

        def may_fire(timeout: Timeout) -> bool:
            # Otherwise the journal would have it. Format 1 kept no timeouts.
            return timeout.is_sleep or self._journal.is_from_format_1 or not is_holding

        awaits = activity.branches.awaits
        if (awaits < Awaits.OUTSIDE or not is_holding) and self.timeouts.fire_unjournaled(may_fire):
            activity.moved_at = time.monotonic()
            return 0
        if not is_holding:
            return None
        patience = _IN_A_REPLAY.get(awaits, 0)
        for timeout in filter(may_fire, self.timeouts.pending):
            longest = LONGEST_PAUSE_SECONDS if timeout.is_sleep else _SOON_SECONDS
            if not timeout.is_due and self._seconds_to(timeout) < longest:
                patience = max(patience, longest + _SOON_SECONDS)
        if (seconds := self._patience(patience)) > 0:
            return seconds
        try:
            if not (replay.decide_one() or self._show_next(float("inf"))):
                replay.end()
        except CodeChanged as fault:
            activity.note_fault(fault)
        return 0
