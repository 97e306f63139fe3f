"""A scripted HTTP server that stands for models and tools, and notes what it receives."""

import asyncio
import inspect
import json
import time
from dataclasses import dataclass, field

from aiohttp import web

from stepline.operators.local.processes import free_ports

DROP = object()


@dataclass
class Received:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes
    at: float = field(default_factory=time.time)

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def event(self):
        """For a request to the model: the event that the conversation is about."""
        first = next(message for message in self.json["messages"] if message["role"] == "user")
        return json.loads(first["content"])["data"]

    @property
    def round(self):
        return 1 + sum(message["role"] == "assistant" for message in self.json["messages"])

    @property
    def results(self):
        return [json.loads(m["content"]) for m in self.json["messages"] if m["role"] == "tool"]


def says(text, finish_reason="stop", **usage):
    message = {"role": "assistant", "content": text}
    return {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}


def calls(*pairs, finish_reason="tool_calls", call_id=None):
    tool_calls = [
        {
            "id": f"c{number}" if call_id is None else call_id,
            "function": {"name": name, "arguments": a if isinstance(a, str) else json.dumps(a)},
        }
        for number, (name, a) in enumerate(pairs)
    ]
    return {"choices": [{"message": {"tool_calls": tool_calls}, "finish_reason": finish_reason}]}


def status(code, body=None, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return web.json_response(body, status=code, headers=named)


def in_turn(*replies):
    """Answers with each reply in order, then repeats the last."""
    left = list(replies)

    def answer(request):
        reply = left.pop(0) if len(left) > 1 else left[0]
        return reply(request) if inspect.isfunction(reply) else reply

    return answer


class World:
    """`routes` maps a path's first segment to a reply, or to a function of the request."""

    def __init__(self):
        (self.port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        self.routes = {}
        self.received = []
        self.released = asyncio.Event()

    def at(self, route):
        return [request for request in self.received if request.path.split("/")[1] == route]

    def script(self, *turns):
        """The model's turns by round, so that a repeated request gets the same answer."""

        def answer(request):
            turn = turns[request.round - 1]
            return turn(request) if callable(turn) else turn

        self.routes["model"] = answer

    async def held(self, reply):
        await self.released.wait()
        return reply

    async def _handle(self, request):
        received = Received(
            request.method,
            request.raw_path.partition("?")[0],
            request.query,
            request.headers,
            await request.read(),
        )
        self.received.append(received)
        reply = self.routes[received.path.split("/")[1]]
        reply = reply(received) if inspect.isfunction(reply) else reply
        reply = await reply if inspect.iscoroutine(reply) else reply
        if reply is DROP:
            request.transport.abort()
            return web.Response()
        if isinstance(reply, web.Response):
            return web.Response(status=reply.status, body=reply.body, headers=reply.headers)
        body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        return web.Response(body=body, content_type="application/json")

    async def start(self):
        server = web.Application(client_max_size=2**24)
        server.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(server, access_log=None, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()

    async def stop(self):
        await self._runner.cleanup()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        self.released.set()
        await self.stop()
