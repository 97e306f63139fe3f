"""The soak's model and tools. They keep a ledger of every request that arrives."""

import asyncio
import itertools
import json
from collections import defaultdict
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
        self.model_is_down = False
        self.loses_replies = False

    def routes(self):
        server = web.Application()
        server.add_routes(
            [web.post("/model/chat/completions", self._model), web.post("/{tool}", self._tool)]
        )
        return server

    async def _model(self, _):
        return web.json_response(says("Fine."), status=503 if self.model_is_down else 200)

    async def _tool(self, request):
        body, number = json.loads(await request.read()), next(self._numbers)
        arrival = Arrival(number, request.headers["X-Idempotency-Key"], body)
        self.ledger[request.match_info["tool"], body["id"]].append(arrival)
        self.writes += request.match_info["tool"] == "plain"
        await asyncio.sleep(self._dice.uniform(0, 0.3))
        if self.loses_replies and self._dice.random() < 0.3 and request.transport:
            request.transport.abort()
        # A read answers differently each time, so a step that ran again shows in what follows.
        return web.json_response({"id": number})
