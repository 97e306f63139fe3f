"""The workloads that the peers run too."""

import statistics
import time

from aiokafka import AIOKafkaConsumer, TopicPartition

from benchmarks import floor
from benchmarks.rig import PARTITIONS, Figures, Rig, new_keys, peak_mb

REPEATS = 5


async def throughput(rig: Rig, tasks: int, repeats: int = REPEATS) -> Figures:
    await rig.timed(tasks // 2, {})  # Warms up the broker's JVM and the worker.
    runs = [await rig.completed(tasks, {}) for _ in range(repeats)]
    return {
        "rates": [tasks / seconds for seconds, _ in runs],
        "cpu_ms": statistics.median(cpu for _, cpu in runs) / tasks * 1000,
        "peak_mb": peak_mb(rig.worker),
    }


async def steps(rig: Rig) -> Figures:
    """Seven durable steps of 500 bytes, from publish to outcome and commit."""
    own = await throughput(rig, 10_000)
    url = rig.environment["STEPLINE_REDIS"]
    return {
        "stepline": own,
        "floor": {"rates": [await floor.rate(url, 6000) for _ in range(REPEATS)]},
    }


async def agent(rig: Rig) -> Figures:
    """Four model turns and three tool calls over HTTP."""
    return {"stepline": await throughput(rig, 2000)}


async def lone(rig: Rig) -> Figures:
    """One seven-step task at a time, from publish to outcome."""
    await rig.timed(5000, {})
    seconds = []
    async with (
        rig.new_outcomes(500),
        AIOKafkaConsumer(bootstrap_servers=rig.environment["STEPLINE_KAFKA"]) as outcomes,
    ):
        outcomes.assign([TopicPartition("bench.outcomes", n) for n in range(PARTITIONS)])
        await outcomes.seek_to_end()
        for _ in range(500):
            started = time.monotonic()
            await rig.publish({}, new_keys(1))
            await outcomes.getone()
            seconds.append(time.monotonic() - started)
    return {"stepline": {"p50_ms": statistics.median(seconds[100:]) * 1000}}


def summary(measured: Figures) -> Figures:
    """By measure and then by system."""
    views = {
        "tasks_per_second": ("rates", lambda rates: round(statistics.median(rates))),
        "tasks_per_second_range": ("rates", lambda rates: [round(min(rates)), round(max(rates))]),
        "cpu_ms_per_task": ("cpu_ms", lambda ms: round(ms, 2)),
        "peak_mb": ("peak_mb", round),
        "p50_ms": ("p50_ms", lambda ms: round(ms, 1)),
        "versions": ("version", str),
    }
    found = {
        name: {system: view(m[key]) for system, m in measured.items() if m.get(key)}
        for name, (key, view) in views.items()
    }
    return {name: by_system for name, by_system in found.items() if by_system}
