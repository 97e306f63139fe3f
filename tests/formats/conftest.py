import asyncio
import contextlib
import tempfile
from pathlib import Path

import httpx
import pytest
from aiohttp import web
from confluent_kafka.schema_registry import SchemaRegistryClient

from stepline.operators.local.registry import local_registry
from tests.support import sharing


@contextlib.contextmanager
def common_registry():
    with tempfile.TemporaryDirectory() as folder, local_registry(Path(folder)) as server:
        yield server.url


@pytest.fixture
def registry(addresses, monkeypatch):
    """Confluent's client of a real registry, which the environment names."""
    monkeypatch.setenv("STEPLINE_SCHEMA_REGISTRY", url := sharing.shared(common_registry))
    with SchemaRegistryClient({"url": url}) as client:
        client.url = url
        yield client


class Front:
    """Stands before the real registry. It can be down, want a login, and know GUIDs."""

    def __init__(self, url):
        self.real = url
        self.status = self.slow = None
        self.authorization = None
        self.guids = {}
        self.paths = []

    async def handle(self, request):
        self.paths.append(path := request.raw_path)
        if self.authorization not in (None, request.headers.get("Authorization")):
            return web.json_response({"error_code": 401, "message": "Unauthorized"}, status=401)
        await asyncio.sleep(0.5 * (path == self.slow))
        if self.status:
            return web.Response(status=self.status)
        if path.startswith("/schemas/guids/"):
            path = f"/schemas/ids/{self.guids.get(path.rpartition('/')[2], 0)}"
        async with httpx.AsyncClient(trust_env=False, verify=False) as http:
            reply = await http.request(
                request.method,
                self.real + path,
                content=await request.read(),
                headers={name: request.headers[name] for name in ("accept", "content-type")},
            )
        return web.Response(status=reply.status_code, body=reply.content)


@pytest.fixture
async def front(registry, monkeypatch):
    own = Front(registry.url)
    await (runner := web.ServerRunner(web.Server(own.handle))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    own.port = runner.addresses[0][1]
    monkeypatch.setenv("STEPLINE_SCHEMA_REGISTRY", f"http://127.0.0.1:{own.port}")
    yield own
    await runner.cleanup()
