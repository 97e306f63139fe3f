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


def is_hit(event, trouble):
    """Whether a fault of some events concerns this one."""
    is_chosen = trouble in ("tool_is_down", "tool_hangs") or event["tenant"] == "unlucky"
    return bool(trouble and event["needs_erp"] and is_chosen)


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
        self.models_down = ()
        # One of the faults that hit some events.
        self.trouble = None
        self.reads_are_slow = False
        self.slow_reads = 0
        self.loses_replies = False

    def routes(self):
        server = web.Application()
        server.add_routes(
            [
                web.post("/{model}/chat/completions", self._model),
                web.post("/erp", self._erp),
                web.post("/{tool}", self._tool),
            ]
        )
        return server

    async def _model(self, request):
        is_down = request.match_info["model"] in self.models_down
        self.struck["model_calls_refused"] += is_down
        return web.json_response(says(str(next(self._numbers))), status=503 if is_down else 200)

    async def _erp(self, request):
        try:
            event = await request.json()
        except ConnectionError:
            return web.Response(status=400)
        if is_hit(event, self.trouble):
            self.struck["erp_calls_hit"] += 1
            while self.trouble == "tool_hangs":
                await asyncio.sleep(0.1)
            return web.Response(status=500 if self.trouble == "events_are_bad" else 503)
        return web.json_response({"id": 0})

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
        if self.reads_are_slow and request.match_info["tool"] == "read":
            self.slow_reads += 1
            await asyncio.sleep(3)
        await asyncio.sleep(self._dice.uniform(0, 0.3))
        if self.loses_replies and self._dice.random() < 0.3 and request.transport:
            request.transport.abort()
            self.struck["tool_replies_lost"] += 1
        return web.json_response({"id": number})
