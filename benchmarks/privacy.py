"""What encryption costs, and how long an erasure takes."""

import asyncio
import base64
import contextlib
import os
import statistics
import time
from unittest import mock

from benchmarks.rig import Figures, Rig, running
from stepline import Client
from stepline.operators.local.servers import local_servers
from stepline.state.vault.master import VARIABLE

TASKS_PER_USER = 10


async def _turn_encryption_on(rig: Rig) -> None:
    await asyncio.to_thread(rig.worker.stop, 30)
    rig.environment[VARIABLE] = base64.b64encode(os.urandom(32)).decode()
    await rig.add_worker()


async def encryption(plain: Rig) -> Figures:
    """`steps` with a new user for every ten tasks, without encryption and with it, in turns."""
    with contextlib.ExitStack() as stack:
        # Encryption cannot be turned off again, so it gets servers of its own.
        servers = await asyncio.to_thread(stack.enter_context, local_servers())
        async with running(servers, plain.environment["BENCH_URL"], "steps", plain.scale) as other:
            await _turn_encryption_on(other)
            rigs, tasks = {"plain": plain, "encrypted": other}, plain.scaled(4000)
            for rig in rigs.values():
                rig.tasks_per_user = TASKS_PER_USER
                await rig.timed(2 * tasks, {})
            turns = [[await rig.completed(tasks, {}) for rig in rigs.values()] for _ in range(15)]
    runs = dict(zip(rigs, zip(*turns, strict=True), strict=True))
    cost = statistics.median(1 - without[0] / sealed[0] for without, sealed in turns)
    return {
        "tasks_per_second": {n: [round(tasks / seconds) for seconds, _ in runs[n]] for n in rigs},
        "cost_percent": round(100 * cost, 1),
    }


async def erasure(rig: Rig) -> Figures:
    """Erasing a user with ten tasks, among 10,000 and 100,000 encrypted ones."""
    rig.tasks_per_user, found = TASKS_PER_USER, {}
    await _turn_encryption_on(rig)
    users, kafka = iter(range(100)), rig.environment["STEPLINE_KAFKA"]
    with mock.patch.dict(os.environ, {VARIABLE: rig.environment[VARIABLE]}):
        async with Client(rig.environment["STEPLINE_REDIS"], kafka=kafka, namespace="") as client:
            for more, total in ((10_000, 10_000), (90_000, 100_000)):
                await rig.timed(more, {"steps": 1})
                seconds = [await _erase(client, f"user{next(users)}") for _ in range(5)]
                found[f"seconds_among_{total}"] = round(statistics.median(seconds), 2)
    return found


async def _erase(client: Client, user: str) -> float:
    began = time.monotonic()
    receipt = await client.erase(user=user, by="bench")
    if receipt["finished_tasks"] != TASKS_PER_USER:
        raise RuntimeError(f"The erasure missed tasks: {receipt}")
    return time.monotonic() - began
