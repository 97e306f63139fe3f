"""An agent's heartbeat in Redis: renews the lease, frees dead workers' tasks, wakes due ones."""

import asyncio
import contextlib
import time
import weakref

from stepline.schemas.support import log, stack
from stepline.schemas.wire import task_ids
from stepline.state.runs import Run
from stepline.state.store import Wake

from .executor import Executor

_INTERVAL_SECONDS = 0.2
_SHORTEST_INTERVAL_SECONDS = 0.01
# After a gap, every lease may have lapsed only because Redis was away. So a worker frees others'
# tasks only once it has been in touch for long enough for them to have renewed.
_GAP_SECONDS = 1.0
_IN_TOUCH_SECONDS = 2.0


class Heartbeat:
    def __init__(self, executor: Executor) -> None:
        self._program = program = executor.program
        self._store = executor.process.store
        self._executor = executor
        self._scheduler = executor.scheduler
        self._per_bucket = 1 + 2 * program.agent.max_in_flight // len(task_ids.BUCKETS)
        self._reported_stalled: weakref.WeakSet[Run] = weakref.WeakSet()

    async def run(self) -> None:
        in_touch_since = last_seen = time.monotonic()
        lapsed_before = 0
        while True:
            try:
                store_time, found_due = await self._sweep(lapsed_before)
            except Exception as error:
                log.error("cannot sweep", agent=self._program.name, stack=stack(error))
                store_time, found_due = 0, False
            now = time.monotonic()
            if now - last_seen > _GAP_SECONDS:
                in_touch_since = now
            last_seen = now
            # A time already seen, so that a sweep which an outage delays frees nobody else.
            lapsed_before = store_time if now - in_touch_since > _IN_TOUCH_SECONDS else 0
            self._report_stalled()
            await self._rest(found_due)

    async def _sweep(self, lapsed_before: int) -> tuple[int, bool]:
        executor = self._executor
        lease = (self._program.id, executor.process.name, executor.lease_ms)
        sweep = await self._store.sweep(*lease, lapsed_before=lapsed_before, limit=self._per_bucket)
        self._scheduler.wake(sweep.due)
        # Our lease would otherwise keep a task whose run has ended in an unexpected error.
        forgotten = [claim for claim in sweep.held if claim.token not in executor.runs]
        await asyncio.gather(*(self._store.release(claim, Wake(0, "", 0)) for claim in forgotten))
        return sweep.now, bool(sweep.due)

    async def _rest(self, found_due: bool) -> None:
        if not found_due:
            return await asyncio.sleep(_INTERVAL_SECONDS)
        await asyncio.sleep(_SHORTEST_INTERVAL_SECONDS)
        with contextlib.suppress(TimeoutError):
            # Python 3.11's wait_for can swallow a cancellation, and the worker would never stop.
            async with asyncio.timeout(_INTERVAL_SECONDS):
                await self._scheduler.no_woken_left.wait()

    def _report_stalled(self) -> None:
        idle_seconds = self._program.app.agent_session.idle_ttl_seconds
        for run in filter(None, self._executor.runs.values()):
            stalled = run.journal.now_ms() - run.journal.touched_at > idle_seconds * 1000
            if stalled and run not in self._reported_stalled:
                self._reported_stalled.add(run)
                run.log.warning("stalled", seconds_without_a_step=idle_seconds)
