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

# Stepline's transport and limits, called as directly, so that HTTP costs both sides the same.
client = AiohttpTransport(limits=httpx.Limits(max_connections=None, keepalive_expiry=4))
_URL = os.environ["PEER_URL"]
_MODEL = httpx.URL(f"{_URL}/model/chat/completions")


async def _send(method: str, url: httpx.URL | str, body: Json | None = None) -> bytes:
    request = httpx.Request(method, url, json=body, extensions={"timeout": {"connect": 10}})
    reply = await client.handle_async_request(request)
    content = await reply.aread()
    if reply.status_code != 200:
        raise RuntimeError(f"{url} answered {reply.status_code}.")
    return content


async def produce() -> Json:
    return {"text": "x" * 480, "n": 1}


async def ask_model(messages: list[Json]) -> Json:
    body = {"model": "bench", "messages": messages, "tools": [_STOCK]}
    return dict(json.loads(await _send("POST", _MODEL, body))["choices"][0]["message"])


async def call_tool(call: Json) -> Json:
    sku = json.loads(call["function"]["arguments"])["sku"]
    reply = await _send("GET", f"{_URL}/stock/{sku}")
    return {"role": "tool", "tool_call_id": call["id"], "content": reply.decode()}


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
