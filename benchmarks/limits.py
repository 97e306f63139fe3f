"""Workloads that look for a limit of Stepline's own."""

import asyncio
import contextlib
import itertools
import os
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from datetime import datetime
from pathlib import Path

import httpx
import orjson
import psutil

from benchmarks import calls, comparisons
from benchmarks.rig import PARTITIONS, Figures, Rig, new_keys, peak_mb
from benchmarks.services import SLOW_SECONDS
from benchmarks.workload import CROWD, LEDGER, PAYLOAD, STEPS
from stepline.consumers.group.assignment import BUFFER_RECORDS
from stepline.operators.local.processes import free_ports
from stepline.operators.local.registry import local_registry
from stepline.producers.kafka import topics
from stepline.schemas.formats import from_file
from stepline.schemas.support import clock
from stepline.tools.formats.encoding import Encoder
from stepline.tools.formats.registry import VARIABLE

_PRICE = Path(__file__).parents[1] / "examples/market_watch/price.avsc"
WEEK = 7 * 86_400


async def concurrent(rig: Rig) -> Figures:
    """1,000 tasks in flight, each with three model turns of two seconds, a read and a write."""
    await asyncio.to_thread(calls.take, rig.url)
    await rig.completed(rig.scaled(CROWD // 2), {})
    waves, ideal = rig.scaled(12), CROWD / (3 * SLOW_SECONDS)
    tasks = waves * CROWD
    async with rig.new_outcomes(tasks) as outcomes:
        seconds, cpu = await rig.timed(tasks, {})
    found = {
        "tasks_per_second": round(tasks / seconds, 1),
        "ideal_tasks_per_second": round(ideal, 1),
        "share_of_ideal": round(tasks / seconds / ideal, 3),
        "cpu_ms_per_task": round(cpu / tasks * 1000, 2),
        "peak_mb": peak_mb(rig.worker),
        "calls": await asyncio.to_thread(
            calls.verify, rig.url, "concurrent", rig.published, "Stepline"
        ),
    }
    if waves > 3:
        # Without the first and last wave, in which the slots fill and empty. Tasks end in bursts,
        # so this compares whole waves and does not count between two instants.
        ends = sorted(datetime.fromisoformat(o["finished_at"]).timestamp() for o in outcomes)
        span = statistics.fmean(ends[-2 * CROWD : -CROWD]) - statistics.fmean(
            ends[CROWD : 2 * CROWD]
        )
        found["steady_share_of_ideal"] = round((waves - 3) * CROWD / span / ideal, 3)
    return found


async def takeover(rig: Rig) -> Figures:
    """Seconds from a signal until another worker has the stopped one's tasks and partitions."""
    found, busy, ledger = {}, 2, rig.worker.log.with_name(LEDGER)
    for name in ("SIGKILL", "SIGTERM"):
        victim = rig.worker
        await rig.add_worker()
        await rig.completed(100, {})  # Both have their partitions after this.
        ledger.write_text("")
        async with rig.new_outcomes(200) as outcomes:
            await rig.publish({"busy": busy}, new_keys(100))
            while len(ledger.read_text().splitlines()) < 100:
                await asyncio.sleep(0.01)
            victim.process.send_signal(getattr(signal, name))
            signalled = clock.now_ms()
            await rig.publish({}, new_keys(100))
        ends: dict[bool, float] = {}
        for outcome in sorted(outcomes, key=lambda outcome: outcome["finished_at"]):
            ends[outcome["output"] == busy] = clock.from_text(outcome["finished_at"]) - signalled
        found[name] = {
            # The call in flight takes that long: again after a kill, or to its end after SIGTERM.
            "tasks_seconds": round(ends[True] / 1000 - busy, 1),
            "partitions_seconds": round(ends[False] / 1000, 1),
            "calls_repeated": len(ledger.read_text().splitlines()) - 100,
        }
    return found


async def _put_to_sleep(rig: Rig, count: int, steps: int) -> None:
    async with rig.new_outcomes(0):
        await rig.timed(count, {"steps": steps, "sleep": WEEK})


async def storage(rig: Rig) -> Figures:
    """Bytes in Redis for an unfinished task, and for the marker of a finished one."""
    await rig.timed(2000, {})
    before = await rig.redis_bytes()
    await rig.completed(20_000, {})
    await asyncio.sleep(5)  # Redis deletes what has expired bit by bit.
    found: Figures = {"marker_bytes": round((await rig.redis_bytes() - before) / 20_000)}
    for steps in (STEPS, 2 * STEPS, 10 * STEPS):
        before = await rig.redis_bytes()
        await _put_to_sleep(rig, 5000, steps)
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
        await rig.completed(count, {"steps": 1})
        found[f"peak_mb_backlog_{count}"] = peak_mb(rig.worker)
    for steps in (70, 700):
        _, cpu = await rig.completed(70_000 // steps, {"steps": steps})
        found[f"cpu_us_per_step_of_{steps}"] = round(cpu / 70_000 * 1e6)
    return found


async def waits(rig: Rig) -> Figures:
    """What tasks that sleep for a week cost the others, and how late timers fire."""
    found: Figures = {}
    for more, waiting in ((0, 0), (10_000, 10_000), (90_000, 100_000)):
        await _put_to_sleep(rig, more, 0)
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


async def conversations(rig: Rig) -> Figures:
    """What tasks that wait for their key's next event cost the others."""
    found: Figures = {}
    for waiting in (0, 100_000):
        await rig.timed(waiting, {"steps": 0, "listen": WEEK})
        measured = await comparisons.throughput(rig, 5000, 3)
        rate = round(statistics.median(measured["rates"]))
        found[f"{waiting}_waiting"] = {"tasks_per_second": rate, "peak_mb": measured["peak_mb"]}
    return found


async def avro(rig: Rig) -> Figures:
    """`steps` on one event as JSON and as Avro from a registry, in turns on one worker."""
    event, rates = {"date": "2020-04-20", "price": -36.98, "symbol": "WTI"}, defaultdict(list)
    with local_registry(rig.worker.log.with_name("registry")) as registry:
        rig.environment[VARIABLE] = os.environ[VARIABLE] = registry.url
        encoder = Encoder("events", from_file(_PRICE), None)
        del os.environ[VARIABLE]
        await encoder.prepare()
        await asyncio.to_thread(rig.worker.stop, 30)
        await rig.add_worker()
        await rig.timed(5000, encoder.encode(event))
        for name, value in [("json", event), ("avro", encoder.encode(event))] * 3:
            rates[name].append(round(5000 / (await rig.completed(5000, value))[0]))
    medians = {name: statistics.median(each) for name, each in rates.items()}
    return {**rates, "ratio": round(medians["avro"] / medians["json"], 2)}


async def children(rig: Rig) -> Figures:
    """One parent with 250, 500 and 1,000 children of one step each."""
    await rig.completed(200, {})
    found, base, process = {}, peak_mb(rig.worker), psutil.Process(rig.worker.process.pid)
    for count in (250, 500, 1000):
        cpu, began = sum(process.cpu_times()[:2]), clock.now_ms()
        async with rig.new_outcomes(count + 1) as outcomes:
            await rig.publish({"steps": 0, "children": count}, new_keys(1))
        ended = max(clock.from_text(outcome["finished_at"]) for outcome in outcomes)
        found[str(count)] = {
            "seconds": round((ended - began) / 1000, 1),
            "cpu_seconds": round(sum(process.cpu_times()[:2]) - cpu, 1),
            "mb_more": peak_mb(rig.worker) - base,
        }
    return found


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


async def one_key(rig: Rig) -> Figures:
    """Ticks of a single key, each of which changes its memory and is then skipped."""
    await rig.timed(rig.scaled(2000), {})
    ticks = rig.scaled(3000)
    # Polling would blur a run that is over in a moment.
    while (seconds := await _skip(rig, ticks)) < 4 * rig.scale:
        ticks *= 3
    return {"skips_per_second": round(ticks / seconds), "ticks": ticks}


async def _skip(rig: Rig, ticks: int) -> float:
    started = time.monotonic()
    await rig.publish({}, [b"one"] * ticks)
    while await rig.count("bench.skipped") < rig.published:
        rig.worker.check_alive()
        await asyncio.sleep(0.1)
    return time.monotonic() - started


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
        async with rig.new_outcomes(1) as outcomes:
            _, cpu = await rig.timed(1, {"count": count})
        found[str(count)] = {
            "verdicts": len(outcomes[0]["verdicts"]),
            "cpu_seconds": round(cpu, 2),
            "mb_more": peak_mb(rig.worker) - base,
        }
    return found


async def history(rig: Rig) -> Figures:
    """Recovering a range of finished events, and the console's answers, at 100,000 tasks."""
    found = {}
    for more, total in ((10_000, 10_000), (90_000, 100_000)):
        await rig.completed(more, {"steps": 1})
        found[f"recover_{total}"] = await rig.command(
            "replay", rig.app, "--mode", "recover", "--from", "earliest", "--yes"
        )
    (task,) = await rig.client.tasks(limit=1)
    searched = (task["event_id"], task["key"], task["task_id"][-32:])
    paths = [
        *("agents", "tasks", "tasks?status=failed", "tasks?status=running"),
        f"tasks/{task['task_id']}",
        *(f"tasks?search={text}" for text in searched),
        *("inbox", "letters", "replays", "contracts", "costs"),
    ]
    async with _console(rig) as http:
        return found | {"console_slowest_ms": await _slowest_ms(http, paths)}


@contextlib.asynccontextmanager
async def _console(rig: Rig) -> AsyncIterator[httpx.AsyncClient]:
    (port,) = free_ports(1)
    console = rig.start("console", rig.app, "--port", str(port))
    await asyncio.to_thread(console.wait_for_log, "#token=")
    headers = {"Authorization": f"Bearer {console.log.read_text().split('#token=')[1].split()[0]}"}
    url = f"http://127.0.0.1:{port}/api/"
    async with httpx.AsyncClient(base_url=url, headers=headers, timeout=60) as http:
        yield http


async def _slowest_ms(http: httpx.AsyncClient, paths: list[str]) -> Figures:
    slowest = {}
    for path in paths:
        replies = [(await http.get(path)).raise_for_status() for _ in range(5)]
        slowest[path[:24]] = round(max(reply.elapsed.total_seconds() for reply in replies) * 1000)
    return slowest


async def inbox(rig: Rig) -> Figures:
    """The console's answers with 10,000 open requests, and a decision on one of them."""
    await rig.publish({}, (b"order-%dx" % number for number in range(10_000)))
    await rig.until_committed()
    async with _console(rig) as http:
        first = await http.get("inbox")
        paths = ["inbox", f"inbox?after={first.json()['next']}", "inbox?search=order-7777x"]
        slowest = await _slowest_ms(http, [*paths, "agents", "tasks?status=waiting"])
        (request,) = (await http.get(paths[-1])).json()["requests"]
        async with rig.new_outcomes(1) as outcomes:
            path = f"tasks/{request['task_id']}/approve"
            decision = (await http.post(path, json={"request": request["id"]})).raise_for_status()
    return {
        "open": first.json()["total"],
        "first_answer_ms": round(first.elapsed.total_seconds() * 1000),
        "slowest_ms": slowest,
        "decision_ms": round(decision.elapsed.total_seconds() * 1000),
        "decided": outcomes[0]["key"],
    }


async def idle(rig: Rig) -> Figures:
    """Fifty agents with nothing to do: on one worker, and on two and four."""
    found, redis = {}, rig.client._store._client

    async def used() -> tuple[float, int]:
        cpu = sum(sum(psutil.Process(w.process.pid).cpu_times()[:2]) for w in rig.children)
        return cpu, (await redis.info("commandstats"))["cmdstat_evalsha"]["calls"]

    await rig.timed(PARTITIONS * 10, {})
    for workers in (1, 2, 4):
        while len(rig.children) < workers:
            await rig.add_worker()
        await asyncio.sleep(20)
        before = await used()
        await asyncio.sleep(60)
        cpu, scripts = (
            (now - then) / 60 / workers for now, then in zip(await used(), before, strict=True)
        )
        found[f"each_of_{workers}"] = {
            "percent_of_a_core": round(cpu * 100, 1),
            "scripts_per_second": round(scripts),
        }
    return found


async def many_waits(rig: Rig) -> Figures:
    """What one task that waits 40 times, and one that waits 160 times, put on `journals`."""
    found = {}
    for count in (40, 160):
        before = await rig.reader.bounds(["bench.journals"])
        await rig.completed(1, {"steps": 0, "waits": count})
        now = await rig.reader.bounds(["bench.journals"])
        new = rig.reader.scan({tp: range(before[tp].stop, at.stop) for tp, at in now.items()})
        found[f"kb_for_{count}"] = sum([r.size async for batch in new for r in batch]) // 1000
    return found


async def publish(rig: Rig) -> Figures:
    """`stepline publish` on 100,000 and 1,000,000 lines, and a bare aiokafka loop on the latter."""
    found, file = {}, rig.worker.log.with_name("events.csv")
    await topics.create_missing(rig.reader.admin, ["lines"], PARTITIONS)

    async def send(lines: int, *arguments: str, module: str = "stepline") -> Figures:
        before = await rig.count("lines")
        figures = await rig.command(*arguments, module=module)
        if (arrived := await rig.count("lines") - before) != lines:
            raise RuntimeError(f"{module} sent {arrived} of {lines} lines.")
        return figures

    for lines in map(rig.scaled, (100_000, 1_000_000)):
        with file.open("w") as output:
            output.writelines(
                itertools.chain(["id,text\n"], (f"{n},Where is it?\n" for n in range(lines)))
            )
        found[str(lines)] = own = await send(lines, "publish", "lines", str(file), "--key", "id")
    bare = await send(lines, "lines", str(file), module="benchmarks.bare_publish")
    ratios = {"seconds_to_bare": round(own["seconds"] / bare["seconds"], 2)}
    return found | {"bare": bare, "ratios": ratios}
