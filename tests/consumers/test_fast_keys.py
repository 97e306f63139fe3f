"""A key's events are judged in batches, and must end as if each had had its own turn."""

import asyncio
import json
import random
import signal
from types import SimpleNamespace

import pytest

from stepline.agents.driver import Place
from stepline.consumers.dispatch.followers import Followers
from stepline.consumers.dispatch.scheduler import Scheduler
from stepline.consumers.group.progress import Progress
from stepline.consumers.output.outbox import Outbox
from stepline.schemas.wire import Record
from tests.support.apps import app
from tests.support.waiting import until

MEMORY = {
    "initial": {"last": 0, "seen": 0, "recent": []},
    "keep_last": 3,
    "filter": "event.price > memory.last + 40",
    "each_event": {"seen": "memory.seen + 1", "recent": "memory.recent + [event.id]"},
    "each_task": {"last": "event.price"},
}


async def report(task):
    if task.event.get("waits"):
        await task.wait_for_signal("go")
    return task.memory


def watcher(**agent):
    own = {"event_id": "/id", "memory": MEMORY, "filter": "!has(event.noise)"}
    return app(handler=f"{__name__}:report", **own | agent)


def ticks(count, first=0):
    dice = random.Random(first)
    return [{"id": n, "price": n // 4 + dice.randrange(5)} for n in range(first, first + count)]


def one_by_one(events):
    """By ID, the memory that each task which is not skipped finds."""
    memory, found = MEMORY["initial"], {}
    for event in events:
        before = memory
        memory = memory | {
            "seen": memory["seen"] + 1,
            "recent": [*memory["recent"], event["id"]][-3:],
        }
        if event["price"] > before["last"] + 40:
            found[str(event["id"])], memory["last"] = before, event["price"]
    return found


async def assert_as_one_by_one(stage, events):
    expected = one_by_one(events)

    async def skipped():
        found = {record.value for record in await stage.records("skipped")}
        return len(found) >= len(events) - len(expected) and found

    skips = sorted(json.loads(value)["event_id"] for value in await until(skipped))
    await stage.lag_is_zero()
    outcomes = await stage.outcomes(len(expected))
    assert {name: outcome["output"] for name, outcome in outcomes.items()} == expected
    assert skips == sorted({str(event["id"]) for event in events} - expected.keys())


async def test_with_duplicates_noise_and_bad_events_among_them(stage):
    events, sent, dice = ticks(900), [], random.Random(1)
    for n, event in enumerate(events):
        others = [event, events[n // 2], {"noise": 1}, b"{", None]
        sent += [event, *([dice.choice(others)] * (dice.random() < 0.03))]
    await stage.publish(*sent, key="k")
    await stage.run(watcher())
    await assert_as_one_by_one(stage, events)
    assert len(await stage.records("dead-letters")) == sent.count(b"{") > 0
    assert len(await stage.records("memory")) < len(events) / 5


async def test_those_that_have_queued_in_redis_meanwhile(stage):
    events = [{"id": -1, "price": 41, "waits": True}, *ticks(500, 100)]
    await stage.publish(*events, key="k")
    await stage.run(watcher())
    await stage.lag_is_zero()
    cancelled = await stage.task(str(events.pop(50)["id"]), status="queued")
    await stage.client.cancel(cancelled["task_id"], by="op")
    await stage.outcomes(1)
    await stage.client.signal((await stage.task("-1"))["task_id"], "go")
    expected = one_by_one(events)
    outcomes = await stage.outcomes(len(expected) + 1)
    assert {n: o["output"] for n, o in outcomes.items() if o["status"] == "completed"} == expected
    await stage.messages("skipped", len(events) - len(expected))
    assert len(await stage.records("memory")) < len(events) / 5


@pytest.mark.long
async def test_through_crashes(stage):
    await stage.publish(*(events := ticks(1500)), key="k")
    for done in (100, 500):
        worker = await stage.spawn(watcher())
        await stage.messages("skipped", done)
        worker.signal(signal.SIGKILL)
    await stage.spawn(watcher())
    await assert_as_one_by_one(stage, events)


async def test_a_bad_record_among_queued_ones_still_gets_its_dead_letter(stage):
    """The first task puts the others in Redis as it looks for a burst, and leaves the bad one."""
    one, two, three = ({"id": n, "price": 1} for n in (1, 2, 3))
    await stage.publish({"id": 0, "price": 100}, key="k", headers=[("stepline-user", b"ann")])
    await stage.publish(one, two, b"{", three, key="k", headers=[("stepline-user", b"bob")])
    await stage.run(watcher(debounce_seconds=0.1, max_in_flight=1))
    await stage.messages("skipped", 3)
    await stage.lag_is_zero()
    assert len(await stage.records("dead-letters")) == 1


async def test_kafka_has_the_skips_before_the_memory_that_counts_them(stage, monkeypatch):
    usual, memories_before = Outbox.skips, []

    async def look_first(*arguments):
        memories_before.append(len(await stage.records("memory")))
        return await usual(*arguments)

    monkeypatch.setattr(Outbox, "skips", look_first)
    await stage.publish(*ticks(20), key="k")
    await stage.run(watcher())
    (memory,) = await stage.messages("memory", 1)
    assert (memories_before, memory["data"]["seen"]) == ([0], 20)


async def test_a_record_that_is_offered_again_holds_nothing_back():
    """By then its follower may have left the lane, so the next in the lane is not its next."""
    offers = asyncio.Queue()

    async def handle(record, placed):
        placed(Place.RUNNING)
        offers.put_nowait(followers.holding_back(SimpleNamespace(record=record), placed) is placed)
        return False

    scheduler = Scheduler(SimpleNamespace(handle=handle, tenant_of=lambda _: None), 1)
    program = SimpleNamespace(agent=SimpleNamespace(latest_only=True), intake=None)
    followers = Followers(program, None, scheduler, None)
    scheduler.offer(Record("in", 0, 0, key=b"k"), Progress(0, 10, 10))
    scheduler.start_offered(crowded=True)
    assert [await offers.get(), await offers.get()] == [False, True]
    scheduler.close()
