"""One agent in one process: its parts wired together, and the order in which they stop."""

import asyncio
import time
from collections.abc import Sequence

from stepline.agents.program import Program

from .dispatch.executor import Executor, Observer
from .dispatch.heartbeat import Heartbeat
from .dispatch.supervisor import Supervisor
from .group.member import Member
from .process import Process
from .replays.replayer import Replayer

_COUNTS_INTERVAL_SECONDS = 10
# Slow calls end after the group has been left, so that they do not hold whole partitions up.
_DRAIN_IN_GROUP_SECONDS = 2
_WEDGED_SECONDS = 120
_ANSWERED_SECONDS = 10


class AgentWorker:
    def __init__(self, program: Program, process: Process, observers: Sequence[Observer]) -> None:
        self.program = program
        self._executor = executor = Executor(program, process, observers)
        self._scheduler, self._log, self.counts = executor.scheduler, executor.log, executor.counts
        self.supervisor = supervisor = Supervisor(executor)
        self._replayer = Replayer(
            program,
            process,
            lambda: bool(supervisor.paused or self._draining or not executor.gate.is_open),
        )
        self.stalls, self._process = executor.stalls, process
        self.member = Member(executor, supervisor)
        self._drain_seconds, self._draining = program.app.worker.drain_seconds, False
        self._servers_back_at = time.monotonic()

    def why_wedged(self) -> str | None:
        """What a restart would cure. An outage of a model, a tool, Kafka or Redis is not that."""
        now = time.monotonic()
        answered_at = min(self._process.kafka_answered_at, self._process.pulse.answered_at)
        if self._draining or now - answered_at > _ANSWERED_SECONDS:
            self._servers_back_at = now
            return None
        if min(self.member.silent_seconds, now - self._servers_back_at) > _WEDGED_SECONDS:
            return "it has stopped reading, although Kafka answers"
        runs = list(filter(None, self._executor.runs.values()))
        idle_ms = self.program.app.agent_session.idle_ttl_seconds * 1000
        stuck = [r for r in runs if r.journal.now_ms() - r.waiting.moved_at > idle_ms]
        return (
            "every slot holds a stalled task"
            if len(stuck) >= self.program.agent.max_in_flight
            else None
        )

    def why_not_ready(self) -> str | None:
        if self._draining or not self.member.is_in_group:
            return "it is not in its consumer group"
        if time.monotonic() - self._process.pulse.answered_at > _ANSWERED_SECONDS:
            return "Redis does not answer"
        return self.why_wedged()

    async def run(self, stop: asyncio.Event) -> None:
        self._scheduler.set_paused(True)  # Until Redis is known to be intact.
        try:
            async with asyncio.TaskGroup() as group:
                member = group.create_task(self.member.run())
                parts = (Heartbeat(self._executor), self.supervisor, self._replayer)
                helpers = [
                    group.create_task(job) for job in (*(p.run() for p in parts), self._report())
                ]
                await stop.wait()
                await self._drain(member)
                for helper in helpers:
                    helper.cancel()
        finally:
            self._scheduler.close()
            self._scheduler.abort()
            self._log.info("stopped", **self.counts)

    async def _drain(self, member: asyncio.Task[None]) -> None:
        self._log.info("draining")
        self._draining = True
        self._scheduler.close()
        self._executor.process.quarantine.hand_over_all()
        in_group = min(_DRAIN_IN_GROUP_SECONDS, self._drain_seconds)
        await self._scheduler.wait_idle(in_group)
        member.cancel()
        if not await self._scheduler.wait_idle(self._drain_seconds - in_group):
            self._log.warning("calls still in flight after drain_seconds are left as in a crash")

    async def _report(self) -> None:
        reported = self.counts.copy()
        while True:
            await asyncio.sleep(_COUNTS_INTERVAL_SECONDS)
            if self.counts != reported:
                reported = self.counts.copy()
                self._log.info("counts", **reported)
