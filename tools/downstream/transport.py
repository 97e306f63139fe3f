"""HTTP for models and tools. It tells "never sent" from "may have arrived".

There are no cookies, redirects or logged URLs. `docs/development.md` says why aiohttp sends.
"""

import asyncio
import ssl
import urllib.request
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import httpx

from stepline.schemas.errors import BrokenContract, NoReply, ReplyTooLarge, Unavailable, Violation
from stepline.schemas.support import describe

MAX_REPLY_BYTES = 10 * 1024 * 1024
_HEADERS = {"user-agent": "stepline", "accept": "application/json", "accept-encoding": "identity"}
_HEADERS_WITH_BODY = _HEADERS | {"content-type": "application/json"}


@dataclass(slots=True)
class Request:
    method: str
    url: str
    headers: dict[str, str]
    body: bytes | None
    connect_seconds: float


@dataclass(slots=True)
class Reply:
    status: int
    #: Their names are in lower case.
    headers: Mapping[str, str]
    body: bytes


def build_request(
    method: str, url: httpx.URL | str, headers: dict[str, str], body: bytes | None, connect: float
) -> Request:
    usual = _HEADERS if body is None else _HEADERS_WITH_BODY
    given = {name.lower(): text for name, text in headers.items()}
    escaped = httpx.URL(url) if isinstance(url, str) else url
    # aiohttp would refuse these only after connecting, when a write counts as sent.
    for name in (name for name, text in given.items() if "\n" in text or "\r" in text):
        raise Unavailable(f"the header {name} holds a line break; check where its value comes from")
    if "authorization" in given and escaped.userinfo:
        raise Unavailable("the URL has a password beside the header Authorization; remove one")
    return Request(method, str(escaped), usual | given, body, connect)


@cache
def proxy_for(scheme: str, host: str) -> str | None:
    if host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(host):
        return None
    return urllib.request.getproxies().get(scheme)


class Transport:
    def __init__(self) -> None:
        # At the top, this would take a fifth of the start of commands that send nothing.
        from . import pools

        self._pools = pools
        self._sessions: dict[tuple[bool, bool], Any] = {}

    @cached_property
    def tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    def _session(self, *, writes: bool, pooled: bool) -> Any:
        if (kind := (writes, pooled)) not in self._sessions:
            self._sessions[kind] = self._pools.session(self.tls, writes=writes, pooled=pooled)
        return self._sessions[kind]

    async def send(
        self, request: Request, timeout: float, max_bytes: int = MAX_REPLY_BYTES
    ) -> Reply:
        """Send a request that may safely arrive twice."""
        try:
            session = self._session(writes=False, pooled=True)
            return await self._exchange(session, request, timeout, max_bytes)
        except self._pools.FAULTS as error:
            raise _fault(
                request, error, not isinstance(error, self._pools.NEVER_CONNECTED)
            ) from None

    async def send_once(
        self,
        request: Request,
        last_check: Callable[[], None],
        timeout: float,
        max_bytes: int,
        *,
        may_resend: bool = False,
    ) -> Reply:
        """Send a write, calling `last_check` between connecting and the first byte.

        A kept connection can die just as it is reused, which leaves the result unknown. So only a
        write that may be resent gets one.
        """
        sent = False

        def begin() -> None:
            nonlocal sent
            if sent:  # aiohttp would repeat a PUT or a DELETE by itself.
                raise ConnectionResetError
            last_check()
            sent = True

        before = self._pools.on_connected.set(begin)
        try:
            session = self._session(writes=True, pooled=may_resend)
            return await self._exchange(session, request, timeout, max_bytes)
        except self._pools.FAULTS as error:
            raise _fault(request, error, sent) from None
        finally:
            self._pools.on_connected.reset(before)

    async def _exchange(
        self, session: Any, request: Request, timeout: float, max_bytes: int
    ) -> Reply:
        url, chunks, size = self._pools.url_of(request.url), [], 0
        async with asyncio.timeout(timeout):
            response = await session.request(
                request.method,
                url,
                headers=request.headers,
                data=request.body or None,
                allow_redirects=False,
                proxy=proxy_for(url.scheme, url.raw_host),
                timeout=self._pools.timeout_of(request.connect_seconds),
            )
            try:
                while size <= max_bytes and not response.content.at_eof():
                    chunks.append(await response.content.readany())
                    size += len(chunks[-1])
            finally:
                response.release()  # It closes a connection whose reply was not read whole.
        headers: dict[str, str] = {}
        for name, text in response.headers.items():
            name = name.lower()
            headers[name] = f"{headers[name]}, {text}" if name in headers else text
        return Reply(response.status, headers, _unpacked(b"".join(chunks), headers, max_bytes))

    async def aclose(self) -> None:
        for session in self._sessions.values():
            await session.close()


def _fault(request: Request, error: Exception, sent: bool) -> Exception:
    server = httpx.URL(request.url).netloc.decode()
    if not sent:
        # These errors of aiohttp's quote the whole URL, which may hold a key.
        problem = describe(error) if "://" not in str(error) else type(error).__name__
        return Unavailable(f"cannot connect to {server}: {problem}")
    if isinstance(error, TimeoutError):
        return NoReply(f"{server} timed out")
    return NoReply(f"the connection to {server} broke ({type(error).__name__})")


def _unpacked(body: bytes, headers: Mapping[str, str], max_bytes: int) -> bytes:
    if len(body) <= max_bytes and headers.get("content-encoding") in ("gzip", "deflate"):
        try:
            body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, max_bytes + 1)
        except zlib.error:
            raise BrokenContract(Violation("", "gzip or deflate", "other bytes")) from None
    if len(body) > max_bytes:
        raise ReplyTooLarge(max_bytes)
    return body
