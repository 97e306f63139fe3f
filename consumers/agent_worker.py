"""One agent in one process: its parts wired together, and the order in which they stop."""

import asyncio
from dataclasses import dataclass

from stepline.agents.program import Program
from stepline.consumers.announcer import Announcer
from stepline.consumers.assignment import Assignment
from stepline.consumers.executor import Executor
from stepline.consumers.floor import Floor
from stepline.consumers.member import Member
from stepline.consumers.outbox import Outbox
from stepline.consumers.scheduler import Scheduler
from stepline.consumers.sweeper import Sweeper
from stepline.producers.sender import Sender
from stepline.schemas.logs import log
from stepline.schemas.settings import KafkaNames
from stepline.state.store import Store
from stepline.tools.transport import Transport

_COUNTS_INTERVAL_SECONDS = 10
# Slow calls end after the group has been left, so that they do not hold whole partitions up.
_DRAIN_IN_GROUP_SECONDS = 2


@dataclass(frozen=True)
class Shared:
    """What the agents of one process have in common."""

    worker: str
    servers: str
    store: Store
    sender: Sender
    transport: Transport
    floor: Floor


class AgentWorker:
    def __init__(self, program: Program, names: KafkaNames, shared: Shared) -> None:
        app, agent = program.app, program.agent
        self._log = log.bind(agent=program.name)
        self._floor = shared.floor
        self._drain_seconds = app.worker.drain_seconds
        outbox = Outbox(shared.sender, program.name, names)
        announcer = Announcer(program.name, outbox, app.approval_webhook, shared.transport)
        executor = Executor(program, shared.worker, shared.store, outbox, announcer, shared.floor)
        scheduler = self._scheduler = Scheduler(executor, agent.max_in_flight)
        executor.on_successor = scheduler.wake
        self._counts = executor.counts
        self._sweeper = Sweeper(program, shared.worker, shared.store, executor, scheduler)
        self._member = Member(
            shared.servers,
            names.group,
            agent.topics,
            app.worker.session_timeout_seconds,
            lambda consumer, tps: Assignment(consumer, tps, agent, scheduler, outbox, self._log),
            self._log,
        )

    async def run(self, stop: asyncio.Event) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                member = group.create_task(self._member.run())
                helpers = [group.create_task(job) for job in (self._sweeper.run(), self._report())]
                await stop.wait()
                await self._drain(member)
                for helper in helpers:
                    helper.cancel()
        finally:
            self._scheduler.close()
            self._scheduler.abort()
            self._log.info("stopped", **self._counts)

    async def _drain(self, member: asyncio.Task[None]) -> None:
        self._log.info("draining")
        self._scheduler.close()
        self._floor.hand_over_all()
        in_group = min(_DRAIN_IN_GROUP_SECONDS, self._drain_seconds)
        await self._scheduler.wait_idle(in_group)
        member.cancel()
        if not await self._scheduler.wait_idle(self._drain_seconds - in_group):
            self._log.warning("calls still in flight after drain_seconds are left as in a crash")

    async def _report(self) -> None:
        reported = self._counts.copy()
        while True:
            await asyncio.sleep(_COUNTS_INTERVAL_SECONDS)
            if self._counts != reported:
                reported = self._counts.copy()
                self._log.info("counts", **reported)
