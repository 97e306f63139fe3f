"""Stops an agent's work when an operator says so or Redis has lost data, and reports on it."""

import asyncio
import contextlib
import time
from collections import Counter

from aiokafka.errors import KafkaError

from stepline.consumers import preflight
from stepline.producers.kafka import topics
from stepline.schemas.support import stack

from .executor import Executor

LOST = (
    "Redis is empty, or older than what workers stored in it. "
    "Run `stepline replay APP --mode recover`; work then goes on by itself."
)
_INTERVAL_SECONDS = 1
_KAFKA_SECONDS = 3
_REASONS_SHOWN = 5


class Supervisor:
    def __init__(self, executor: Executor) -> None:
        self._program, self._process = program, process = executor.program, executor.process
        self._control = process.store.control(program.id)
        self._executor = executor
        self._log = executor.log
        self.detector = process.store.loss_detector(program.id, process.name)
        self.paused: str | None = None
        self.kafka_answered_at = self.redis_answered_at = 0.0

    async def check(self) -> None:
        """Raises KafkaError if the group's commits cannot be read."""
        async with asyncio.timeout(_KAFKA_SECONDS):
            committed = await topics.group_offsets(
                self._process.reader.admin, self._program.names.group
            )
        self.kafka_answered_at = time.monotonic()
        await self._judge([offset.metadata or "" for offset in committed.values()])

    async def _judge(self, watermarks: list[str]) -> None:
        intact = await self.detector.is_intact(watermarks)
        if intact and not all(count for _, count in self.detector.known.values()):
            intact = await self.detector.watermark() is not None
        self._executor.rewinds.flags = flags = await self._control.flags()
        self.redis_answered_at = time.monotonic()
        by_operator = flags.get("paused")
        reason = by_operator and f"{by_operator['by']} paused it. {by_operator['reason']}".strip()
        self._set_paused(reason if intact else LOST)
        if not intact:  # Or no command could say what is wrong.
            facts = preflight.facts(self._program.app, self._program.name)
            await self._process.store.register_agent(self._program.id, facts)

    def _set_paused(self, reason: str | None) -> None:
        if reason != self.paused:
            report = self._log.error if reason == LOST else self._log.warning
            report("paused" if reason else "resumed", service="agent", reason=reason)
        self.paused = reason
        self._executor.scheduler.set_paused(reason is not None)
        for run in filter(None, self._executor.runs.values()) if reason else ():
            run.activity.handing_over = True

    @property
    def held_up(self) -> list[str]:
        runs = filter(None, self._executor.runs.values())
        reasons = Counter(
            filter(None, [self._executor.held_up_by, *(r.waiting.held_up_by for r in runs)])
        )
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
                    await self._control.report_status(self._process.name, None)

    async def _round(self) -> None:
        status = {"running": len(self._executor.runs), "held_up": self.held_up}
        await self._control.report_status(self._process.name, status)
        try:
            await self.check()
        except (KafkaError, TimeoutError):
            if self.kafka_answered_at and self.paused != LOST:
                await self._judge([])
