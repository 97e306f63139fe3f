"""The Pydantic AI agent with no durability, which is what the others add their cost to."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial

from . import pydantic_agent, work

PACKAGE = "pydantic-ai-slim"


@contextlib.asynccontextmanager
async def worker(address: str, workload: str) -> AsyncIterator[work.Run]:
    yield partial(pydantic_agent.run, pydantic_agent.build())
