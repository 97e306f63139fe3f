"""One `stepline ingest` process: webhooks, job callbacks and streams."""

import asyncio
import contextlib
from typing import NoReturn

from aiohttp import web

from stepline.producers.kafka import Sender, topics
from stepline.producers.serving import listening
from stepline.schemas import settings
from stepline.schemas.definitions import App
from stepline.schemas.definitions.ingest import Stream
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import log, logs
from stepline.state.redis.leases import while_holding
from stepline.state.redis.store import RedisStore
from stepline.state.vault.master import MasterKeys

from . import bridge, callbacks, webhooks

_MAX_CALLBACK_BYTES = 1024 * 1024


async def run_ingest(app: App, host: str, port: int, stop: asyncio.Event) -> None:
    logs.withhold_data(bool(MasterKeys()))
    has_callbacks = any(tool.job and tool.job.callback for tool in app.tools.values())
    if not (app.webhooks or app.streams or has_callbacks):
        raise SteplineError("The app has nothing to ingest. Add `webhooks` or `streams` to it.")
    server = web.Application(client_max_size=_MAX_CALLBACK_BYTES)
    server.add_routes([web.get("/livez", _alive), web.get("/readyz", _alive)])
    async with contextlib.AsyncExitStack() as stack:

        async def open_store(*, patient: bool) -> RedisStore:
            store = await RedisStore.open(
                settings.redis_url(), settings.namespace(), patient=patient
            )
            return await stack.enter_async_context(contextlib.aclosing(store))

        if has_callbacks:
            server.add_routes([callbacks.route(app, await open_store(patient=False))])
        if app.webhooks or app.streams:
            servers = settings.kafka_servers()
            async with topics.admin_client(servers) as admin:
                await topics.require(admin, [route.topic for route in app.webhooks.values()])
                await topics.require(admin, [stream.topic for stream in app.streams.values()])
                await topics.create_missing(admin, map(bridge.gaps_topic, app.streams.values()), 1)
            sender = await stack.enter_async_context(contextlib.aclosing(Sender(servers)))
            server.add_routes(webhooks.routes_for(app.webhooks, sender))
        store = await open_store(patient=True) if app.streams else None
        async with listening(server, host, port), asyncio.TaskGroup() as group:
            log.info("listening", host=host, port=port)
            bridges = [
                group.create_task(_hold(name, stream, store, sender))
                for name, stream in app.streams.items()
                if store
            ]
            await stop.wait()
            for task in bridges:
                task.cancel()


async def _alive(_: web.Request) -> web.Response:
    return web.Response(text="ok")


async def _hold(name: str, stream: Stream, store: RedisStore, sender: Sender) -> NoReturn:
    holder = settings.process_name()
    while True:
        await while_holding(
            store,
            f"stream:{name}",
            holder,
            lambda: bridge.Bridge(name, stream, store, sender).run(),
        )
