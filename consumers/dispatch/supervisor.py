"""Stops an agent's work when an operator says so or Redis has lost data, and reports on it."""

import asyncio
import contextlib
import time
from collections import Counter
from typing import Any

from aiokafka.errors import KafkaError

from stepline.consumers import preflight
from stepline.consumers.pulse import UNASKED_SECONDS
from stepline.consumers.recovery import orders
from stepline.producers.kafka import topics
from stepline.schemas.errors import Unavailable
from stepline.schemas.support import clock, private, stack

from .executor import Executor
from .stalls import Stall

_INTERVAL_SECONDS = 1
_REPORT_EVERY_SECONDS = 4
_KAFKA_SECONDS = 3
_REASONS_SHOWN = 5
_LOST = "Redis is empty, or older than what workers stored in it."


class Supervisor:
    def __init__(self, executor: Executor) -> None:
        self._program, self._process = program, process = executor.program, executor.process
        self._control = process.store.control(program.id)
        self._executor = executor
        self._stalls = executor.stalls
        self._own_topics = set(preflight.own_topics(program.app, program.name))
        self._bell = process.pulse.listen(program.id)
        self.detector = process.store.loss_detector(program.id, process.name)
        self.paused: str | None = None
        self.is_lost = False
        # What is being done about a loss, and this worker's name in the group.
        self.remedy = ""
        self.member_id: str | None = None
        self._disruptions: int | None = None
        self._reported: tuple[object, float] = (None, 0.0)
        self._copying: asyncio.Task[None] | None = None

    async def check(self) -> None:
        """Compare Redis with what all workers have committed. Raises if Kafka does not say.

        Each worker watches its own counts, so this is needed only when one may have died, or when
        Redis may have been replaced.
        """
        disruptions = self._process.store.disruptions
        async with asyncio.timeout(_KAFKA_SECONDS):
            committed = await topics.group_offsets(
                self._process.reader.admin, self._program.names.group
            )
        await self._judge([offset.metadata or "" for offset in committed.values()])
        self._disruptions = disruptions

    async def _judge(self, watermarks: list[str]) -> None:
        intact = await self.detector.is_intact(watermarks)
        if intact and not all(count for _, count in self.detector.known.values()):
            intact = await self.detector.watermark() is not None
            await self._control.ring()  # Its count would show an emptied Redis.
        self._executor.rewinds.flags = flags = await self._control.flags()
        by_operator = flags.get("paused")
        reason = by_operator and f"{by_operator['by']} paused it. {by_operator['reason']}".strip()
        is_news, self.is_lost = not (intact or self.is_lost), not intact
        locked = self._process.keeper.problem
        self.paused = reason or locked if intact else f"{_LOST} {self.remedy}"
        self._stalls.set(Stall.ENCRYPTION, locked)
        self._stalls.set(Stall.OPERATOR, reason if intact else None)
        self._stalls.set(Stall.REDIS_LOST, None if intact else self.paused)
        self._executor.scheduler.set_paused(self.paused is not None)
        for run in filter(None, self._executor.runs.values()) if self.paused else ():
            run.activity.handing_over = True
        if is_news:
            await self._control.ring()
        if not intact:  # Or no command could say what is wrong.
            facts = preflight.facts(self._program.app, self._program.name)
            await self._process.store.register_agent(self._program.id, facts)

    @property
    def waits_in_slots(self) -> list[str]:
        runs = filter(None, self._executor.runs.values())
        reasons = Counter(filter(None, (run.waiting.held_up_by for run in runs)))
        return [private(reason) for reason, _ in reasons.most_common(_REASONS_SHOWN)]

    async def run(self) -> None:
        has_news, judged_at = True, 0.0
        try:
            await orders.renew_pause(self._control)
            while True:
                try:
                    if has_news or self.is_lost or time.monotonic() - judged_at > UNASKED_SECONDS:
                        judged_at = time.monotonic()
                        await self._round()
                    await self._look_for_stalls()
                    await self._report()
                except Exception as error:
                    self._executor.log.error("cannot oversee", stack=stack(error))
                is_watchful = self._executor.runs or self.is_lost or self._stalls.current()
                longest = _INTERVAL_SECONDS if is_watchful else _REPORT_EVERY_SECONDS
                has_news = await self._bell.rest(_INTERVAL_SECONDS, longest) or bool(is_watchful)
        finally:
            if self._copying:
                self._copying.cancel()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await self._control.report_status(self._process.name, None)

    async def _round(self) -> None:
        has_checked = self._disruptions is not None
        if self.is_lost or self._disruptions != self._process.store.disruptions:
            try:
                await self.check()
            except (KafkaError, TimeoutError, Unavailable):
                self._bell.set()
                if has_checked and not self.is_lost:
                    await self._judge([])
        else:
            await self._judge([])
        if (self._copying is None or self._copying.done()) and await self._control.orders():
            self._copying = asyncio.create_task(self._copy_orders())

    async def _copy_orders(self) -> None:
        with contextlib.suppress(Unavailable):
            await orders.copy(self._control, self._process.sender, self._program.names.journals)

    async def _look_for_stalls(self) -> None:
        process, stalls = self._process, self._stalls
        self._executor.gate.refresh()
        stalls.set(Stall.REDIS_EVICTED, process.store.capacity.eviction)
        reason, at = process.store.short_of_replicas
        if self._executor.runs and time.monotonic() - at < 2 * _INTERVAL_SECONDS:
            stalls.note(Stall.REDIS, reason)
        if stuck := sorted(self._own_topics & process.sender.stuck_topics()):
            stalls.note(Stall.KAFKA, f"Kafka does not acknowledge records for {stuck[0]}.")
        if any(kind in (Stall.KAFKA, Stall.MISSING_TOPIC) for kind, _ in stalls.current()):
            with contextlib.suppress(KafkaError, TimeoutError):
                await self.look_for_topics()

    async def look_for_topics(self) -> None:
        program = self._program
        async with asyncio.timeout(_KAFKA_SECONDS):
            existing = await topics.partition_counts(self._process.reader.admin)
        own = self._own_topics
        for topic in (*program.agent.topics, *own):
            fix = "Create it again" + ", or restart a worker, which does so" * (topic in own)
            reason = f"The topic {topic} has been deleted, or hidden from this client. {fix}."
            self._stalls.set(Stall.MISSING_TOPIC, None if topic in existing else reason, topic)

    async def _report(self) -> None:
        reasons = [reason for _, reason in self._stalls.current()]
        status: dict[str, Any] = {
            "running": len(self._executor.runs),
            "held_up": [self.paused] if self.paused else [*reasons, *self.waits_in_slots],
            "member": self.member_id,
            "master_key": self._process.store.vault.master.first,
            "version": self._program.version,
            "clock_skew_seconds": clock.skew_seconds() if clock.skew_warning() else 0,
        }
        reported, at = self._reported
        is_due = time.monotonic() - at > _REPORT_EVERY_SECONDS - _INTERVAL_SECONDS
        if status != reported or self.is_lost or is_due:
            await self._control.report_status(self._process.name, status)
            self._reported = (status, time.monotonic())
