"""What the steps do, and the two loops over them. The same for every peer."""

import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

import httpx
from httpx_aiohttp import AiohttpTransport

Json = dict[str, Any]
# Takes a run's ID and returns its `outcome`.
Run = Callable[[str], Awaitable[Json]]

STEPS = 7
IN_FLIGHT = 200

_STOCK = {
    "type": "function",
    "function": {
        "name": "stock",
        "description": "Look up the stock of a product.",
        "parameters": {
            "type": "object",
            "properties": {"sku": {"type": "string"}},
            "required": ["sku"],
        },
    },
}

# The transport and limits that Stepline uses, so that HTTP costs both sides the same.
client = httpx.AsyncClient(
    base_url=os.environ["PEER_URL"],
    transport=AiohttpTransport(limits=httpx.Limits(max_connections=None, keepalive_expiry=4)),
    timeout=60,
    trust_env=False,
)


async def produce() -> Json:
    return {"text": "x" * 480, "n": 1}


async def ask_model(messages: list[Json]) -> Json:
    body = {"model": "bench", "messages": messages, "tools": [_STOCK]}
    reply = await client.post("/model/chat/completions", json=body)
    return dict(reply.raise_for_status().json()["choices"][0]["message"])


async def call_tool(call: Json) -> Json:
    sku = json.loads(call["function"]["arguments"])["sku"]
    reply = await client.get(f"/stock/{sku}")
    return {"role": "tool", "tool_call_id": call["id"], "content": reply.raise_for_status().text}


def question(run_id: str) -> Json:
    return {"role": "user", "content": f"Is order {run_id} in stock?"}


def outcome(run_id: str, steps: int) -> Json:
    return {"run": run_id, "steps": steps}


def agent_outcome(run_id: str, messages: list[Json]) -> Json:
    """Each step adds one message to the question. A run that ends without text counts none."""
    return outcome(run_id, len(messages) - 1 if messages[-1].get("content") else 0)


async def steps(run_id: str, step: Callable[[], Awaitable[Json]]) -> Json:
    return outcome(run_id, sum([(await step())["n"] for _ in range(STEPS)]))


async def agent(
    run_id: str,
    model: Callable[[list[Json]], Awaitable[Json]],
    tool: Callable[[Json], Awaitable[Json]],
) -> Json:
    messages = [question(run_id)]
    while True:
        messages.append(await model(messages))
        if not (calls := messages[-1].get("tool_calls")):
            return agent_outcome(run_id, messages)
        for call in calls:
            messages.append(await tool(call))
