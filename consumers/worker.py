"""A worker process: some agents of one app, on one Kafka and one Redis."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from functools import partial
from typing import Any

from aiokafka.errors import KafkaError

from stepline.agents.program import Program
from stepline.producers.kafka import Reader, Sender, reading, topics
from stepline.schemas import settings
from stepline.schemas.definitions import App
from stepline.schemas.errors import KafkaIsSlow, SteplineError
from stepline.schemas.support import log, logs
from stepline.state.redis.store import RedisStore
from stepline.state.vault.master import MasterKeys
from stepline.tools.catalogue import Catalogue

from . import preflight
from .agent_worker import AgentWorker
from .dispatch.executor import Observer
from .output.user_topics import UserTopics
from .process import Process
from .recovery.automatic import Recovery
from .replays.replayer import Replayer
from .telemetry import traces

_ASK_KAFKA_EVERY_SECONDS = 2
_STOP_SECONDS = 2


async def run_worker(
    app: App, names: Collection[str], stop: asyncio.Event, listen: tuple[str, int] | None = None
) -> None:
    """Work until `stop` is set, then drain. Metrics and probes are served at `listen`."""
    async with contextlib.AsyncExitStack() as stack:
        programs, store = await _load(app, names, stack)
        for risk in await store.durability_risks():
            log.warning("redis may lose journals", reason=risk)
        process = await _connect(store, stack, stop, partial(_prepare_kafka, app, names))
        if process is None:
            return
        destinations = (to for name in names for to in app.destinations(name))
        programs[0].catalogue.outlet = UserTopics(process.sender, destinations).send
        for name in names:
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
        recovery = Recovery(app, process, agents)
        for job in (process.room.run(), recovery.run(), _watch_kafka(process, programs[0])):
            _in_background(job, stack)
        log.info("started", worker=process.name, agents=list(names))
        await _run_all(agents, stop)


async def run_shadow_worker(app: App, names: Collection[str], stop: asyncio.Event) -> None:
    """Serve the shadow runs of a definition that is not live. It takes no event and no task."""
    async with contextlib.AsyncExitStack() as stack:
        programs, store = await _load(app, names, stack)
        if (process := await _connect(store, stack, stop)) is None:
            return
        log.info("started", worker=process.name, versions={p.name: p.version for p in programs})
        for program in programs:
            replayer = Replayer(
                program,
                process,
                lambda: stop.is_set() or bool(process.keeper.problem),
                only_shadow=True,
            )
            _in_background(replayer.run(), stack)
        await stop.wait()


def _in_background(job: Coroutine[Any, Any, None], stack: contextlib.AsyncExitStack) -> None:
    task = asyncio.create_task(job)
    stack.push_async_callback(asyncio.wait, [task], timeout=_STOP_SECONDS)
    stack.callback(task.cancel)


async def _load(
    app: App, names: Collection[str], stack: contextlib.AsyncExitStack
) -> tuple[list[Program], RedisStore]:
    settings.kafka_servers()  # A missing address is reported before any tool starts.
    redis_url = settings.redis_url()
    logs.withhold_data(bool(MasterKeys()))
    stack.callback(logs.withhold_data, False)
    catalogue = await stack.enter_async_context(contextlib.aclosing(Catalogue(app)))
    await catalogue.start(names)
    programs = [Program(catalogue, name) for name in names]
    store = await RedisStore.open(redis_url, settings.namespace(), patient=True)
    stack.push_async_callback(store.aclose)
    for program in programs:
        program.intake.vault = store.vault
    return programs, store


async def _connect(
    store: RedisStore,
    stack: contextlib.AsyncExitStack,
    stop: asyncio.Event,
    prepare: Callable[[Reader], Awaitable[None]] | None = None,
) -> Process | None:
    """Waits for a Kafka that is slow. None if the worker is stopped meanwhile."""
    servers = settings.kafka_servers()
    while not stop.is_set():
        try:
            async with contextlib.AsyncExitStack() as attempt:
                reader = await attempt.enter_async_context(reading(servers))
                if prepare:
                    await prepare(reader)
                stack.push_async_exit(attempt.pop_all())
        except KafkaIsSlow as error:
            log.warning("paused", service="kafka", reason=f"{error} The worker keeps trying.")
            await asyncio.sleep(1)
        else:
            sender = await stack.enter_async_context(contextlib.aclosing(Sender(servers)))
            process = Process(settings.process_name(), store, reader, sender)
            _in_background(process.pulse.run(), stack)
            await process.keeper.check()
            _in_background(process.keeper.run(), stack)
            return process
    return None


async def _prepare_kafka(app: App, names: Collection[str], reader: Reader) -> None:
    await preflight.prepare_topics(reader.admin, app, names)
    for name in names:
        servers, group = settings.kafka_servers(), app.kafka_names(name).group
        await preflight.refuse_unplanned_backlog(reader.admin, servers, app, name, group)


async def _watch_kafka(process: Process, program: Program) -> None:
    while True:
        with contextlib.suppress(KafkaError, TimeoutError, KafkaIsSlow):
            await topics.group_offsets(process.reader.admin, program.names.group)
            process.kafka_answered_at = time.monotonic()
        await asyncio.sleep(_ASK_KAFKA_EVERY_SECONDS)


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
