"""The model and the tools. Their ledger says which worker, of which release, made each call."""

import asyncio
import itertools
import re
from collections import defaultdict
from typing import NamedTuple

from aiohttp import web

from tests.support.world import calls, says


class Arrival(NamedTuple):
    number: int
    key: str
    body: dict
    worker: str
    release: str


class Services:
    def __init__(self):
        self._numbers = itertools.count(1)
        self.events = {}
        # By tool and event ID. A model's turns count as the tools `turn0`, `turn1` and so on.
        self.ledger = defaultdict(list)
        self.endings = []
        # The events whose job is done, or whose broken tool has been mended.
        self.freed = set()
        # Calls get no answer for as long as their worker and tool are listed here.
        self.holds, self.held = set(), []

    def routes(self):
        server = web.Application()
        server.router.add_post("/{worker}/{release}/chat/completions", self._model)
        server.router.add_post("/{worker}/{release}/{tool}", self._tool)
        return server

    def note_approval(self, event_id):
        self.ledger["approval", event_id].append(Arrival(next(self._numbers), "", {}, "", ""))

    def _note(self, request, tool, body):
        key, where = request.headers.get("X-Idempotency-Key", ""), request.match_info
        arrival = Arrival(next(self._numbers), key, body, where["worker"], where["release"])
        self.ledger[tool, body["id"]].append(arrival)
        return arrival

    async def _model(self, request):
        try:
            messages = (await request.json())["messages"]
        except ConnectionError:  # Its worker was killed half-way through sending it.
            return web.Response(status=400)
        event = self.events[re.search(r"event-\d+", str(messages))[0]]
        results = [message["content"] for message in messages if message["role"] == "tool"]
        about = {"id": event["id"]}
        number = self._note(request, f"turn{len(results)}", about).number
        if event["agent"] == "handler":
            return web.json_response(says(str(number)))
        if not results:
            return web.json_response(calls(("read", about), call_id=f"c{number}"))
        seen = re.search(r'"id": ?(\d+)', results[0])[1]
        if len(results) == 3:
            return web.json_response(says(seen))
        tool = "idempotent" if len(results) == 2 else "approved" if event["asks"] else "plain"
        return web.json_response(calls((tool, about | {"seen": seen}), call_id=f"c{number}"))

    async def _tool(self, request):
        try:
            tool, body = request.match_info["tool"], await request.json()
        except ConnectionError:
            return web.Response(status=400)
        arrival, is_freed = self._note(request, tool, body), body["id"] in self.freed
        if (arrival.worker, tool) in self.holds:
            self.held.append((arrival.worker, tool))
            while (arrival.worker, tool) in self.holds:
                await asyncio.sleep(0.05)
        if tool == "idempotent":
            self.endings.append(arrival)
        if tool == "plain" and self.events[body["id"]]["state"] == "in_doubt":
            request.transport.abort()
        if tool == "broken" and not is_freed:
            return web.Response(status=400)
        return web.json_response({"id": 0 if tool == "status" and not is_freed else arrival.number})
