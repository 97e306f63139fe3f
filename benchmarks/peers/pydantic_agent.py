"""The help desk as a Pydantic AI agent, the same on every system."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import orjson
from openai import AsyncOpenAI, DefaultAioHttpClient
from pydantic_ai import Agent, Tool
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks import desk

from . import work

Function = Callable[..., Awaitable[work.Json]]


def _read(name: str) -> Function:
    async def read(id: str) -> work.Json:
        return dict(orjson.loads(await work.use_tool(name, {"id": id})))

    return read


def _write(name: str) -> Function:
    async def write(order: str, amount: float, reason: str) -> work.Json:
        arguments = {"order": order, "amount": amount, "reason": reason}
        return dict(orjson.loads(await work.use_tool(name, arguments)))

    return write


def build(
    capabilities: Sequence[Any] = (),
    wrap: Callable[[str, Function], Function] = lambda _, function: function,
) -> Agent[None, str]:
    # The SDK's default pool slows down with hundreds of requests at once, and would be measured.
    client = AsyncOpenAI(
        base_url=f"{work.URL}/support",
        api_key="unused",
        max_retries=0,
        http_client=DefaultAioHttpClient(),
    )
    tools = [
        Tool(wrap(name, make(name)), name=name, description=description)
        for make, described in ((_read, desk.READS), (_write, desk.WRITES))
        for name, description in described.items()
    ]
    return Agent(
        OpenAIChatModel("bench", provider=OpenAIProvider(openai_client=client)),
        name="desk",
        instructions=desk.INSTRUCTIONS,
        tools=tools,
        capabilities=list(capabilities),
    )


async def run(agent: Agent[None, str], run_id: str) -> work.Json:
    result = await agent.run(f"{desk.QUESTION} Ticket {run_id}.")
    steps = len(result.all_messages()) - 1
    return work.outcome(run_id, steps if result.output == desk.ANSWER else 0)
