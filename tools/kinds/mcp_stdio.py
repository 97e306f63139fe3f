"""MCP over a process's standard streams. The SDK's own transport reads a line of any length."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Callable
from typing import Any, TextIO

import anyio
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from stepline.schemas.definitions.sources import McpServer

_EXIT_SECONDS = 2


@contextlib.asynccontextmanager
async def streams(
    server: McpServer, errors: TextIO, max_bytes: int, on_overflow: Callable[[], None]
) -> AsyncIterator[Any]:
    process = await asyncio.create_subprocess_exec(
        *server.command or (),
        env=get_default_environment() | server.env,
        cwd=server.folder,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=errors,
        limit=max_bytes,
        start_new_session=True,
    )
    stdin, stdout = process.stdin, process.stdout
    assert stdin
    assert stdout
    received, incoming = anyio.create_memory_object_stream[SessionMessage | Exception](0)
    outgoing, to_send = anyio.create_memory_object_stream[SessionMessage](0)

    async def read() -> None:
        with received, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            try:
                while line := await stdout.readline():
                    await received.send(_parsed(line))
            except ValueError:
                on_overflow()
                _end_group(process, signal.SIGKILL)

    async def write() -> None:
        with to_send, received, contextlib.suppress(OSError):
            async for item in to_send:
                text = item.message.model_dump_json(by_alias=True, exclude_unset=True)
                stdin.write(text.encode() + b"\n")
                await stdin.drain()

    pumps = [asyncio.create_task(read()), asyncio.create_task(write())]
    try:
        with incoming, outgoing:
            yield incoming, outgoing
    finally:
        for pump in pumps:
            pump.cancel()
        await asyncio.gather(*pumps, return_exceptions=True)
        await _stop(process, stdin, stdout)


def _parsed(line: bytes) -> SessionMessage | Exception:
    try:
        text = line.decode(errors="replace")
        return SessionMessage(jsonrpc_message_adapter.validate_json(text, by_name=False))
    except ValueError:
        return ValueError("the server wrote a line that is no JSON-RPC message")


async def _stop(
    process: asyncio.subprocess.Process, stdin: asyncio.StreamWriter, stdout: asyncio.StreamReader
) -> None:
    """As the protocol asks: close its input, then ask it to end, then make it."""
    stdin.close()
    for next_signal in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                while await stdout.read(65_536):
                    pass
                await process.wait()
                return
        _end_group(process, next_signal)


def _end_group(process: asyncio.subprocess.Process, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
