"""This checkout beside an earlier release, on the same interpreter and libraries."""

import contextlib
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvloop

from benchmarks import limits
from benchmarks.rig import Figures, Rig, peak_mb, running
from stepline.operators.local.servers import local_servers

RELEASE = "085a875"
_REPEATS = 3
_TASKS = 5000


def measure(url: str, scale: float) -> Figures:
    """The costs of a `steps` task, and the ticks of `one-key`, beside those of the last release."""
    with tempfile.TemporaryDirectory(prefix="stepline-before-") as folder:
        sources = {"before": _check_out(Path(folder)), "now": None}
        found = _on_both(_costs, "steps", sources, url, scale)
        found |= _on_both(_ticks, "ticks", sources, url, scale)
    ratios = {name: round(both["now"] / both["before"], 2) for name, both in found.items()}
    return {"release": RELEASE} | found | {"ratios": ratios}


def _check_out(folder: Path) -> Path:
    root = Path(__file__).parents[1]
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=root)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    source = folder / "src"
    # An installed Stepline that won over the path would be compared with itself.
    command = [sys.executable, "-c", "import stepline; print(stepline.__file__)"]
    environment = os.environ | {"PYTHONPATH": str(source)}
    loaded = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    if not loaded.startswith(str(source)):
        raise RuntimeError(f"Python loads {loaded.strip()} instead of the release.")
    return source


def _on_both(
    workload: Callable[[dict[str, Rig]], Awaitable[Figures]],
    app: str,
    sources: dict[str, Path | None],
    url: str,
    scale: float,
) -> Figures:
    """Each has its own servers, as neither need understand what the other stores."""
    with local_servers() as first, local_servers() as second:

        async def on_workers() -> Figures:
            async with contextlib.AsyncExitStack() as stack:
                rigs = {
                    name: await stack.enter_async_context(running(servers, url, app, scale, source))
                    for (name, source), servers in zip(
                        sources.items(), (first, second), strict=True
                    )
                }
                return await workload(rigs)

        return uvloop.run(on_workers())


async def _costs(rigs: dict[str, Rig]) -> Figures:
    for rig in rigs.values():
        await rig.completed(rig.scaled(_TASKS // 2), {})
    # In turns, so that a drift in the machine's speed falls on both.
    turns = [{name: await _cost(rig) for name, rig in rigs.items()} for _ in range(_REPEATS)]
    found = {
        figure: {
            name: round(statistics.median(turn[name][figure] for turn in turns), 3) for name in rigs
        }
        for figure in turns[0]["now"]
    }
    return found | {"peak_mb": {name: peak_mb(rig.worker) for name, rig in rigs.items()}}


async def _cost(rig: Rig) -> dict[str, float]:
    tasks, redis = rig.scaled(_TASKS), rig.redis_cpu_seconds()
    seconds, worker = await rig.completed(tasks, {})
    return {
        "tasks_per_second": tasks / seconds,
        "redis_cpu_ms_per_task": (rig.redis_cpu_seconds() - redis) / tasks * 1000,
        "worker_cpu_ms_per_task": worker / tasks * 1000,
    }


async def _ticks(rigs: dict[str, Rig]) -> Figures:
    rates = {name: (await limits.one_key(rig))["skips_per_second"] for name, rig in rigs.items()}
    return {"skips_per_second": rates}
