"""Receives the signed callbacks of long jobs, at POST /jobs/TOOL."""

import asyncio
import contextlib
from datetime import UTC, datetime

from aiohttp import web
from standardwebhooks import Webhook, WebhookVerificationError

from stepline.schemas import exact_json, secrets, settings
from stepline.schemas.app_definition import App
from stepline.schemas.errors import SteplineError, Unavailable
from stepline.schemas.logs import log
from stepline.state.redis_store import RedisStore
from stepline.state.store import Store
from stepline.tools.contracts import ContractCheck, require
from stepline.tools.faults import BrokenContract
from stepline.tools.invoker import RawReply
from stepline.tools.jobs import Mailbox

MAX_BODY_BYTES = 1024 * 1024


async def serve_callbacks(app: App, host: str, port: int, stop: asyncio.Event) -> None:
    store = await RedisStore.open(settings.redis_url(), settings.namespace())
    async with contextlib.aclosing(store):
        runner = web.AppRunner(_routes(app, store), access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port).start()
            log.info("listening", host=host, port=port)
            await stop.wait()
        except OSError as error:
            raise SteplineError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
        finally:
            await runner.cleanup()


def _routes(app: App, store: Store) -> web.Application:
    async def receive(request: web.Request) -> web.Response:
        name = request.match_info["tool"]
        job = app.tools[name].job if name in app.tools else None
        if job is None or job.callback is None:
            return web.Response(status=404, text="No tool of this name takes callbacks.")
        body = await request.read()
        try:
            signer = Webhook(job.callback.secret.get_secret_value())
            signer.verify(body, dict(request.headers), json_parse=False)
        except (WebhookVerificationError, ValueError):
            log.warning("callback refused", tool=name)
            return web.Response(status=401, text="Expected a fresh Standard Webhooks signature.")
        try:
            content = secrets.scrub(exact_json.loads(body))
            job_id = require(content, job.callback.id)
            variables = {"now": datetime.now(UTC)}
            result = ContractCheck(job.callback.contract).apply(RawReply(content), variables)
            await Mailbox(store, name, job, job_id).deliver(result)
        except (exact_json.JsonError, BrokenContract) as error:
            log.warning("callback breaks its contract", tool=name, reason=str(error))
            return web.Response(status=422, text=f"The callback breaks its contract: {error}")
        except Unavailable:
            return web.Response(status=503, text="Not stored. Send it again later.")
        log.info("callback", tool=name)
        return web.Response(status=204)

    server = web.Application(client_max_size=MAX_BODY_BYTES)
    server.router.add_post("/jobs/{tool}", receive)
    return server
