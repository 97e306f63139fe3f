"""The benchmarks. Run nothing else on the machine meanwhile."""

import asyncio
import statistics
from collections.abc import Awaitable, Callable
from typing import Any

import click
import orjson

from benchmarks.rig import Rig, running
from stepline.operators.local.servers import local_servers

WEEK = 7 * 86_400
Figures = dict[str, Any]


def measure(workload: Callable[[Rig], Awaitable[Figures]], as_json: bool) -> None:
    with local_servers() as servers:

        async def on_a_worker() -> Figures:
            async with running(servers) as rig:
                await rig.timed(5000, {})  # Warms up the broker's JVM and the worker.
                return await workload(rig)

        figures = asyncio.run(on_a_worker())
    lines = (f"{name:<34}{value}" for name, value in figures.items())
    click.echo(orjson.dumps(figures) if as_json else "\n".join(lines))


async def rates(rig: Rig, tasks: int, repeats: int) -> tuple[list[int], float]:
    """Tasks per second in each repeat, and the median milliseconds of CPU per task."""
    runs = []
    for repeat in range(1, repeats + 1):
        async with rig.new_outcomes(tasks):
            runs.append(await rig.timed(tasks, {}))
        click.echo(f"run {repeat} of {repeats}: {tasks / runs[-1][0]:.0f} tasks/s", err=True)
    cpu_ms = statistics.median(cpu for _, cpu in runs) / tasks * 1000
    return [round(tasks / seconds) for seconds, _ in runs], round(cpu_ms, 2)


def megabytes(rig: Rig) -> int:
    return round(rig.process.memory_info().rss / 1e6)


@click.group()
def benchmarks() -> None:
    """Measure one worker on local Kafka and Redis, with appendfsync always."""


@benchmarks.command()
@click.option("--tasks", default=10_000, show_default=True)
@click.option("--repeats", default=5, show_default=True)
@click.option("--json", "as_json", is_flag=True)
def steps(tasks: int, repeats: int, as_json: bool) -> None:
    """Seven durable steps of 500 bytes per task, from publish to outcome and commit."""

    async def workload(rig: Rig) -> Figures:
        measured, cpu_ms = await rates(rig, tasks, repeats)
        return {
            "tasks_per_second": {"stepline": statistics.median(measured)},
            "tasks_per_second_range": [min(measured), max(measured)],
            "worker_cpu_ms_per_task": cpu_ms,
            "worker_memory_mb": megabytes(rig),
        }

    measure(workload, as_json)


@benchmarks.command()
@click.option("--tasks", default=10_000, show_default=True)
@click.option("--json", "as_json", is_flag=True)
def waits(tasks: int, as_json: bool) -> None:
    """What tasks that sleep for a week cost the others, and how late timers fire."""

    async def workload(rig: Rig) -> Figures:
        before, _ = await rates(rig, 10_000, 3)
        memory_before = megabytes(rig)
        await rig.timed(tasks, {"sleep": WEEK})
        after, _ = await rates(rig, 10_000, 3)
        memory_after = megabytes(rig)
        async with rig.new_outcomes(1000) as lateness:
            await rig.timed(1000, {"sleep": 5})
        return {
            "tasks_waiting": tasks,
            "lag": await rig.lag(),
            "tasks_per_second_before": statistics.median(before),
            "tasks_per_second_while_waiting": statistics.median(after),
            "worker_memory_mb_before": memory_before,
            "worker_memory_mb_while_waiting": memory_after,
            "timer_lateness_ms_median": round(statistics.median(lateness) * 1000),
            "timer_lateness_ms_max": round(max(lateness) * 1000),
        }

    measure(workload, as_json)


benchmarks(prog_name="benchmarks/run")
