"""The limit that Redis sets: seven fenced appends per run, and nothing else."""

import asyncio
import contextlib
import itertools
import time

import orjson

from benchmarks.workload import IN_FLIGHT, PAYLOAD, STEPS
from stepline.state.redis import connection
from stepline.state.redis.batching import Batcher, Script

_APPEND = Script(
    "if (redis.call('GET', KEYS[1]) or '1') ~= ARGV[1] then return -1 end "
    "return redis.call('RPUSH', KEYS[2], ARGV[2])"
)
_runs = itertools.count()


async def rate(url: str, runs: int) -> float:
    async with contextlib.aclosing(
        Batcher(await connection.connect(url), patient=False)
    ) as batcher:
        left = itertools.islice(_runs, runs)

        async def work() -> None:
            for run in left:
                for _ in range(STEPS):
                    await batcher.run(
                        _APPEND, (f"fence:{run}", f"run:{run}"), (1, orjson.dumps(PAYLOAD))
                    )

        started = time.monotonic()
        await asyncio.gather(*(work() for _ in range(IN_FLIGHT)))
        return runs / (time.monotonic() - started)
