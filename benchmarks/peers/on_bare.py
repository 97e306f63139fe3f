"""The agent's loop with no durability and no checks, which no system can be faster than."""

import contextlib
from collections.abc import AsyncIterator

from . import work

PACKAGE = "aiohttp"


@contextlib.asynccontextmanager
async def worker(address: str, workload: str) -> AsyncIterator[work.Run]:
    yield lambda run_id: work.agent(workload, run_id, work.ask_model, work.call_tool)
