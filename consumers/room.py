"""Keeps room in Redis for tasks to end: drops finished journals, then holds new events back."""

import asyncio
import contextlib
import time

from stepline.schemas.support import clock, log, stack
from stepline.state.redis.connection import FAULTS
from stepline.state.redis.store import RedisStore

from .pulse import Pulse

# Shares of maxmemory.
_TRIM_ABOVE = 0.6
_NO_QUEUES_ABOVE = 0.7
_NO_TASKS_ABOVE = 0.85
_BETWEEN_MEASUREMENTS = 0.02
_BYTES_PER_TASK = 1500
_INTERVAL_SECONDS = 1
_TEND_EVERY_SECONDS = 3600


class Room:
    def __init__(self, store: RedisStore, pulse: Pulse) -> None:
        self._store = store
        self._capacity = store.capacity
        self._pulse = pulse
        self._share = 0.0
        self._unmeasured_bytes = 0.0
        self._measuring = asyncio.Lock()

    @property
    def takes_queues(self) -> bool:
        return self._share < _NO_QUEUES_ABOVE

    @property
    def takes_tasks(self) -> bool:
        return self._share < _NO_TASKS_ABOVE

    @property
    def shortage(self) -> str:
        megabytes = self._capacity.max_bytes / 2**20
        held = "Events behind a busy key" if self.takes_tasks else "New events"
        return (
            f"Redis is close to its maxmemory of {megabytes:.0f} MiB. {held} stay on Kafka until "
            "tasks have ended, or until Redis has more memory."
        )

    async def take(self, size: int) -> None:
        """An event of this size may be stored next."""
        if not self._capacity.max_bytes:
            return
        async with self._measuring:
            if self._unmeasured_bytes <= 0 and self.takes_tasks:
                await self._measure(weigh=True)
            self._unmeasured_bytes -= size + _BYTES_PER_TASK

    async def _measure(self, *, weigh: bool) -> None:
        capacity, before = self._capacity, (self.takes_queues, self.takes_tasks)
        with contextlib.suppress(*FAULTS):  # The outage is reported elsewhere.
            await capacity.measure()
            # Under `allkeys-*` an eviction pauses writes, so ours must not cause one.
            if not capacity.policy.startswith("volatile"):
                while self._used() > _TRIM_ABOVE and await self._trim():
                    await capacity.measure()
            if capacity.policy == "noeviction" or self._used() < _NO_QUEUES_ABOVE:
                self._share = self._used()
            elif weigh or not self.takes_queues:
                # Such a Redis is always full, of what it can evict. Ours may take about half.
                ours = await self._unfinished_bytes() / capacity.nodes / capacity.max_bytes
                self._share = min(self._used(), 2 * ours)
        self._unmeasured_bytes = capacity.max_bytes * _BETWEEN_MEASUREMENTS
        if before != (self.takes_queues, self.takes_tasks):
            self._pulse.stir_all()

    def _used(self) -> float:
        capacity = self._capacity
        return capacity.used_bytes / capacity.max_bytes if capacity.max_bytes else 0

    async def _trim(self) -> int:
        return sum([await self._store.indexes(i).trim() for i in await self._store.agents()])

    async def _unfinished_bytes(self) -> int:
        store = self._store
        return sum([await store.indexes(i).unfinished_bytes() for i in await store.agents()])

    async def run(self) -> None:
        await asyncio.gather(self._keep_measuring(), self._keep_guards())

    async def _keep_measuring(self) -> None:
        is_skewed, weigh = False, True
        while True:
            try:
                async with self._measuring:
                    await self._measure(weigh=weigh)
            except Exception as error:
                log.error("cannot measure Redis", stack=stack(error))
            if (warning := clock.skew_warning()) and not is_skewed:
                log.warning("clock skew", seconds=clock.skew_seconds(), reason=warning)
            is_skewed, weigh = bool(warning), False
            await asyncio.sleep(_INTERVAL_SECONDS)

    async def _keep_guards(self) -> None:
        policy, tended_at = "noeviction", float("-inf")
        while True:
            now = self._capacity.policy
            is_due = now != "noeviction" and time.monotonic() - tended_at > _TEND_EVERY_SECONDS
            if now != policy or is_due:
                with contextlib.suppress(*FAULTS):
                    await self._capacity.tend_guards()
                    log.info("guards tended", policy=now)
                    policy, tended_at = now, time.monotonic()
            await asyncio.sleep(_INTERVAL_SECONDS)
