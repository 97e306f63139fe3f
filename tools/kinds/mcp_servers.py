"""Connections to MCP servers, through the official SDK."""

import asyncio
import contextlib
import os
import ssl
import threading
from collections.abc import AsyncIterator, Iterator
from typing import TextIO

import httpx2
import mcp
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from stepline.schemas.definitions.sources import McpServer
from stepline.schemas.errors import DefinitionError
from stepline.schemas.support import brief, log

START_SECONDS = 60
_MAX_PAGES = 100
# The SDK must never send a call again by itself, and replies are checked by our contracts.
_OPTIONS = {"input_required_max_rounds": 0, "validate_tool_results": False, "cache": None}


def _client(transport: object) -> mcp.Client:
    return mcp.Client(transport, **_OPTIONS)  # type: ignore[arg-type]


class Connector:
    def __init__(self, name: str, server: McpServer) -> None:
        self.name = name
        self._server = server
        self._listed: dict[str, mcp.Tool] | None = None

    def connected(
        self, headers: dict[str, str], responses: list[httpx2.Response]
    ) -> contextlib.AbstractAsyncContextManager[mcp.Client]:
        """A client that has just answered. Over HTTP, its responses are added to `responses`."""
        raise NotImplementedError

    async def aclose(self) -> None: ...

    async def tools(self) -> dict[str, mcp.Tool]:
        if self._listed is None:
            async with asyncio.timeout(START_SECONDS), self.connected({}, []) as client:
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

    def __init__(self, name: str, server: McpServer, tls: ssl.SSLContext) -> None:
        super().__init__(name, server)
        self._tls = tls

    @contextlib.asynccontextmanager
    async def connected(
        self, headers: dict[str, str], responses: list[httpx2.Response]
    ) -> AsyncIterator[mcp.Client]:
        async def note(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                responses.append(response)

        async with (
            httpx2.AsyncClient(
                headers=self._server.headers | headers,
                verify=self._tls,
                timeout=None,
                event_hooks={"response": [note]},
            ) as http,
            _client(streamable_http_client(str(self._server.url), http_client=http)) as client,
        ):
            yield client


class ProcessConnector(Connector):
    """One process serves all tasks, and is started again once it has ended."""

    def __init__(self, name: str, server: McpServer) -> None:
        super().__init__(name, server)
        self._ready: asyncio.Future[mcp.Client] | None = None
        self._keepers: dict[asyncio.Future[mcp.Client], asyncio.Task[None]] = {}

    @contextlib.asynccontextmanager
    async def connected(
        self, headers: dict[str, str], responses: list[httpx2.Response]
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
        yield client

    def _retire(self, ready: asyncio.Future[mcp.Client]) -> None:
        if self._ready is ready:
            self._ready = None
            self._keepers[ready].cancel()

    async def _keep(self, ready: asyncio.Future[mcp.Client]) -> None:
        """The SDK wants its client entered and left by one task."""
        command, *arguments = self._server.command or []
        parameters = mcp.StdioServerParameters(
            command=command, args=arguments, env=self._server.env, cwd=self._server.folder
        )
        try:
            with self._logged_errors() as errors:
                async with (
                    asyncio.timeout(START_SECONDS) as deadline,
                    _client(stdio_client(parameters, errors)) as client,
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
                    log.info("mcp server", server=self.name, line=brief(line.rstrip()))

        threading.Thread(target=relay, daemon=True).start()
        with open(writing, "w") as errors:
            yield errors

    async def aclose(self) -> None:
        keepers = list(self._keepers.values())
        if self._ready:
            self._retire(self._ready)
        await asyncio.gather(*keepers, return_exceptions=True)
