"""HTTP for models and tools. It tells "never sent" from "may have arrived".

Requests go straight to httpx transports, so there are no cookies, redirects or logged URLs.
"""

import asyncio
import ssl
import urllib.request
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import httpx

from stepline.schemas.errors import BrokenContract, NoReply, ReplyTooLarge, Unavailable, Violation
from stepline.schemas.support import describe

MAX_REPLY_BYTES = 10 * 1024 * 1024
_HEADERS = {"user-agent": "stepline", "accept": "application/json", "accept-encoding": "identity"}
_FAULTS = (httpx.TransportError, OSError)


@dataclass(slots=True)
class Reply:
    status: int
    headers: httpx.Headers
    body: bytes


def build_request(
    method: str, url: httpx.URL | str, headers: dict[str, str], body: bytes | None, connect: float
) -> httpx.Request:
    content_type = {} if body is None else {"content-type": "application/json"}
    return httpx.Request(
        method,
        url,
        headers=_HEADERS | content_type | {name.lower(): text for name, text in headers.items()},
        content=body,
        extensions={"timeout": {"connect": connect}},
    )


@cache
def proxy_for(scheme: str, host: str) -> str | None:
    if host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(host):
        return None
    return urllib.request.getproxies().get(scheme)


class Transport:
    def __init__(self) -> None:
        # httpx's own pool slows to a crawl with hundreds of requests at once, so reads and models
        # use aiohttp's, which our servers need anyway. `docs/development.md` has the figures.
        # At the top, these would take a fifth of the start of commands that send nothing.
        from aiohttp import ClientConnectorError, ClientError, ConnectionTimeoutError
        from httpx_aiohttp import AiohttpTransport

        self._new_pool = AiohttpTransport
        self._pool_faults: tuple[type[Exception], ...] = (*_FAULTS, ClientError)
        self._never_connected = (ClientConnectorError, ConnectionTimeoutError)
        self._pools: dict[str | None, httpx.AsyncBaseTransport] = {}

    @cached_property
    def tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    async def send(
        self, request: httpx.Request, timeout: float, max_bytes: int = MAX_REPLY_BYTES
    ) -> Reply:
        """Send a request that may safely arrive twice, on pooled connections."""
        proxy = proxy_for(request.url.scheme, request.url.host)
        if proxy not in self._pools:
            self._pools[proxy] = self._new_pool(
                verify=self.tls,
                proxy=httpx.Proxy(proxy) if proxy else None,
                limits=httpx.Limits(max_connections=None, keepalive_expiry=4),
            )
        try:
            return await _exchange(self._pools[proxy], request, timeout, max_bytes)
        except self._pool_faults as error:
            # The transport calls a dropped connection ConnectError too; only the cause tells.
            raise _fault(
                request, error, not isinstance(error.__cause__, self._never_connected)
            ) from None

    async def send_once(
        self, request: httpx.Request, last_check: Callable[[], None], timeout: float, max_bytes: int
    ) -> Reply:
        """Send a write, calling `last_check` between connecting and the first byte.

        aiohttp repeats PUT and DELETE by itself, and a kept connection can die just as it is
        reused, which leaves the result unknown. So each write gets a new plain connection.
        """
        sent = False

        async def trace(event: str, details: dict[str, Any]) -> None:
            nonlocal sent
            if event.endswith("send_request_headers.started") and (
                details["request"].method != b"CONNECT"
            ):
                last_check()
                sent = True

        request.extensions["trace"] = trace
        proxy = proxy_for(request.url.scheme, request.url.host)
        try:
            async with httpx.AsyncHTTPTransport(verify=self.tls, proxy=proxy) as transport:
                return await _exchange(transport, request, timeout, max_bytes)
        except _FAULTS as error:
            raise _fault(request, error, sent) from None

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()


def _fault(request: httpx.Request, error: Exception, sent: bool) -> Exception:
    server = request.url.netloc.decode()
    if not sent:
        return Unavailable(f"cannot connect to {server}: {describe(error)}")
    if isinstance(error, TimeoutError):
        return NoReply(f"{server} timed out")
    return NoReply(f"the connection to {server} broke ({type(error).__name__})")


async def _exchange(
    transport: httpx.AsyncBaseTransport, request: httpx.Request, timeout: float, max_bytes: int
) -> Reply:
    body = bytearray()
    async with asyncio.timeout(timeout):
        response = await transport.handle_async_request(request)
        try:
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > max_bytes:
                    break
        finally:
            await response.aclose()
    content = bytes(body)
    if response.headers.get("content-encoding") in ("gzip", "deflate"):
        try:
            content = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, max_bytes + 1)
        except zlib.error:
            raise BrokenContract(Violation("", "gzip or deflate", "other bytes")) from None
    if max(len(body), len(content)) > max_bytes:
        raise ReplyTooLarge(max_bytes)
    return Reply(response.status_code, response.headers, content)
