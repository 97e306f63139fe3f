"""Models and tools that count their calls, for Stepline and its peers alike."""

import asyncio
import itertools
import sys
from collections import Counter
from typing import Any

import orjson
import uvloop
from aiohttp import web

from benchmarks import desk

SLOW_SECONDS = 2
_PAGE = 250
_skus = itertools.count()
_calls: Counter[str] = Counter()
_NOTE = (
    "Case @: the parcel left the depot on time, and the courier noted a dent in one corner of the "
    "box. The customer wrote on day {0} to ask about it, and was told to send a photograph."
)
_HISTORY = [
    {"number": n, "date": f"2026-03-{n % 28 + 1:02}", "note": _NOTE.format(n)} for n in range(44)
]
# Each reply has its own ID in place of every @, so that no cache of texts could help.
_RECORD = orjson.dumps({"id": "@", "status": "done", "total": 30, "history": _HISTORY})


def _json(value: Any) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json")


def _choice(
    text: str | None, tool: str, arguments: dict[str, Any], call_id: str = "c"
) -> dict[str, Any]:
    function = {"name": tool, "arguments": orjson.dumps(arguments).decode()}
    calls = (
        {"tool_calls": [{"id": call_id, "type": "function", "function": function}]} if tool else {}
    )
    message = {"role": "assistant", "content": text} | calls
    return {"index": 0, "message": message, "finish_reason": "tool_calls" if tool else "stop"}


def _turn(text: str | None, tool: str = "", **arguments: Any) -> web.Response:
    return _json({"choices": [_choice(text, tool, arguments)]})


def _count_turn(body: dict[str, Any]) -> int:
    """Returns how many turns came before this one."""
    _calls["turns"] += 1
    return sum(message["role"] == "assistant" for message in body["messages"])


def _new_id() -> str:
    return f"A-{next(_skus):07}"


async def model(request: web.Request) -> web.Response:
    turns = _count_turn(orjson.loads(await request.read()))
    return _turn(None, "stock", sku=f"A-{next(_skus)}") if turns < 3 else _turn("Twelve.")


def _is_whole(body: dict[str, Any], turns: int) -> bool:
    """Whether the prompt has all the instructions, all the tools and every reply in full."""
    replies = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    return (
        desk.INSTRUCTIONS in body["messages"][0]["content"]
        and len(body["tools"]) == len(desk.READS) + len(desk.WRITES)
        and sum(len(reply) >= desk.REPLY_BYTES for reply in replies) == turns
    )


async def support(request: web.Request) -> web.Response:
    """Reads an order and a customer, makes a refund, and answers."""
    body = orjson.loads(raw := await request.read())
    turns, new = _count_turn(body), _new_id()
    if not _is_whole(body, turns):
        _calls["incomplete prompts"] += 1
    tool, arguments = (
        ("order", {"id": new}),
        ("customer", {"id": new}),
        ("refund", {"order": new, "amount": 30, "reason": "It arrived damaged."}),
        ("", {}),
    )[turns]
    tokens = len(raw) // 4
    return _json(
        {
            "id": f"chat-{new}",
            "object": "chat.completion",
            "created": 1_800_000_000,
            "model": "bench",
            "choices": [_choice(None if tool else desk.ANSWER, tool, arguments, f"call-{new}")],
            "usage": {
                "prompt_tokens": tokens,
                "completion_tokens": 30,
                "total_tokens": tokens + 30,
            },
        }
    )


def _record(kind: str, name: str) -> web.Response:
    _calls[kind] += 1
    return web.Response(body=_RECORD.replace(b"@", name.encode()), content_type="application/json")


async def desk_read(request: web.Request) -> web.Response:
    return _record("reads", request.match_info["id"])


async def desk_write(request: web.Request) -> web.Response:
    return _record("writes", orjson.loads(await request.read())["order"])


async def patient(request: web.Request) -> web.Response:
    """Three slow turns, with a read and a write between them."""
    turns = _count_turn(orjson.loads(await request.read()))
    await asyncio.sleep(SLOW_SECONDS)
    if turns < 2:
        return _turn(None, ("stock", "reserve")[turns], sku=_new_id())
    return _turn("Reserved.")


async def reserve(request: web.Request) -> web.Response:
    _calls["writes"] += 1
    return _json({"id": orjson.loads(await request.read())["sku"]})


async def take_calls(_: web.Request) -> web.Response:
    reply = _json(_calls)
    _calls.clear()
    return reply


async def slow(_: web.Request) -> web.Response:
    await asyncio.sleep(SLOW_SECONDS)
    return _turn("Twelve.")


async def stock(_: web.Request) -> web.Response:
    _calls["reads"] += 1
    return _json({"qty": 12, "text": "word " * 96})


async def orders(request: web.Request) -> web.Response:
    count, start = int(request.query["count"]), int(request.query.get("cursor", 0))
    items = [
        {"id": f"o-{n}", "total": 100, "paid": 99} for n in range(count)[start : start + _PAGE]
    ]
    return _json(
        {"items": items, "total": count, "next": start + _PAGE if start + _PAGE < count else None}
    )


async def auditor(request: web.Request) -> web.Response:
    body = orjson.loads(await request.read())
    if "response_format" not in body:
        return (
            _turn(None, "orders")
            if "tools" in body and len(body["messages"]) == 2
            else _turn("Done.")
        )
    records = orjson.loads(body["messages"][1]["content"])["records"]["data"]
    verdicts = [{"id": record["id"], "verdict": "underpaid"} for record in records]
    return _turn(orjson.dumps({"verdicts": verdicts, "notes": "All are underpaid."}).decode())


if __name__ == "__main__":
    server = web.Application()
    server.add_routes(
        web.post(f"/{f.__name__}/chat/completions", f)
        for f in (model, support, patient, slow, auditor)
    )
    server.add_routes([web.get("/stock/{sku}", stock), web.get("/orders", orders)])
    server.add_routes(
        [web.get("/desk/{tool}/{id}", desk_read), web.post("/desk/{tool}", desk_write)]
    )
    server.add_routes([web.post("/reserve", reserve), web.delete("/calls", take_calls)])
    web.run_app(
        server,
        host="127.0.0.1",
        port=int(sys.argv[1]),
        access_log=None,
        backlog=4096,
        loop=uvloop.new_event_loop(),
    )
