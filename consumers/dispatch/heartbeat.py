"""An agent's heartbeat in Redis: renews the lease, frees dead workers' tasks, wakes due ones."""

import asyncio
import contextlib
import time
import weakref

from stepline.consumers.pulse import INTERVAL_SECONDS, UNASKED_SECONDS
from stepline.schemas.support import clock, log, stack
from stepline.schemas.wire import task_ids
from stepline.state.redis.store import Sweep
from stepline.state.runs import Run
from stepline.state.store import Wake

from .executor import Executor

_SHORTEST_INTERVAL_SECONDS = 0.01
# After a gap, every lease may have lapsed only because Redis was away. So a worker frees others'
# tasks only once it has been in touch for long enough for them to have renewed.
_GAP_SECONDS = 1.0
_IN_TOUCH_SECONDS = 2.0
_CALLED_BACK_PER_SECOND = 50


class Heartbeat:
    def __init__(self, executor: Executor) -> None:
        self._program = program = executor.program
        self._store = executor.process.store
        self._executor = executor
        self._scheduler = executor.scheduler
        self._per_bucket = 1 + 2 * program.agent.max_in_flight // len(task_ids.BUCKETS)
        self._reported_stalled: weakref.WeakSet[Run] = weakref.WeakSet()
        self._bell = executor.process.pulse.listen(program.id)
        self._rung_at = float("-inf")

    async def run(self) -> None:
        await asyncio.gather(self._beat(), self._call_back_parked())

    async def _beat(self) -> None:
        in_touch_since = last_seen = time.monotonic()
        lapsed_before = 0
        while True:
            try:
                sweep = await self._sweep(lapsed_before)
            except Exception as error:
                log.error("cannot sweep", agent=self._program.name, stack=stack(error))
                sweep = Sweep(0, [], [], next_due=0)
            now = time.monotonic()
            if now - last_seen > _GAP_SECONDS:
                in_touch_since = now
            last_seen = now
            # A time already seen, so that a sweep which an outage delays frees nobody else.
            lapsed_before = sweep.now if now - in_touch_since > _IN_TOUCH_SECONDS else 0
            self._report_stalled()
            await (self._let_woken_start() if sweep.due else self._rest(sweep))

    async def _call_back_parked(self) -> None:
        """A new worker may have what they lacked, and the line that they stood in may be gone."""
        for at, task_id in sorted(await self._store.indexes(self._program.id).oldest("outage", 0)):
            if at:
                self._scheduler.call_back(task_id)
                await asyncio.sleep(1 / _CALLED_BACK_PER_SECOND)

    async def _sweep(self, lapsed_before: int) -> Sweep:
        executor, added = self._executor, self._executor.gate.added
        lease = (self._program.id, executor.process.name, executor.lease_ms)
        sweep = await self._store.sweep(*lease, lapsed_before=lapsed_before, limit=self._per_bucket)
        executor.gate.note_count(sweep.parked_for_services, added)
        self._scheduler.wake(sweep.due)
        # Our lease would otherwise keep a task whose run has ended in an unexpected error.
        forgotten = [claim for claim in sweep.held if claim.token not in executor.runs]
        await asyncio.gather(*(self._store.release(claim, Wake(0, "", 0)) for claim in forgotten))
        if sweep.has_lease and time.monotonic() - self._rung_at > executor.lease_ms / 2000:
            self._rung_at = time.monotonic()
            await self._store.bells.ring(self._program.id)  # So that idle workers watch the lease.
        return sweep

    async def _rest(self, sweep: Sweep) -> None:
        now, executor = clock.now_ms(), self._executor
        is_watchful = sweep.has_lease or executor.runs or not executor.gate.is_open
        seconds = min(
            executor.lease_ms / 10_000 if is_watchful else UNASKED_SECONDS,
            (sweep.next_due - now) / 1000,
            (sweep.lease_ends - now) / 1000 - _IN_TOUCH_SECONDS - _GAP_SECONDS,
        )
        await self._bell.rest(INTERVAL_SECONDS, max(seconds, INTERVAL_SECONDS))

    async def _let_woken_start(self) -> None:
        await asyncio.sleep(_SHORTEST_INTERVAL_SECONDS)
        with contextlib.suppress(TimeoutError):
            # Python 3.11's wait_for can swallow a cancellation, and the worker would never stop.
            async with asyncio.timeout(INTERVAL_SECONDS):
                await self._scheduler.no_woken_left.wait()

    def _report_stalled(self) -> None:
        idle_seconds = self._program.app.agent_session.idle_ttl_seconds
        for run in filter(None, self._executor.runs.values()):
            stalled = run.journal.now_ms() - run.journal.touched_at > idle_seconds * 1000
            if stalled and run not in self._reported_stalled:
                self._reported_stalled.add(run)
                run.log.warning("stalled", seconds_without_a_step=idle_seconds)
