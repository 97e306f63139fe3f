"""Runs an HTTP server for as long as a block lasts."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web

from stepline.schemas.errors import SteplineError


@contextlib.asynccontextmanager
async def listening(server: web.Application, host: str, port: int) -> AsyncIterator[None]:
    """Without a port, `host` is the path of a Unix socket."""
    runner = web.AppRunner(server, access_log=None, shutdown_timeout=10)
    await runner.setup()
    try:
        try:
            await (web.TCPSite(runner, host, port) if port else web.UnixSite(runner, host)).start()
        except OSError as error:
            problem = f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port."
            raise SteplineError(problem) from None
        yield
    finally:
        await runner.cleanup()
