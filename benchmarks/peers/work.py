"""What the steps do, and the two loops over them. The same for every peer."""

import functools
import gc
import os
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import orjson
import yarl

from benchmarks import desk

Json = dict[str, Any]
# Takes a run's ID and returns its `outcome`.
Run = Callable[[str], Awaitable[Json]]

STEPS = 7
IN_FLIGHT = 200

URL = os.environ["BENCH_URL"]

_parsed = functools.lru_cache(512)(functools.partial(yarl.URL, encoded=True))
_JSON = {"content-type": "application/json"}
_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=10)


@functools.cache
def client() -> aiohttp.ClientSession:
    """Stepline's client and limits, so that HTTP costs both sides the same."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=_TIMEOUT,
    )


async def _send(method: str, url: str, body: Json | None = None) -> bytes:
    content, headers = (orjson.dumps(body), _JSON) if body else (None, None)
    async with client().request(method, _parsed(url), data=content, headers=headers) as reply:
        if reply.status != 200:
            raise RuntimeError(f"{url} answered {reply.status}.")
        return await reply.read()


def tune_collector() -> None:
    """As Stepline's worker does. Anyone can, so it should not count as Stepline's lead."""
    gc.set_threshold(200_000)
    gc.freeze()


def _offer(name: str, description: str, parameters: Json) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


_SKU = {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}
# By workload: the model's URL, the system messages and the tools. They are added inside the step,
# so that no peer stores them.
CHATS: dict[str, tuple[str, list[Json], list[Json]]] = {
    "agent": (
        f"{URL}/model/chat/completions",
        [],
        [_offer("stock", "Look up the stock of a product.", _SKU)],
    ),
    "support": (
        f"{URL}/support/chat/completions",
        [{"role": "system", "content": desk.INSTRUCTIONS}],
        [_offer(*tool, desk.READ_PARAMETERS) for tool in desk.READS.items()]
        + [_offer(*tool, desk.WRITE_PARAMETERS) for tool in desk.WRITES.items()],
    ),
}


async def produce() -> Json:
    return {"text": "x" * 480, "n": 1}


async def ask_model(chat: str, messages: list[Json]) -> Json:
    url, system, tools = CHATS[chat]
    body = {"model": "bench", "messages": system + messages, "tools": tools}
    return dict(orjson.loads(await _send("POST", url, body))["choices"][0]["message"])


async def use_tool(name: str, arguments: Json) -> bytes:
    if name in desk.WRITES:
        return await _send("POST", f"{URL}/desk/{name}", arguments)
    if name in desk.READS:
        return await _send("GET", f"{URL}/desk/{name}/{arguments['id']}")
    return await _send("GET", f"{URL}/stock/{arguments['sku']}")


async def call_tool(call: Json) -> Json:
    reply = await use_tool(call["function"]["name"], orjson.loads(call["function"]["arguments"]))
    return {"role": "tool", "tool_call_id": call["id"], "content": reply.decode()}


def question(chat: str, run_id: str) -> Json:
    text = desk.QUESTION if chat == "support" else "Is it in stock?"
    return {"role": "user", "content": f"{text} Ticket {run_id}."}


def outcome(run_id: str, steps: int) -> Json:
    return {"run": run_id, "steps": steps}


def agent_outcome(run_id: str, messages: list[Json]) -> Json:
    """Each step adds one message to the question. A run that ends without text counts none."""
    return outcome(run_id, len(messages) - 1 if messages[-1].get("content") else 0)


async def steps(run_id: str, step: Callable[[], Awaitable[Json]]) -> Json:
    return outcome(run_id, sum([(await step())["n"] for _ in range(STEPS)]))


async def agent(
    chat: str,
    run_id: str,
    model: Callable[[str, list[Json]], Awaitable[Json]],
    tool: Callable[[Json], Awaitable[Json]],
) -> Json:
    messages = [question(chat, run_id)]
    while True:
        messages.append(await model(chat, messages))
        if not (calls := messages[-1].get("tool_calls")):
            return agent_outcome(run_id, messages)
        for call in calls:
            messages.append(await tool(call))
