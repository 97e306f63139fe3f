"""What one worker talks to: stand-ins for the example's APIs, and a relay to the real model."""

import contextlib
import os
import re
from collections import Counter
from urllib.parse import parse_qs

import httpx
from aiohttp import web

from tests.support.mail import mail_server
from tests.support.world import World

_ARTICLES = {"results": [{"id": 1, "body": "We reply within two days."}], "count": 1}


class Services:
    def __init__(self, model_url):
        self._model_url = model_url.rstrip("/")
        self.endpoints = set()
        self.model_replies = 0
        # Once this is true of a ticket, its next request to the model is held until we stop.
        self.holds = lambda ticket: False
        self.held = None

    @contextlib.asynccontextmanager
    async def running(self):
        with mail_server() as self._mailbox:
            async with httpx.AsyncClient(timeout=None) as self._http, World() as self._world:
                self._world.routes |= {
                    "model": lambda request: self._relay(request),
                    "oauth": {"access_token": "stand-in-token", "expires_in": 3600},
                    "crm": _customer,
                    "knowledge": _ARTICLES,
                    "payments": lambda request: {"id": f"r-{_number(_charge(request))}"},
                    "desk": web.Response(status=204),
                }
                yield self

    @property
    def environment(self):
        return {
            "API_HOST": "127.0.0.1",
            "API_URL": self._world.url,
            "MAIL_HOST": "127.0.0.1",
            "MAIL_URL": self._mailbox.url,
            "MAIL_TLS": "false",
            "MODEL_URL": f"{self._world.url}/model",
            "MODEL_KEY": os.environ.get("MODEL_KEY") or "stand-in-model-key",
            "CRM_SECRET": "stand-in-crm-secret",
            "PAYMENTS_KEY": "stand-in-payments-key",
            "DESK_PASSWORD": "stand-in-desk-password",
        }

    @property
    def writes(self):
        """How many arrived, by ticket and tool."""
        about = {
            "refund": map(_charge, self._world.at("payments")),
            "update_ticket": (request.path for request in self._world.at("desk")),
            "mail": self._mailbox.recipients,
        }
        return Counter(
            (f"T-{_number(name)}", tool) for tool, names in about.items() for name in names
        )

    @property
    def calls(self):
        """How many arrived, by tool."""
        reads = {"customer": self._world.at("crm"), "search": self._world.at("knowledge")}
        counts = Counter({tool: len(requests) for tool, requests in reads.items()})
        counts.update(tool for _, tool in self.writes.elements())
        return counts

    async def _relay(self, request):
        endpoint = request.path.removeprefix("/model/")
        self.endpoints.add(endpoint)
        # The bytes are searched, since each API has a layout of its own.
        ticket = re.search(r"\bT-\d+", request.body.decode())[0]
        if not self.held and self.holds(ticket):
            self.held = ticket
            return await self._world.held(web.Response(status=503))
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type")}
        try:
            reply = await self._http.post(
                f"{self._model_url}/{endpoint}", content=request.body, headers=headers
            )
        except httpx.TransportError as error:
            return web.Response(status=502, text=repr(error))
        self.model_replies += reply.is_success
        return web.Response(
            status=reply.status_code,
            body=reply.content,
            headers={"Content-Type": reply.headers.get("Content-Type", "text/plain")},
        )


def _customer(request):
    number = _number(request.path)
    return {"email": f"c{number}@example.org", "last_order": {"id": f"o-{number}", "total": 30}}


def _charge(request):
    return parse_qs(request.body.decode())["charge"][0]


def _number(name):
    """A ticket, its customer, their address and their order all have one number."""
    return re.search(r"\d+", name)[0]
