"""The worker process: driver.py PEER WORKLOAD RUNS REPEATS REPORT."""

import asyncio
import importlib
import json
import os
import re
import resource
import statistics
import sys
import time
import uuid
from importlib.metadata import version
from pathlib import Path

import uvloop
import work

_WARM_UP_RUNS_PER_LANE = 2
_LEAST_WARM_UP_RUNS = 20
# Temporal retries a failing workflow task for ever.
_RUN_SECONDS = 120


async def _batch(run: work.Run, runs: int, lanes: int) -> list[float]:
    """Keeps one run in flight per lane, and returns how many seconds each took."""
    pending = iter(range(runs))
    latencies = []

    async def lane() -> None:
        for _ in pending:
            run_id = uuid.uuid4().hex
            started = time.perf_counter()
            async with asyncio.timeout(_RUN_SECONDS):
                result = await run(run_id)
            latencies.append(time.perf_counter() - started)
            if result != work.outcome(run_id, work.STEPS):
                raise RuntimeError(f"Run {run_id} returned {result!r}, not {work.STEPS} steps.")

    await asyncio.gather(*(lane() for _ in range(lanes)))
    return latencies


def _peak_mb() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # On Linux, ru_maxrss starts from the size of the parent.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10


async def _measure(peer: str, workload: str, runs: int, repeats: int) -> work.Json:
    module = importlib.import_module(f"on_{peer}")
    lanes = 1 if workload == "lone" else min(runs, work.IN_FLIGHT)
    rates, cpu_ms, latencies = [], [], []
    async with work.client, module.worker(os.environ["PEER_SERVER"], workload == "agent") as run:
        await _batch(run, max(lanes * _WARM_UP_RUNS_PER_LANE, _LEAST_WARM_UP_RUNS), lanes)
        for _ in range(repeats):
            started, cpu = time.perf_counter(), time.process_time()
            latencies += await _batch(run, runs, lanes)
            rates.append(runs / (time.perf_counter() - started))
            cpu_ms.append((time.process_time() - cpu) / runs * 1000)
    return {
        "version": version(module.PACKAGE),
        "rates": rates,
        "cpu_ms": statistics.median(cpu_ms),
        "peak_mb": _peak_mb(),
        "p50_ms": statistics.median(latencies) * 1000 if workload == "lone" else None,
    }


if __name__ == "__main__":
    peer, workload, runs, repeats, report = sys.argv[1:]
    figures = uvloop.run(_measure(peer, workload, int(runs), int(repeats)))
    Path(report).write_text(json.dumps(figures))
