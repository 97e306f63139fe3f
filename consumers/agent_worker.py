"""One agent in one process: its parts wired together, and the order in which they stop."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from stepline.agents.program import Program
from stepline.consumers import preflight
from stepline.consumers.dispatch.executor import Executor, Observer
from stepline.consumers.dispatch.heartbeat import Heartbeat
from stepline.consumers.dispatch.quarantine import Quarantine
from stepline.consumers.dispatch.scheduler import Scheduler
from stepline.consumers.dispatch.supervisor import Supervisor
from stepline.consumers.group.assignment import Assignment
from stepline.consumers.group.member import Member
from stepline.consumers.group.rewinds import Rewinds
from stepline.consumers.output.announcer import Announcer
from stepline.consumers.output.outbox import Outbox
from stepline.consumers.replays.replayer import Replayer
from stepline.producers.kafka.reader import Reader
from stepline.producers.kafka.sender import Sender
from stepline.schemas.settings import KafkaNames
from stepline.schemas.support.logs import log
from stepline.state.redis.store import RedisStore
from stepline.tools.downstream.transport import Transport

_COUNTS_INTERVAL_SECONDS = 10
# Slow calls end after the group has been left, so that they do not hold whole partitions up.
_DRAIN_IN_GROUP_SECONDS = 2
_WEDGED_SECONDS = 120
_ANSWERED_SECONDS = 10


@dataclass(frozen=True)
class Shared:
    """What the agents of one process have in common."""

    worker: str
    servers: str
    store: RedisStore
    reader: Reader
    sender: Sender
    transport: Transport
    quarantine: Quarantine


class AgentWorker:
    def __init__(
        self, program: Program, names: KafkaNames, shared: Shared, observers: Sequence[Observer]
    ) -> None:
        self.program, self.names = program, names
        app, agent = program.app, program.agent
        self._log = log.bind(agent=program.name)
        self._quarantine = shared.quarantine
        self._drain_seconds = app.worker.drain_seconds
        outbox = Outbox(shared.sender, program.name, names)
        announcer = Announcer(program.name, outbox, app.approval_webhook, shared.transport)
        store, worker, control = shared.store, shared.worker, shared.store.control(program.id)
        rewinds = Rewinds(control)
        executor = self._executor = Executor(
            program, worker, store, outbox, announcer, shared.quarantine, rewinds, observers
        )
        scheduler = self._scheduler = Scheduler(executor, agent.max_in_flight)
        executor.on_successor, executor.waiting_with = scheduler.wake, scheduler.waiting_with
        self.counts, self._draining = executor.counts, False
        detector, admin = store.loss_detector(program.id, worker), shared.reader.admin
        self.supervisor = supervisor = Supervisor(
            worker,
            names.group,
            admin,
            control,
            detector,
            executor,
            scheduler,
            lambda: store.register_agent(program.id, preflight.facts(app, program.name)),
            self._log,
        )
        self._replayer = Replayer(
            program,
            names,
            worker,
            store,
            shared.reader,
            lambda: bool(supervisor.paused or self._draining),
        )
        self._servers_back_at = time.monotonic()
        self._heartbeat = Heartbeat(program, shared.worker, shared.store, executor, scheduler)
        self._member = Member(
            shared.servers,
            names.group,
            agent.topics,
            app.worker.session_timeout_seconds,
            lambda consumer, tps: Assignment(
                consumer, tps, agent, scheduler, outbox, supervisor, rewinds, self._log
            ),
            self._log,
        )

    def why_wedged(self) -> str | None:
        """What a restart would cure. An outage of a model, a tool, Kafka or Redis is not that."""
        supervisor, now = self.supervisor, time.monotonic()
        answered_at = min(supervisor.kafka_answered_at, supervisor.redis_answered_at)
        if self._draining or now - answered_at > _ANSWERED_SECONDS:
            self._servers_back_at = now
            return None
        if min(self._member.silent_seconds, now - self._servers_back_at) > _WEDGED_SECONDS:
            return "it has stopped reading, although Kafka answers"
        runs = list(filter(None, self._executor.attempts.values()))
        idle_ms = self.program.app.agent_session.idle_ttl_seconds * 1000
        stuck = [r for r in runs if r.journal.now_ms() - r.moved_at > idle_ms]
        return (
            "every slot holds a stalled task"
            if len(stuck) >= self.program.agent.max_in_flight
            else None
        )

    def why_not_ready(self) -> str | None:
        if self._draining or not self._member.is_in_group:
            return "it is not in its consumer group"
        if time.monotonic() - self.supervisor.redis_answered_at > _ANSWERED_SECONDS:
            return "Redis does not answer"
        return self.why_wedged()

    async def run(self, stop: asyncio.Event) -> None:
        self._scheduler.set_paused(True)  # Until Redis is known to be intact.
        try:
            async with asyncio.TaskGroup() as group:
                member = group.create_task(self._member.run())
                parts = (self._heartbeat, self.supervisor, self._replayer)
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
        self._quarantine.hand_over_all()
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
