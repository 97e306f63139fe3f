"""A key's events are judged in batches, and must end as if each had had its own turn."""

import json
import random
import signal

import pytest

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
    await stage.publish(*(events := ticks(4000)), key="k")
    for done in (500, 1500):
        worker = await stage.spawn(watcher())
        await stage.messages("skipped", done)
        worker.signal(signal.SIGKILL)
    await stage.spawn(watcher())
    await assert_as_one_by_one(stage, events)
