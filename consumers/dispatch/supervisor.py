"""Stops an agent's work when an operator says so or Redis has lost data, and reports on it."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from stepline.consumers.dispatch.executor import Executor
from stepline.consumers.dispatch.scheduler import Scheduler
from stepline.producers.kafka import topics
from stepline.schemas.support.logs import Logger, stack
from stepline.state.redis.control import Control
from stepline.state.redis.loss_detection import LossDetector

LOST = (
    "Redis is empty, or older than what workers stored in it. "
    "Run `stepline replay APP --mode recover`; work then goes on by itself."
)
_INTERVAL_SECONDS = 1
_KAFKA_SECONDS = 3
_REASONS_SHOWN = 5


class Supervisor:
    def __init__(
        self,
        worker: str,
        group: str,
        admin: AIOKafkaAdminClient,
        control: Control,
        detector: LossDetector,
        executor: Executor,
        scheduler: Scheduler,
        register: Callable[[], Awaitable[None]],
        log: Logger,
    ) -> None:
        self._register = register
        self._worker = worker
        self._group = group
        self._admin = admin
        self._control = control
        self._detector = detector
        self._executor = executor
        self._scheduler = scheduler
        self._log = log
        self._runs_vouched_for = -1
        self.paused: str | None = None
        self.kafka_answered_at = self.redis_answered_at = 0.0

    async def check(self) -> None:
        """Raises KafkaError if the group's commits cannot be read."""
        async with asyncio.timeout(_KAFKA_SECONDS):
            committed = await topics.group_offsets(self._admin, self._group)
        self.kafka_answered_at = time.monotonic()
        await self._judge([offset.metadata or "" for offset in committed.values()])

    async def _judge(self, watermarks: list[str]) -> None:
        intact = await self._detector.is_intact(watermarks)
        if intact and not all(count for _, count in self._detector.known.values()):
            intact = await self._detector.watermark() is not None
        self._executor.rewinds.flags = flags = await self._control.flags()
        self.redis_answered_at = time.monotonic()
        by_operator = flags.get("paused")
        reason = by_operator and f"{by_operator['by']} paused it. {by_operator['reason']}".strip()
        self._set_paused(reason if intact else LOST)
        if not intact:
            await self._register()  # Or no command could say what is wrong.

    def _set_paused(self, reason: str | None) -> None:
        if reason != self.paused:
            report = self._log.error if reason == LOST else self._log.warning
            report("paused" if reason else "resumed", service="agent", reason=reason)
        self.paused = reason
        self._scheduler.set_paused(reason is not None)
        for run in filter(None, self._executor.attempts.values()) if reason else ():
            run.handing_over = True

    @property
    def has_news(self) -> bool:
        """Whether work has been done that no offset commit vouches for."""
        executor = self._executor
        return bool(executor.attempts) or executor.runs_ended != self._runs_vouched_for

    async def watermark(self) -> str | None:
        self._runs_vouched_for = self._executor.runs_ended
        return await self._detector.watermark()

    @property
    def held_up(self) -> list[str]:
        runs = filter(None, self._executor.attempts.values())
        reasons = Counter(filter(None, [self._executor.held_up_by, *(r.held_up_by for r in runs)]))
        return [self.paused] if self.paused else [r for r, _ in reasons.most_common(_REASONS_SHOWN)]

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self._round()
                except Exception as error:
                    self._log.error("cannot oversee", stack=stack(error))
                await asyncio.sleep(_INTERVAL_SECONDS)
        finally:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await self._control.report_status(self._worker, None)

    async def _round(self) -> None:
        status = {"running": len(self._executor.attempts), "held_up": self.held_up}
        await self._control.report_status(self._worker, status)
        try:
            await self.check()
        except (KafkaError, TimeoutError):
            if self.kafka_answered_at and self.paused != LOST:
                await self._judge([])
