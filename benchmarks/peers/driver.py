"""Keeps a peer busy and times it: driver PEER WORKLOAD SCALE REPORT."""

import asyncio
import importlib
import json
import os
import re
import statistics
import sys
import time
import uuid
from importlib.metadata import version
from pathlib import Path

import psutil
import uvloop

from . import work

_WARM_UP_SECONDS = 3
_REPEATS = 3
_REPEAT_SECONDS = 7
# No repeat begins after this long, so a slow peer has fewer.
_MEASURING_SECONDS = 20
_LEAST_RUNS_PER_LANE = 1.5
_LONE_RUNS = 200
# Temporal retries a failing workflow task for ever.
_RUN_SECONDS = 180


class _Load:
    def __init__(self, run: work.Run, lanes: int) -> None:
        self._run, self._lanes = run, lanes
        self.done = 0

    async def batch(self, runs: int) -> list[float]:
        """Keeps one run in flight per lane, and returns how many seconds each took."""
        pending = iter(range(runs))
        latencies = []

        async def lane() -> None:
            for _ in pending:
                run_id = uuid.uuid4().hex
                started = time.perf_counter()
                async with asyncio.timeout(_RUN_SECONDS):
                    result = await self._run(run_id)
                latencies.append(time.perf_counter() - started)
                if result != work.outcome(run_id, work.STEPS):
                    raise RuntimeError(f"Run {run_id} returned {result!r}, not {work.STEPS} steps.")

        await asyncio.gather(*(lane() for _ in range(self._lanes)))
        self.done += runs
        return latencies

    async def warm_up(self, seconds: float) -> float:
        """Returns the rate that it reached."""
        until = time.perf_counter() + seconds
        while True:
            started = time.perf_counter()
            await self.batch(self._lanes)
            if (now := time.perf_counter()) > until:
                return self._lanes / (now - started)


def _peak_mb(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 2**10


async def _throughput(load: _Load, runs: int, seconds: float) -> work.Json:
    worker = psutil.Process(int(os.environ.get("PEER_WORKER_PID", os.getpid())))
    rates, cpu_ms, until = [], [], time.perf_counter() + seconds
    while len(rates) < _REPEATS and time.perf_counter() < until:
        started, cpu = time.perf_counter(), sum(worker.cpu_times()[:2])
        await load.batch(runs)
        rates.append(runs / (time.perf_counter() - started))
        cpu_ms.append((sum(worker.cpu_times()[:2]) - cpu) / runs * 1000)
    return {
        "rates": rates,
        "tasks": runs,
        "cpu_ms": statistics.median(cpu_ms),
        "peak_mb": _peak_mb(worker.pid),
    }


async def _measure(peer: str, workload: str, scale: float) -> work.Json:
    prefix = "pydantic_" if workload == "pydantic-ai" else ""
    module = importlib.import_module(f".{prefix}on_{peer}", __package__)
    most = getattr(module, "IN_FLIGHT", work.IN_FLIGHT)
    lanes = 1 if workload == "lone" else max(1, round(most * scale))
    async with work.client(), module.worker(os.environ["PEER_SERVER"], workload) as run:
        work.tune_collector()
        load = _Load(run, lanes)
        rate = await load.warm_up(_WARM_UP_SECONDS * scale)
        if workload == "lone":
            latencies = await load.batch(round(_LONE_RUNS * scale))
            figures = {"p50_ms": statistics.median(latencies) * 1000}
        else:
            runs = round(max(lanes * _LEAST_RUNS_PER_LANE, rate * _REPEAT_SECONDS * scale))
            figures = await _throughput(load, runs, _MEASURING_SECONDS * scale)
    return figures | {"version": version(module.PACKAGE), "tasks_in_all": load.done}


if __name__ == "__main__":
    peer, workload, scale, report = sys.argv[1:]
    Path(report).write_text(json.dumps(uvloop.run(_measure(peer, workload, float(scale)))))
