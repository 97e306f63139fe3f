"""Workloads that look for a limit of Stepline's own."""

import asyncio
import itertools
import signal
import statistics

import httpx
import orjson

from benchmarks import comparisons
from benchmarks.rig import Figures, Rig, new_keys, peak_mb
from benchmarks.services import SLOW_SECONDS
from benchmarks.workload import PAYLOAD, STEPS
from stepline.consumers.assignment import BUFFER_RECORDS
from stepline.operators.local.processes import free_ports
from stepline.schemas import clock

WEEK = 7 * 86_400


async def concurrent(rig: Rig) -> Figures:
    """1,000 tasks in flight on four partitions, with model replies that take two seconds."""
    await rig.timed(1000, {})
    tasks = 40_000  # Enough that filling and emptying the slots, which is timed too, counts little.
    async with rig.new_outcomes(tasks):
        seconds, _ = await rig.timed(tasks, {})
    rate = tasks / seconds
    return {
        "tasks_per_second": round(rate),
        "share_of_ideal": round(rate * SLOW_SECONDS / 1000, 2),
        "peak_mb": peak_mb(rig.worker),
    }


async def takeover(rig: Rig) -> Figures:
    """Seconds from a signal until another worker has finished the stopped one's tasks."""
    found, busy = {}, 2
    for name in ("SIGKILL", "SIGTERM"):
        victim = rig.worker
        await rig.add_worker()
        await asyncio.sleep(3)
        async with rig.new_outcomes(100) as outcomes:
            await rig.publish({"busy": busy}, new_keys(100))
            await asyncio.sleep(0.5)
            victim.process.send_signal(getattr(signal, name))
            signalled = clock.now_ms()
        seconds = (max(clock.from_text(o["finished_at"]) for o in outcomes) - signalled) / 1000
        # After a kill the step in flight runs again. After SIGTERM it only has to end.
        found[f"{name}_seconds"] = round(seconds - (busy if name == "SIGKILL" else busy - 0.5), 2)
    return found


async def storage(rig: Rig) -> Figures:
    """Bytes in Redis for an unfinished task, and for the marker of a finished one."""
    await rig.timed(2000, {})
    before = await rig.redis_bytes()
    await rig.timed(20_000, {})
    await asyncio.sleep(5)  # Redis deletes what has expired bit by bit.
    found: Figures = {"marker_bytes": round((await rig.redis_bytes() - before) / 20_000)}
    for steps in (STEPS, 2 * STEPS, 10 * STEPS):
        before = await rig.redis_bytes()
        await rig.timed(5000, {"steps": steps, "sleep": WEEK})
        size = (await rig.redis_bytes() - before) / 5000
        found[f"unfinished_after_{steps}_steps"] = {
            "bytes": round(size),
            "times_its_payload": round(size / (steps * len(orjson.dumps(PAYLOAD))), 2),
        }
    return found


