"""A worker process: some agents of one app, on one Kafka and one Redis."""

import asyncio
import contextlib
from collections.abc import Collection

from stepline.agents.program import Program
from stepline.consumers import preflight
from stepline.consumers.agent_worker import AgentWorker, Shared
from stepline.consumers.dispatch.executor import Observer
from stepline.consumers.dispatch.quarantine import Quarantine
from stepline.consumers.replays.replayer import Replayer
from stepline.consumers.telemetry import traces
from stepline.producers.kafka.reader import Reader, reading
from stepline.producers.kafka.sender import Sender
from stepline.schemas import settings
from stepline.schemas.definitions.app import App
from stepline.schemas.errors import SteplineError
from stepline.schemas.support.logs import log
from stepline.state.redis.store import RedisStore
from stepline.tools.catalogue import Catalogue
from stepline.tools.downstream.transport import Transport


async def run_worker(
    app: App, names: Collection[str], stop: asyncio.Event, listen: tuple[str, int] | None = None
) -> None:
    """Work until `stop` is set, then drain. Metrics and probes are served at `listen`."""
    async with contextlib.AsyncExitStack() as stack:
        programs, store, reader = await _connect(app, names, stack)
        servers, catalogue = settings.kafka_servers(), programs[0].catalogue
        for risk in await store.durability_risks():
            log.warning("redis may lose journals", reason=risk)

        await preflight.prepare_topics(reader.admin, app, names)
        for name in names:
            group = app.kafka_names(name).group
            await preflight.refuse_unplanned_backlog(reader.admin, servers, app, name, group)
            await store.register_agent(app.agent_id(name), preflight.facts(app, name))

        sender = await stack.enter_async_context(contextlib.aclosing(Sender(servers)))
        shared = Shared(
            settings.process_name(),
            servers,
            store,
            reader,
            sender,
            catalogue.transport,
            Quarantine(),
        )
        observers: dict[str, list[Observer]] = {name: [] for name in names}
        agents = [
            AgentWorker(p, app.kafka_names(p.name), shared, observers[p.name]) for p in programs
        ]
        if traces.is_configured():
            exporter = stack.enter_context(contextlib.closing(traces.Traces()))
            for name, own in observers.items():
                own.append(exporter.observer(name, app.kafka_names(name).group))
        if listen:
            from stepline.consumers.telemetry import metrics, monitoring
            from stepline.producers.serving import listening

            measures = metrics.Metrics(app)
            for name, own in observers.items():
                own.append(measures.observer(name))
            server = monitoring.routes(agents, shared, catalogue, measures)
            await stack.enter_async_context(listening(server, *listen))
        log.info("started", worker=shared.worker, agents=list(names))
        await _run_all(agents, stop)


async def run_shadow_worker(app: App, names: Collection[str], stop: asyncio.Event) -> None:
    """Serve the shadow runs of a definition that is not live. It takes no event and no task."""
    async with contextlib.AsyncExitStack() as stack:
        programs, store, reader = await _connect(app, names, stack)
        worker = settings.process_name()
        log.info("started", worker=worker, versions={p.name: p.version for p in programs})
        for program in programs:
            own = app.kafka_names(program.name)
            replayer = Replayer(program, own, worker, store, reader, stop.is_set, only_shadow=True)
            stack.callback(asyncio.create_task(replayer.run()).cancel)
        await stop.wait()


async def _connect(
    app: App, names: Collection[str], stack: contextlib.AsyncExitStack
) -> tuple[list[Program], RedisStore, Reader]:
    servers, redis_url = settings.kafka_servers(), settings.redis_url()
    transport = await stack.enter_async_context(contextlib.aclosing(Transport()))
    catalogue = await stack.enter_async_context(contextlib.aclosing(Catalogue(app, transport)))
    await catalogue.start(names)
    programs = [Program(catalogue, name) for name in names]
    store = await RedisStore.open(redis_url, settings.namespace(), patient=True)
    stack.push_async_callback(store.aclose)
    return programs, store, await stack.enter_async_context(reading(servers))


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
