"""A help desk, CRM, knowledge base, mailer and model, which note all that they receive."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson
from aiohttp import web

from stepline.schemas.support import clock

from . import stand_in_model

_ARTICLES = {
    "pin": "You can see or reset your PIN under Cards in the app.",
    "card": "A new card arrives within ten working days. You can track it in the app.",
    "transfer": "A transfer takes up to three working days.",
    "fee": "Our fees are listed under Plans in the app.",
    "exchange": "We use the market rate at the moment of payment.",
    "top": "A failed top-up is never charged. Please try another card.",
}
_FALLBACK = "A colleague will look into this and write to you."


class Step(NamedTuple):
    """`owner` is a task's ID, or for a model turn its event's."""

    owner: str
    tool: str
    round: int
    content: bytes = b""


@dataclass
class Ledger:
    received: defaultdict[Step, list[int]] = field(default_factory=lambda: defaultdict(list))
    applied: Counter[Step] = field(default_factory=Counter)
    results: dict[str, dict[str, str]] = field(default_factory=dict)
    resent_with_same_key: int = 0


class Services:
    def __init__(self, delay_seconds: float) -> None:
        self.ledger = Ledger()
        self._delay_seconds = delay_seconds
        # The first refund is applied, and then every write's reply is held until the kill.
        self.refunding_task: str | None = None
        self.killed = asyncio.Event()

    def routes(self) -> web.Application:
        server = web.Application(client_max_size=8 * 1024 * 1024)
        server.router.add_post("/model/chat/completions", self._model)
        server.router.add_get("/crm/customers/{customer}", self._customer)
        server.router.add_get("/knowledge/search", self._search)
        server.router.add_post("/crm/orders/{order}/refunds", self._refund)
        server.router.add_post("/desk/tickets/{ticket}/replies", self._write)
        server.router.add_post("/mailer/messages", self._write)
        return server

    async def _note(self, request: web.Request) -> Step:
        headers = request.headers
        content = request.raw_path.encode() + await request.read()
        task_id, tool, round = (headers[f"X-Agent-{name}"] for name in ("Task-Id", "Tool", "Round"))
        step = Step(task_id, tool, int(round), content)
        self.ledger.received[step].append(clock.now_ms())
        return step

    async def _answer(self, content: Any) -> web.Response:
        if self._delay_seconds:
            await asyncio.sleep(self._delay_seconds)
        return web.Response(body=orjson.dumps(content), content_type="application/json")

    async def _model(self, request: web.Request) -> web.Response:
        messages = orjson.loads(await request.read())["messages"]
        event_id, round, completion = stand_in_model.next_turn(messages)
        self.ledger.received[Step(event_id, "model", round)].append(clock.now_ms())
        return await self._answer(completion)

    async def _customer(self, request: web.Request) -> web.Response:
        await self._note(request)
        customer = request.match_info["customer"]
        return await self._answer({"plan": "standard", "email": f"{customer}@example.com"})

    async def _search(self, request: web.Request) -> web.Response:
        await self._note(request)
        query = request.query["query"].lower()
        article = next((text for word, text in _ARTICLES.items() if word in query), _FALLBACK)
        return await self._answer({"article": article})

    async def _refund(self, request: web.Request) -> web.Response:
        self.refunding_task = self.refunding_task or request.headers["X-Agent-Task-Id"]
        return await self._write(request, honours_key=False)

    async def _write(self, request: web.Request, *, honours_key: bool = True) -> web.Response:
        step, ledger = await self._note(request), self.ledger
        key = request.headers["X-Idempotency-Key"]
        if honours_key and key in ledger.results:
            ledger.resent_with_same_key += 1
        else:
            ledger.applied[step] += 1
            ledger.results[key] = {"id": f"{step.tool}-{len(ledger.results) + 1}"}
        if self.refunding_task:
            await self.killed.wait()
        return await self._answer(ledger.results[key])