async def growth(rig: Rig) -> Figures:
    """Ten times the backlog, the steps of a task, and the waiting tasks."""
    found: Figures = {}
    for count in (10_000, 100_000):
        await rig.timed(count, {"steps": 1})
        found[f"peak_mb_backlog_{count}"] = peak_mb(rig.worker)
    for steps in (70, 700):
        _, cpu = await rig.timed(70_000 // steps, {"steps": steps})
        found[f"cpu_us_per_step_of_{steps}"] = round(cpu / 70_000 * 1e6)
    return found


async def waits(rig: Rig) -> Figures:
    """What tasks that sleep for a week cost the others, and how late timers fire."""
    found: Figures = {}
    for more, waiting in ((0, 0), (10_000, 10_000), (90_000, 100_000)):
        await rig.timed(more, {"steps": 0, "sleep": WEEK})
        measured = await comparisons.throughput(rig, 5000, 3)
        rate = round(statistics.median(measured["rates"]))
        found[f"{waiting}_waiting"] = {
            "tasks_per_second": rate,
            "peak_mb": measured["peak_mb"],
            "lag": await rig.lag(),
        }
    async with rig.new_outcomes(1000) as outcomes:
        await rig.timed(1000, {"steps": 0, "sleep": 5})
    late = [outcome["output"] * 1000 for outcome in outcomes]
    return found | {
        "timer_late_ms": {"median": round(statistics.median(late)), "max": round(max(late))}
    }


async def hot_key(rig: Rig) -> Figures:
    """One slow key has every second event of a backlog that is ten times the buffer."""
    others, started = 5 * BUFFER_RECORDS, clock.now_ms()
    async with rig.new_outcomes(1) as outcomes:
        await rig.publish({}, itertools.chain(*((b"hot", key) for key in new_keys(others))))
        await rig.until_committed()
    shared = next(o["position"]["partition"] for o in outcomes if o["key"] == "hot")
    found = {}
    for name, is_shared in (("on_its_partition", True), ("on_other_partitions", False)):
        ends = sorted(
            (clock.from_text(o["finished_at"]) - started) / 1000
            for o in outcomes
            if o["key"] != "hot" and (o["position"]["partition"] == shared) == is_shared
        )
        gap = max(later - earlier for earlier, later in itertools.pairwise(ends))
        found[name] = {"done": len(ends), "seconds": round(ends[-1]), "longest_gap": round(gap, 1)}
    return found | {"peak_mb": peak_mb(rig.worker)}


async def two_workers(rig: Rig) -> Figures:
    """The seven-step workload on one worker, and then on two."""
    one = await comparisons.throughput(rig, 10_000, 3)
    await rig.add_worker()
    two = await comparisons.throughput(rig, 10_000, 3)
    redis = rig.client._store._client
    before = await redis.info("cpu")
    await rig.timed(10_000, {})
    after = await redis.info("cpu")
    used = sum(after[name] - before[name] for name in ("used_cpu_sys", "used_cpu_user"))
    rates = {name: round(statistics.median(m["rates"])) for name, m in (("one", one), ("two", two))}
    return {"tasks_per_second": rates, "redis_cpu_ms_per_task": round(used / 10, 2)}


async def records(rig: Rig) -> Figures:
    """A verdict for each of 500, and of 5,000, records in a window of 4,000 tokens."""
    await rig.timed(1, {"count": 50})
    found, base = {}, peak_mb(rig.worker)
    for count in (500, 5000):
        _, cpu = await rig.timed(1, {"count": count})
        found[str(count)] = {"cpu_seconds": round(cpu, 2), "mb_more": peak_mb(rig.worker) - base}
    return found


async def history(rig: Rig) -> Figures:
    """Recovering a range of finished events, and the console's answers, at 100,000 tasks."""
    found = {}
    for more, total in ((10_000, 10_000), (90_000, 100_000)):
        await rig.timed(more, {"steps": 1})
        found[f"recover_{total}"] = await rig.command(
            "replay", rig.app, "--mode", "recover", "--from", "earliest", "--yes"
        )
    (port,), (task,) = free_ports(1), await rig.client.tasks(limit=1)
    console = rig.start("console", rig.app, "--port", str(port))
    await asyncio.to_thread(console.wait_for_log, "#token=")
    headers = {"Authorization": f"Bearer {console.log.read_text().split('#token=')[1].split()[0]}"}
    paths = [
        "agents",
        "tasks",
        "tasks?status=failed",
        "tasks?status=running",
        f"tasks/{task['task_id']}",
    ]
    paths += [
        f"tasks?search={text}" for text in (task["event_id"], task["key"], task["task_id"][-32:])
    ]
    slowest = {}
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}/api/", headers=headers) as http:
        for path in (*paths, "requests", "dead-letters", "replays", "contracts", "costs"):
            replies = [(await http.get(path)).raise_for_status() for _ in range(5)]
            slowest[path[:24]] = round(
                max(reply.elapsed.total_seconds() for reply in replies) * 1000
            )
    return found | {"console_slowest_ms": slowest}


async def publish(rig: Rig) -> Figures:
    """`stepline publish` on files of 100,000 and 1,000,000 lines."""
    found, file = {}, rig.worker.log.with_name("events.csv")
    for lines in (100_000, 1_000_000):
        with file.open("w") as output:
            output.writelines(
                itertools.chain(["id,text\n"], (f"{n},Where is it?\n" for n in range(lines)))
            )
        found[str(lines)] = await rig.command(
            "publish", "lines", str(file), "--key", "id", "--create"
        )
    return found
