"""Connections to MCP servers, through the official SDK."""

import asyncio
import contextlib
import os
import ssl
import threading
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TextIO

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client

from stepline.schemas.definitions.sources import McpServer
from stepline.schemas.errors import DefinitionError
from stepline.schemas.support import brief, log, private
from stepline.schemas.wire.files import MAX_FILE_BYTES

from . import mcp_stdio

START_SECONDS = 60
_MAX_PAGES = 100
# The SDK must never send a call again by itself, and replies are checked by our contracts.
_OPTIONS = {"input_required_max_rounds": 0, "validate_tool_results": False, "cache": None}


def _client(transport: object) -> mcp.Client:
    return mcp.Client(transport, **_OPTIONS)  # type: ignore[arg-type]


@dataclass(eq=False)
class Observed:
    """What happened below the SDK during one call, which its errors do not tell."""

    responses: list[httpx2.Response] = field(default_factory=list)
    has_overflowed: bool = False


class Connector:
    def __init__(self, name: str, server: McpServer, max_reply_bytes: int) -> None:
        self.name = name
        # A message holds its result twice, once as escaped text, and may hold a file in base64.
        self.max_bytes = 3 * max_reply_bytes + MAX_FILE_BYTES * 7 // 5
        self._server = server
        self._listed: dict[str, mcp.Tool] | None = None

    def connected(
        self, headers: dict[str, str], observed: Observed
    ) -> contextlib.AbstractAsyncContextManager[mcp.Client]:
        """A client that has just answered."""
        raise NotImplementedError

    async def aclose(self) -> None: ...

    async def tools(self) -> dict[str, mcp.Tool]:
        if self._listed is None:
            async with asyncio.timeout(START_SECONDS), self.connected({}, Observed()) as client:
                self._listed = await self._list(client)
        return self._listed

    async def _list(self, client: mcp.Client) -> dict[str, mcp.Tool]:
        found: dict[str, mcp.Tool] = {}
        cursors: list[str | None] = [None]
        while len(cursors) <= _MAX_PAGES:
            page = await client.list_tools(cursor=cursors[-1])
            found |= {tool.name: tool for tool in page.tools}
            if not page.next_cursor:
                return found
            if page.next_cursor in cursors:
                break
            cursors.append(page.next_cursor)
        raise DefinitionError("its list of tools never ends: the cursor repeats or runs on")


class HttpConnector(Connector):
    """Each call has a connection of its own, so that no credential or cookie is shared."""

    def __init__(
        self, name: str, server: McpServer, max_reply_bytes: int, tls: ssl.SSLContext
    ) -> None:
        super().__init__(name, server, max_reply_bytes)
        self._tls = tls

    @contextlib.asynccontextmanager
    async def connected(
        self, headers: dict[str, str], observed: Observed
    ) -> AsyncIterator[mcp.Client]:
        async def note(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                observed.responses.append(response)
            _bound(response, self.max_bytes, observed)

        async with (
            httpx2.AsyncClient(
                headers={"accept-encoding": "identity"} | self._server.headers | headers,
                verify=self._tls,
                timeout=None,
                event_hooks={"response": [note]},
            ) as http,
            _client(
                streamable_http_client(
                    str(self._server.url), http_client=http, max_sse_event_size=None
                )
            ) as client,
        ):
            yield client


def _bound(response: httpx2.Response, max_bytes: int, observed: Observed) -> None:
    """Every way to read a response goes through `aiter_bytes`."""
    chunks = response.aiter_bytes

    async def counted(*arguments: Any) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in chunks(*arguments):
            if (size := size + len(chunk)) > max_bytes:
                observed.has_overflowed = True
                raise httpx2.StreamClosed
            yield chunk

    response.aiter_bytes = counted  # type: ignore[method-assign,assignment]


class ProcessConnector(Connector):
    """One process serves all tasks, and is started again once it has ended."""

    def __init__(self, name: str, server: McpServer, max_reply_bytes: int) -> None:
        super().__init__(name, server, max_reply_bytes)
        self._calls: set[Observed] = set()
        self._ready: asyncio.Future[mcp.Client] | None = None
        self._keepers: dict[asyncio.Future[mcp.Client], asyncio.Task[None]] = {}

    @contextlib.asynccontextmanager
    async def connected(
        self, headers: dict[str, str], observed: Observed
    ) -> AsyncIterator[mcp.Client]:
        if self._ready is None:
            self._ready = asyncio.get_running_loop().create_future()
            self._keepers[self._ready] = asyncio.create_task(self._keep(self._ready))
        ready = self._ready
        client = await asyncio.shield(ready)
        try:
            # A process that died while idle must not make the result of a write unknown.
            await client.list_tools()
        except Exception:
            self._retire(ready)
            raise
        self._calls.add(observed)
        try:
            yield client
        finally:
            self._calls.discard(observed)

    def _note_overflow(self, ready: asyncio.Future[mcp.Client]) -> None:
        log.warning(
            "mcp server", server=self.name, line=f"ended for a message over {self.max_bytes} bytes"
        )
        # With several under way, nothing says whose reply it was.
        if len(self._calls) == 1:
            next(iter(self._calls)).has_overflowed = True
        self._retire(ready)

    def _retire(self, ready: asyncio.Future[mcp.Client]) -> None:
        if self._ready is ready:
            self._ready = None
            self._keepers[ready].cancel()

    async def _keep(self, ready: asyncio.Future[mcp.Client]) -> None:
        """The SDK wants its client entered and left by one task."""
        try:
            with self._logged_errors() as errors:
                async with (
                    asyncio.timeout(START_SECONDS) as deadline,
                    _client(
                        mcp_stdio.streams(
                            self._server,
                            errors,
                            self.max_bytes,
                            partial(self._note_overflow, ready),
                        )
                    ) as client,
                ):
                    deadline.reschedule(None)
                    ready.set_result(client)
                    await asyncio.Event().wait()
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)
                ready.exception()  # Its callers may have timed out.
        finally:
            self._ready = None if self._ready is ready else self._ready
            del self._keepers[ready]

    @contextlib.contextmanager
    def _logged_errors(self) -> Iterator[TextIO]:
        """The process's standard error may echo its environment, so it is masked."""
        reading, writing = os.pipe()

        def relay() -> None:
            with open(reading, errors="replace") as lines:
                for line in lines:
                    log.info("mcp server", server=self.name, line=private(brief(line.rstrip())))

        threading.Thread(target=relay, daemon=True).start()
        with open(writing, "w") as errors:
            yield errors

    async def aclose(self) -> None:
        keepers = list(self._keepers.values())
        if self._ready:
            self._retire(self._ready)
        await asyncio.gather(*keepers, return_exceptions=True)
