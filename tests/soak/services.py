"""The soak's model and tools. They keep a ledger of every tool request that arrives.

Each answer is a new number, so a step that ran again shows in the writes that follow it.
"""

import asyncio
import itertools
import json
from collections import Counter, defaultdict
from typing import NamedTuple

from aiohttp import web

from tests.support.world import says


class Arrival(NamedTuple):
    number: int
    key: str
    body: dict


class Services:
    def __init__(self, dice):
        self._dice = dice
        self._numbers = itertools.count()
        # By tool and event ID.
        self.ledger = defaultdict(list)
        self.writes = 0
        # The faults that requests have met.
        self.struck = Counter()
        self.model_is_down = False
        self.loses_replies = False

    def routes(self):
        server = web.Application()
        server.add_routes(
            [web.post("/model/chat/completions", self._model), web.post("/{tool}", self._tool)]
        )
        return server

    async def _model(self, _):
        self.struck["model_calls_refused"] += self.model_is_down
        reply = says(str(next(self._numbers)))
        return web.json_response(reply, status=503 if self.model_is_down else 200)

    def note_approval(self, event_id):
        self.ledger["approval", event_id].append(Arrival(next(self._numbers), "", {}))

    async def _tool(self, request):
        try:
            body, number = json.loads(await request.read()), next(self._numbers)
        except ConnectionError:  # Its worker was killed half-way through sending it.
            return web.Response(status=400)
        arrival = Arrival(number, request.headers["X-Idempotency-Key"], body)
        self.ledger[request.match_info["tool"], body["id"]].append(arrival)
        self.writes += request.match_info["tool"] == "plain"
        await asyncio.sleep(self._dice.uniform(0, 0.3))
        if self.loses_replies and self._dice.random() < 0.3 and request.transport:
            request.transport.abort()
            self.struck["tool_replies_lost"] += 1
        return web.json_response({"id": number})
