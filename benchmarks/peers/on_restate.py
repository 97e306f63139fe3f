"""Restate's load: each task is a request to its server, which pushes it to `restate_service`."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

import aiohttp

from . import work

PACKAGE = "restate-sdk"

_START_SECONDS = 90
_JOURNALED = "select count(*) as n from sys_journal where entry_type = 'Command: Run'"


async def _until_ok(http: aiohttp.ClientSession, url: str, body: work.Json) -> None:
    async with asyncio.timeout(_START_SECONDS):
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                async with http.post(url, json=body):
                    return
            await asyncio.sleep(0.2)


@contextlib.asynccontextmanager
async def worker(address: str, workload: str) -> AsyncIterator[work.Run]:
    (ingress, admin), runs = address.split(), 0
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"accept": "application/json"},
        raise_for_status=True,
    ) as http:

        async def run(run_id: str) -> work.Json:
            nonlocal runs
            runs += 1
            # As with the others, a task has an ID that keeps it from running twice.
            headers = {"idempotency-key": run_id}
            async with http.post(f"{ingress}/bench/run", json=run_id, headers=headers) as reply:
                return dict(await reply.json())

        await _until_ok(http, f"{admin}/deployments", {"uri": os.environ["PEER_SERVICE"]})
        # This is answered only once every partition is up.
        await _until_ok(http, f"{admin}/query", {"query": _JOURNALED})
        yield run
        async with http.post(f"{admin}/query", json={"query": _JOURNALED}) as reply:
            journaled = (await reply.json())["rows"][0]["n"]
    if journaled != runs * work.STEPS:
        raise RuntimeError(f"Restate journaled {journaled} steps for {runs} tasks.")
