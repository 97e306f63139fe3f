import json
from datetime import datetime

import pytest

from stepline.producers.kafka import topics
from stepline.schemas.support import clock
from stepline.schemas.support.cron import Schedule
from tests.support.apps import app, read_tool
from tests.support.waiting import until

HOUR_MS = 3_600_000


def scheduled(schedule, tools=None, **agent):
    keys = {"topics": [], "schedule": schedule, "handler": "tests.support.handlers:echo"}
    return app(tools, **keys | agent)


def ticks(expression, start, end):
    schedule = Schedule(expression, "Europe/Oslo")
    found = schedule.last_between(clock.from_text(start), clock.from_text(end), 3)
    return [schedule.event(tick)["scheduled_at"][5:].replace(":00+", "+") for tick in found]


def test_a_daily_tick_comes_once_on_the_days_when_the_clocks_change():
    spring = ticks("30 2 * * *", "2026-01-01T00:00:00Z", "2026-03-30T12:00:00Z")
    assert spring == ["03-28T02:30+01:00", "03-29T03:00+02:00", "03-30T02:30+02:00"]
    autumn = ticks("30 2 * * *", "2026-01-01T00:00:00Z", "2026-10-26T12:00:00Z")
    assert autumn == ["10-24T02:30+02:00", "10-25T02:30+02:00", "10-26T02:30+01:00"]
    assert ticks("30 2 * * *", "2026-10-25T01:15:00Z", "2026-10-25T12:00:00Z") == []


def test_a_long_gap_is_not_walked_through():
    assert len(ticks("* * * * * *", "2000-01-01T00:00:00Z", "2026-01-01T00:00:00Z")) == 3


async def test_each_tick_is_one_task_through_two_workers_a_kill_and_an_emptied_redis(stage):
    definition = scheduled("* * * * * *", missed_ticks="all", timezone="Asia/Tokyo")
    definition["tool_execution"]["send_within_seconds"] = 1
    began = clock.now_ms()
    first = await stage.spawn(definition)
    await stage.spawn(definition)
    count = len(await stage.outcomes(3))
    first.stop(0)
    await stage.redis.delete(*await stage.redis.keys(f"stepline:{{{stage.namespace}*"))
    await stage.outcomes(count + 10)
    outcomes = {o["task_id"]: o["output"]["scheduled_at"] for o in await stage.messages("outcomes")}
    seconds = [int(datetime.fromisoformat(text).timestamp()) for text in outcomes.values()]
    assert seconds == list(range(seconds[0], seconds[0] + len(seconds)))
    assert (seconds[0] * 1000 > began, next(iter(outcomes.values()))[-6:]) == (True, "+09:00")


@pytest.mark.parametrize(
    ("policy", "was", "count"),
    [("all", "", 5), ("latest", "", 1), ("skip", "", 0), ("all", "1", 0)],
)
async def test_missed_ticks_follow_the_setting_and_a_new_schedule_has_none(
    stage, policy, was, count
):
    now, topic = clock.now_ms(), f"{stage.namespace}.a.ticks"
    hourly = f"{(now // 60_000 + 30) % 60} * * * *"
    state = {"schedule": [was + hourly, "UTC"], "until": now - 5 * HOUR_MS, "last": None}
    await topics.create_missing(stage.admin, [topic], 1)
    header = ("stepline-schedule", json.dumps(state).encode())
    await stage.producer.send_and_wait(topic, None, b"k", headers=[header])
    await stage.run(scheduled(hourly, missed_ticks=policy))

    async def has_caught_up():
        last = json.loads(dict((await stage.records("ticks"))[-1].headers)[header[0]])
        return last["until"] > now - HOUR_MS

    await until(has_caught_up)
    assert sum(record.value is not None for record in await stage.records("ticks")) == count
    assert len(await stage.outcomes(count)) == count


async def slow(task):
    await task.call("slow")


@pytest.mark.parametrize(
    ("policy", "begun", "published"), [("queue", 1, 3), ("skip", 1, 1), ("run", 3, 3)]
)
async def test_overlapping_ticks_follow_the_setting(stage, world, policy, begun, published):
    world.routes["slow"] = lambda _: world.held({})
    tools = {"slow": read_tool(world, "slow", timeout_seconds=60, header_timeout_seconds=60)}
    handler = f"{__name__}:slow"
    await stage.run(scheduled("* * * * * *", tools, handler=handler, overlapping_ticks=policy))

    async def three_ticks_are_over():
        records = await stage.records("ticks")
        return len(records) > 3 and len(world.received) >= begun and records[:4]

    records = await until(three_ticks_are_over)
    assert sum(record.value is not None for record in records) == published
    assert min(len(world.received), 3) == begun
    world.released.set()
    await stage.outcomes(3)
