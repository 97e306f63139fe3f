"""aiohttp's sessions, as the transport needs them. Importing aiohttp is slow, so this is apart."""

import ssl
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

import aiohttp
import yarl

FAULTS = (aiohttp.ClientError, OSError)
NEVER_CONNECTED = (
    *(aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError),
    *(aiohttp.ClientHttpProxyError, aiohttp.InvalidURL),
)
_KEPT_OPEN_SECONDS = 4

# Called when a write has its connection, and before its first byte. It raises to stop the write.
on_connected: ContextVar[Callable[[], None]] = ContextVar("on_connected")


class _CheckingConnector(aiohttp.TCPConnector):
    async def connect(self, *arguments: Any, **options: Any) -> Any:
        connection = await super().connect(*arguments, **options)
        try:
            on_connected.get()()
        except BaseException:
            connection.close()
            raise
        return connection


def session(tls: ssl.SSLContext, *, writes: bool, pooled: bool) -> aiohttp.ClientSession:
    kind = _CheckingConnector if writes else aiohttp.TCPConnector
    keeping: Any = {"keepalive_timeout": _KEPT_OPEN_SECONDS} if pooled else {"force_close": True}
    return aiohttp.ClientSession(
        connector=kind(ssl=tls, limit=0, **keeping),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Content-Type",),
        auto_decompress=False,
        # aiohttp's own limit of 8 kB is below what servers send in one cookie or policy.
        max_field_size=64 * 1024,
    )


@lru_cache(maxsize=512)
def url_of(text: str) -> yarl.URL:
    return yarl.URL(text, encoded=True)


@cache
def timeout_of(connect_seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, connect=connect_seconds, sock_connect=None)
