"""Serves the console's page and its API."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from aiokafka.errors import KafkaError
from pydantic import ValidationError

from stepline.operators.client import Client
from stepline.producers.serving import listening
from stepline.schemas.definitions import App
from stepline.schemas.errors import JsonError, KafkaIsSlow, Locked, SteplineError, Unavailable
from stepline.schemas.support import exact_json, log, secrets
from stepline.state.redis.connection import FAULTS

from . import api
from .access import Access
from .inbox import Inbox
from .letters import Letters

_READ_SECONDS = 15
_PAGE = Path(__file__).parent / "page"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; "
    "form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


@contextlib.asynccontextmanager
async def serving(app: App, client: Client, host: str, port: int) -> AsyncIterator[str]:
    """Yields the address to open, with the token if one was made up."""
    access = Access(app.console, host)
    inbox, letters = Inbox(client._servers), Letters(client._servers)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path != "/livez":
                access.check_origin(request)
            response = await handler(request)
        except web.HTTPException as error:
            response = _json({"error": error.text}, error.status)
        except Locked as error:
            response = _json({"error": str(error)}, 503)
        except (Unavailable, KafkaIsSlow, KafkaError, TimeoutError, *FAULTS) as error:
            log.warning("console unavailable", path=request.path, reason=secrets.describe(error))
            response = _json({"error": _outage(error)}, 503)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            response = _json({"error": "; ".join(problems)}, 400)
        except (SteplineError, JsonError) as error:
            response = _json({"error": str(error)}, 400)
        response.headers.update(_HEADERS)
        return response

    def route(operation: api.Operation) -> web.RouteDef:
        async def handle(request: web.Request) -> web.Response:
            user = access.user(request)
            if operation.role and operation.role not in user.roles:
                raise web.HTTPForbidden(text=f"This needs the role {operation.role}.")
            is_post = request.method == "POST"
            given = (
                exact_json.loads(await request.read() or b"{}") if is_post else dict(request.query)
            )
            asker = api.Asker(app, client, user, inbox, letters)
            async with asyncio.timeout(None if is_post else _READ_SECONDS):
                result = await operation.run(asker, given, request.match_info)
            if is_post:
                log.info("console action", by=user.name, path=request.path)
            return _json({} if result is None else result)

        return web.route(operation.method, f"/api{operation.path}", handle)

    async def index(_: web.Request) -> web.FileResponse:
        return web.FileResponse(_PAGE / "index.html")

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    server = web.Application(middlewares=[guard])
    server.add_routes(map(route, api.OPERATIONS))
    server.add_routes([web.get("/", index), web.get("/livez", alive), web.static("/page", _PAGE)])
    async with listening(server, host, port), _warming(inbox.refresh, letters.refresh):
        shown = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        yield f"http://{shown}:{port}/" + (
            f"#token={access.owners_token}" if access.owners_token else ""
        )


@contextlib.asynccontextmanager
async def _warming(*indexes: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """So that the first page is quick too. If this fails, that page tries again and says why."""
    tasks = [asyncio.create_task(refresh()) for refresh in indexes]
    finished = asyncio.gather(*tasks, return_exceptions=True)
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await finished


def _outage(error: Exception) -> str:
    text = f"{type(error).__module__} {error}".lower()
    server = "Redis" if "redis" in text else "Kafka" if "kafka" in text else "Kafka or Redis"
    return f"{server} does not answer. The console's log has the details."


def _json(value: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=exact_json.dumps(value), status=status, content_type="application/json"
    )
