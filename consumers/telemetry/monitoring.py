"""Serves a worker's /metrics, /livez and /readyz."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence

from aiohttp import web
from aiokafka.errors import KafkaError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from stepline.consumers.agent_worker import AgentWorker
from stepline.consumers.dispatch.stalls import Stall
from stepline.consumers.process import Process
from stepline.schemas.errors import KafkaIsSlow
from stepline.schemas.support import clock

from .metrics import Metrics

_SCRAPE_SECONDS = 2
_SILENT_SECONDS = 5


def routes(agents: Sequence[AgentWorker], process: Process, metrics: Metrics) -> web.Application:
    catalogue = agents[0].program.catalogue
    in_outage: dict[str, int] = {}

    def probe(problem_of: Callable[[AgentWorker], str | None]) -> web.Response:
        found = [f"{a.program.name}: {problem}" for a in agents if (problem := problem_of(a))]
        return web.Response(status=503 if found else 200, text="\n".join(found) or "ok")

    async def live(_: web.Request) -> web.Response:
        return probe(AgentWorker.why_wedged)

    async def ready(_: web.Request) -> web.Response:
        return probe(AgentWorker.why_not_ready)

    async def read_backlog(agent: AgentWorker) -> None:
        name, program = agent.program.name, agent.program
        counts = await process.store.indexes(program.id).counts()
        metrics.oldest.labels(name).set(counts["oldest_unfinished_seconds"])
        for state in ("running", "ready", "waiting", "asking", "in_outage"):
            metrics.tasks.labels(name, state).set(counts[state])
        in_outage[name] = counts["in_outage"]
        metrics.lag.labels(name).set(await process.reader.lag(program.names.group, program.sources))

    async def scrape(_: web.Request) -> web.Response:
        # In an outage these keep their last values, and the rest is still served.
        with contextlib.suppress(TimeoutError, KafkaError, KafkaIsSlow):
            async with asyncio.timeout(_SCRAPE_SECONDS):
                await asyncio.gather(*map(read_backlog, agents))
        for agent in agents:
            name, stalls = agent.program.name, {kind for kind, _ in agent.stalls.current()}
            for kind, answered_at in (
                (Stall.REDIS, process.pulse.answered_at),
                (Stall.KAFKA, process.kafka_answered_at),
            ):
                stalls |= {kind} if 0 < answered_at < time.monotonic() - _SILENT_SECONDS else set()
            metrics.take_counts(name, agent.counts)
            for kind in Stall:
                metrics.paused.labels(name, kind.value).set(kind in stalls)
            waits = in_outage.get(name) or agent.supervisor.waits_in_slots
            metrics.paused.labels(name, "service").set(bool(waits))
        metrics.clock_skew.set(clock.skew_seconds())
        for downstream in {quota.downstream for quota in catalogue.app.quotas}:
            metrics.take_quota_use(downstream, catalogue.limiter(downstream).counts)
        return web.Response(
            body=generate_latest(metrics.registry), headers={"content-type": CONTENT_TYPE_LATEST}
        )

    server = web.Application()
    server.add_routes(
        [web.get("/livez", live), web.get("/readyz", ready), web.get("/metrics", scrape)]
    )
    return server
