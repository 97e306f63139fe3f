"""Receives the signed callbacks of long jobs, at POST /jobs/TOOL."""

from aiohttp import web

from stepline.schemas.definitions import App
from stepline.schemas.errors import BrokenContract, JsonError, Unavailable
from stepline.schemas.support import clock, exact_json, log, secrets
from stepline.schemas.wire.subjects import NOBODY
from stepline.state.redis.store import RedisStore
from stepline.tools.contracts.check import ContractCheck
from stepline.tools.contracts.pointers import require
from stepline.tools.jobs import Mailbox
from stepline.tools.kinds.invoker import RawReply

from . import signatures


def route(app: App, store: RedisStore) -> web.RouteDef:
    async def receive(request: web.Request) -> web.Response:
        name = request.match_info["tool"]
        job = app.tools[name].job if name in app.tools else None
        if job is None or job.callback is None:
            return web.Response(status=404, text="No tool of this name takes callbacks.")
        body = await request.read()
        if not signatures.is_standard(
            job.callback.secret.get_secret_value(), request.headers, body
        ):
            log.warning("callback refused", tool=name)
            return web.Response(status=401, text="Expected a fresh Standard Webhooks signature.")
        try:
            content = secrets.scrub(exact_json.loads(body))
            job_id = require(content, job.callback.id)
            variables = {"now": clock.now()}
            result = ContractCheck(job.callback.contract).apply(RawReply(content), variables)
            await Mailbox(store, name, job, job_id).deliver(
                result, await store.vault.seal_for(NOBODY)
            )
        except (JsonError, BrokenContract) as error:
            log.warning("callback breaks its contract", tool=name, reason=str(error))
            return web.Response(status=422, text=f"The callback breaks its contract: {error}")
        except Unavailable:
            return web.Response(status=503, text="Not stored. Send it again later.")
        log.info("callback", tool=name)
        return web.Response(status=204)

    return web.post("/jobs/{tool}", receive)
