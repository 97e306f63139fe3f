"""A worker process: some agents of one app, on one Kafka and one Redis."""

import asyncio
import contextlib
from collections.abc import Collection

from stepline.agents.program import Program
from stepline.producers.kafka import Sender, reading
from stepline.schemas import settings
from stepline.schemas.definitions import App
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import log
from stepline.state.redis.store import RedisStore
from stepline.tools.catalogue import Catalogue

from . import preflight
from .agent_worker import AgentWorker
from .dispatch.executor import Observer
from .process import Process
from .replays.replayer import Replayer
from .telemetry import traces


async def run_worker(
    app: App, names: Collection[str], stop: asyncio.Event, listen: tuple[str, int] | None = None
) -> None:
    """Work until `stop` is set, then drain. Metrics and probes are served at `listen`."""
    async with contextlib.AsyncExitStack() as stack:
        programs, process = await _connect(app, names, stack)
        servers, store, reader = settings.kafka_servers(), process.store, process.reader
        for risk in await store.durability_risks():
            log.warning("redis may lose journals", reason=risk)

        await preflight.prepare_topics(reader.admin, app, names)
        for name in names:
            group = app.kafka_names(name).group
            await preflight.refuse_unplanned_backlog(reader.admin, servers, app, name, group)
            await store.register_agent(app.agent_id(name), preflight.facts(app, name))

        observers: dict[str, list[Observer]] = {name: [] for name in names}
        agents = [AgentWorker(program, process, observers[program.name]) for program in programs]
        if traces.is_configured():
            exporter = stack.enter_context(contextlib.closing(traces.Traces()))
            for name, own in observers.items():
                own.append(exporter.observer(name, app.kafka_names(name).group))
        if listen:
            from stepline.producers.serving import listening

            from .telemetry import metrics, monitoring

            measures = metrics.Metrics(app)
            for name, own in observers.items():
                own.append(measures.observer(name))
            server = monitoring.routes(agents, process, measures)
            await stack.enter_async_context(listening(server, *listen))
        log.info("started", worker=process.name, agents=list(names))
        await _run_all(agents, stop)


async def run_shadow_worker(app: App, names: Collection[str], stop: asyncio.Event) -> None:
    """Serve the shadow runs of a definition that is not live. It takes no event and no task."""
    async with contextlib.AsyncExitStack() as stack:
        programs, process = await _connect(app, names, stack)
        log.info("started", worker=process.name, versions={p.name: p.version for p in programs})
        for program in programs:
            replayer = Replayer(program, process, stop.is_set, only_shadow=True)
            stack.callback(asyncio.create_task(replayer.run()).cancel)
        await stop.wait()


async def _connect(
    app: App, names: Collection[str], stack: contextlib.AsyncExitStack
) -> tuple[list[Program], Process]:
    servers, redis_url = settings.kafka_servers(), settings.redis_url()
    catalogue = await stack.enter_async_context(contextlib.aclosing(Catalogue(app)))
    await catalogue.start(names)
    programs = [Program(catalogue, name) for name in names]
    store = await RedisStore.open(redis_url, settings.namespace(), patient=True)
    stack.push_async_callback(store.aclose)
    reader = await stack.enter_async_context(reading(servers))
    sender = await stack.enter_async_context(contextlib.aclosing(Sender(servers)))
    return programs, Process(settings.process_name(), store, reader, sender)


async def _run_all(agents: list[AgentWorker], stop: asyncio.Event) -> None:
    try:
        async with asyncio.TaskGroup() as group:
            for agent in agents:
                group.create_task(agent.run(stop))
    except* SteplineError as errors:
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None
