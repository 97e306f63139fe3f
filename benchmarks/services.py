"""A model and a tool that answer at once, for Stepline and its peers alike."""

import asyncio
import itertools
import sys
from typing import Any

import orjson
import uvloop
from aiohttp import web

SLOW_SECONDS = 2
_PAGE = 250
_skus = itertools.count()


def _json(value: Any) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json")


def _turn(text: str | None, tool: str = "", **arguments: Any) -> web.Response:
    function = {"name": tool, "arguments": orjson.dumps(arguments).decode()}
    calls = {"tool_calls": [{"id": "c", "type": "function", "function": function}]} if tool else {}
    choice = {"message": {"role": "assistant", "content": text} | calls}
    return _json({"choices": [choice | {"finish_reason": "tool_calls" if tool else "stop"}]})


async def model(request: web.Request) -> web.Response:
    turns = sum(m["role"] == "assistant" for m in orjson.loads(await request.read())["messages"])
    return _turn(None, "stock", sku=f"A-{next(_skus)}") if turns < 3 else _turn("Twelve.")


async def slow(_: web.Request) -> web.Response:
    await asyncio.sleep(SLOW_SECONDS)
    return _turn("Twelve.")


async def stock(_: web.Request) -> web.Response:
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
        web.post(f"/{f.__name__}/chat/completions", f) for f in (model, slow, auditor)
    )
    server.add_routes([web.get("/stock/{sku}", stock), web.get("/orders", orders)])
    web.run_app(
        server,
        host="127.0.0.1",
        port=int(sys.argv[1]),
        access_log=None,
        backlog=4096,
        loop=uvloop.new_event_loop(),
    )
