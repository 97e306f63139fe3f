"""A worker process: some agents of one app, on one Kafka and one Redis."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Collection

from stepline.agents.program import Program
from stepline.consumers import preflight
from stepline.consumers.agent_worker import AgentWorker, Shared
from stepline.consumers.floor import Floor
from stepline.producers import topics
from stepline.producers.sender import Sender
from stepline.schemas import settings
from stepline.schemas.app_definition import App
from stepline.schemas.errors import SteplineError
from stepline.schemas.logs import log
from stepline.state.redis_store import RedisStore
from stepline.tools.catalogue import Catalogue
from stepline.tools.transport import Transport


async def run_worker(app: App, agent_names: Collection[str], stop: asyncio.Event) -> None:
    """Work until `stop` is set, then drain."""
    servers, redis_url, namespace = (
        settings.kafka_servers(),
        settings.redis_url(),
        settings.namespace(),
    )
    names = {
        name: settings.KafkaNames.of(namespace, name, app.agent_id(name)) for name in agent_names
    }
    async with contextlib.AsyncExitStack() as stack:
        transport = await stack.enter_async_context(contextlib.aclosing(Transport()))
        catalogue = await stack.enter_async_context(contextlib.aclosing(Catalogue(app, transport)))
        await catalogue.start(names)
        programs = [Program(catalogue, name) for name in names]

        store = await RedisStore.open(redis_url, namespace, patient=True)
        stack.push_async_callback(store.aclose)
        for risk in await store.durability_risks():
            log.warning("redis may lose journals", reason=risk)
        async with topics.admin_client(servers) as admin:
            await preflight.prepare_topics(admin, app, names)
            for program in programs:
                group = names[program.name].group
                await preflight.refuse_unplanned_backlog(admin, servers, app, program.name, group)
                await store.register_agent(program.id)

        sender = await stack.enter_async_context(contextlib.aclosing(Sender(servers)))
        # Containers reuse host names and process IDs, and a lease must not outlive its process.
        worker = f"{socket.gethostname()[:40]}:{os.getpid()}:{os.urandom(3).hex()}"
        shared = Shared(worker, servers, store, sender, transport, Floor())
        log.info("started", worker=worker, agents=list(names))
        try:
            async with asyncio.TaskGroup() as agents:
                for program in programs:
                    agents.create_task(AgentWorker(program, names[program.name], shared).run(stop))
        except* SteplineError as errors:
            error: BaseException = errors
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error from None
