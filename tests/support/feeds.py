"""A source of ticks over server-sent events and a WebSocket, which can be made to misbehave."""

import asyncio
import contextlib
import json

from aiohttp import web

from stepline.operators.local.processes import free_ports
from stepline.producers.serving import listening


class Feed:
    """`faults` maps a tick's `seq` to "cut" or "stall". Ticks from `held_at` on wait."""

    def __init__(self, ticks, faults=None):
        self.ticks = [tick | {"seq": seq} for seq, tick in enumerate(ticks, 1)]
        self.faults = dict(faults or {})
        self.held_at = float("inf")
        self.forgotten_before = 0
        self.sent = 0
        self.cursors = []
        self.closing = asyncio.Event()

    async def _stream(self, request, after, size, send):
        self.cursors.append(after)
        # As many sources do, it repeats the last tick that its client has.
        rest = self.ticks[max(int(after or 0) - 1, self.forgotten_before, 0) :]
        for start in range(0, len(rest), size):
            batch = rest[start : start + size]
            while batch[-1]["seq"] >= self.held_at and not self.closing.is_set():
                await asyncio.sleep(0.01)
            for fault in filter(None, (self.faults.pop(tick["seq"], None) for tick in batch)):
                return request.transport.abort() if fault == "cut" else await self.closing.wait()
            await send(batch)
            self.sent = max(self.sent, batch[-1]["seq"])
        await self.closing.wait()

    async def _events(self, request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)

        async def send(batch):
            await response.write(
                f": beat\nid: {batch[0]['seq']}\ndata: {json.dumps(batch[0])}\n\n".encode()
            )

        with contextlib.suppress(ConnectionError, AttributeError):
            await self._stream(request, request.headers.get("Last-Event-ID"), 1, send)
        return response

    async def _socket(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        with contextlib.suppress(ConnectionError, AttributeError, TypeError):
            after = (await socket.receive_json()).get("after")
            await socket.send_json({"subscribed": True})
            await self._stream(request, after, 7, lambda batch: socket.send_json({"ticks": batch}))
        return socket

    @contextlib.asynccontextmanager
    async def served(self):
        (port,) = free_ports(1)
        self.sse_url, self.socket_url = f"http://127.0.0.1:{port}/sse", f"ws://127.0.0.1:{port}/ws"
        server = web.Application()
        server.add_routes([web.get("/sse", self._events), web.get("/ws", self._socket)])
        async with listening(server, "127.0.0.1", port):
            try:
                yield self
            finally:
                self.closing.set()
