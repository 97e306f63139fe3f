"""The workloads that the peers run too."""

import asyncio
import statistics
import time

from aiokafka import AIOKafkaConsumer, TopicPartition

from benchmarks import calls, desk, floor
from benchmarks.rig import PARTITIONS, Figures, Rig, new_keys, peak_mb
from benchmarks.workload import IN_FLIGHT

REPEATS = 5
_SIZED_REPEATS = 3
_REPEAT_SECONDS = 12
_WARM_UP_SECONDS = 3
_TICKET = {"text": desk.QUESTION}


async def throughput(rig: Rig, tasks: int, repeats: int = REPEATS) -> Figures:
    await rig.timed(tasks // 2, {})  # Warms up the broker's JVM and the worker.
    return await _repeat(rig, tasks, repeats, {})


async def _repeat(rig: Rig, tasks: int, repeats: int, event: Figures) -> Figures:
    runs = [await rig.completed(tasks, event) for _ in range(repeats)]
    return {
        "rates": [tasks / seconds for seconds, _ in runs],
        "tasks": tasks,
        "cpu_ms": statistics.median(cpu for _, cpu in runs) / tasks * 1000,
        "peak_mb": peak_mb(rig.worker),
    }


async def _sized(rig: Rig, workload: str, event: Figures) -> Figures:
    """Warms up with ever more tasks, and sizes the repeats by the rate that this reached."""
    await asyncio.to_thread(calls.take, rig.url)
    await rig.completed(1, event)  # The first is slow, and must not end the warm-up.
    tasks = rig.scaled(IN_FLIGHT)
    while (seconds := (await rig.completed(tasks, event))[0]) < _WARM_UP_SECONDS * rig.scale:
        tasks *= 2
    tasks = rig.scaled(max(2 * IN_FLIGHT, round(tasks / seconds * _REPEAT_SECONDS)))
    found = await _repeat(rig, tasks, _SIZED_REPEATS, event)
    found["calls"] = await asyncio.to_thread(
        calls.verify, rig.url, workload, rig.published, "Stepline"
    )
    return {"stepline": found}


async def steps(rig: Rig) -> Figures:
    """Seven durable steps of 500 bytes, from publish to outcome and commit."""
    own, url = await _sized(rig, "steps", {}), rig.environment["STEPLINE_REDIS"]
    rates = [await floor.rate(url, rig.scaled(6000)) for _ in range(REPEATS)]
    return own | {"floor": {"rates": rates, "tasks": rig.scaled(6000)}}


async def agent(rig: Rig) -> Figures:
    """Four model turns and three tool calls over HTTP."""
    return await _sized(rig, "agent", {})


async def support(rig: Rig) -> Figures:
    """A 4 kB prompt and ten tools: four turns, two reads and a write, with replies of 10 kB."""
    return await _sized(rig, "support", _TICKET)


async def pydantic_ai(rig: Rig) -> Figures:
    """The task of `support` as one Pydantic AI agent, on each runtime and on none."""
    return await _sized(rig, "pydantic-ai", _TICKET)


async def lone(rig: Rig) -> Figures:
    """One seven-step task at a time, from publish to outcome."""
    await rig.timed(rig.scaled(3000), {})
    seconds, tasks = [], rig.scaled(500)
    async with (
        rig.new_outcomes(tasks),
        AIOKafkaConsumer(bootstrap_servers=rig.environment["STEPLINE_KAFKA"]) as outcomes,
    ):
        outcomes.assign([TopicPartition("bench.outcomes", n) for n in range(PARTITIONS)])
        await outcomes.seek_to_end()
        for _ in range(tasks):
            started = time.monotonic()
            await rig.publish({}, new_keys(1))
            await outcomes.getone()
            seconds.append(time.monotonic() - started)
    return {"stepline": {"p50_ms": statistics.median(seconds[tasks // 5 :]) * 1000}}
