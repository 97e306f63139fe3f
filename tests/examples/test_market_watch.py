import json
import random
import signal

import pytest

from tests.support.apps import example
from tests.support.feeds import Feed
from tests.support.waiting import until
from tests.support.world import calls, says


def expected_alerts(ticks):
    last, alerts = {}, []
    for tick in ticks:
        price, day = last.setdefault(tick["symbol"], (tick["price"], 0))
        move = tick["price"] - price
        if tick["day"] - day >= 5 and move * move >= 0.0004 * price * price:
            last[tick["symbol"]] = (tick["price"], tick["day"])
            alerts.append((tick["symbol"], tick["day"]))
    return alerts


async def watch(stage, world, oil_ticks, share_ticks):
    """Ten cuts and stalls, two bridges killed, and a worker killed."""

    def faulty(ticks):
        places = range(len(ticks) // 6, len(ticks), len(ticks) // 6)
        return Feed(ticks, dict(zip(places, ["cut", "stall", "cut", "stall", "cut"], strict=False)))

    world.routes["alerts"] = {"id": "a"}
    world.script(calls(("alert", {"text": "It moved."})), says("done"))
    definition = example("market_watch")
    definition["tools"]["alert"]["idempotent"] = True  # Or the kill may leave one to a person.
    async with faulty(oil_ticks).served() as oil, faulty(share_ticks).served() as shares:
        urls = {"OIL_URL": oil.sse_url, "SHARES_URL": shares.socket_url, "IDLE_SECONDS": "1"}
        urls |= {"MODEL_URL": f"{world.url}/model", "ALERT_URL": f"{world.url}/alerts"}
        await stage.create_topic(partitions=4)
        worker = await stage.spawn(definition, **urls)
        for share in (0.3, 0.7):
            oil.held_at, shares.held_at = (share * len(feed.ticks) for feed in (oil, shares))
            bridge, _ = await stage.serve("ingest", definition, **urls)
            await until(lambda: all(feed.sent >= feed.held_at - 8 for feed in (oil, shares)))
            bridge.signal(signal.SIGKILL)
        worker.signal(signal.SIGKILL)
        oil.held_at = shares.held_at = float("inf")
        await stage.serve("ingest", definition, **urls)
        await stage.spawn(definition, **urls)
        ticks = oil.ticks + shares.ticks

        async def ended():
            records = [*await stage.records("outcomes"), *await stage.records("skipped")]
            return len(found := {record.value for record in records}) >= len(ticks) and found

        endings = list(map(json.loads, await until(ended, 60 + len(ticks) / 40)))
        assert (oil.faults, shares.faults) == ({}, {})

    assert {r.value for r in await stage.records(stage.topic)} == {
        json.dumps(tick, separators=(",", ":")).encode() for tick in ticks
    }
    assert len({ending["event_id"] for ending in endings}) == len(endings) == len(ticks)
    alerts = {r.headers["X-Idempotency-Key"]: r.json for r in world.at("alerts")}.values()
    assert sorted((a["symbol"], a["day"]) for a in alerts) == sorted(expected_alerts(ticks))
    asked_about = {(r.event["symbol"], r.event["day"]) for r in world.at("model")}
    assert asked_about == set(expected_alerts(ticks))
    assert await stage.records(f"{stage.topic}.gaps") == []
    print(
        len(ticks),
        "ticks,",
        len(await stage.records(stage.topic)),
        "records,",
        len(alerts),
        "alerts",
    )


@pytest.mark.long
async def test_each_tick_makes_one_task_or_one_skip_through_faults(stage, world):
    dice = random.Random(1)

    def tick(symbol, day):
        price = -36.98 if day == 100 else round(dice.uniform(49, 51), 2)
        return {"symbol": symbol, "day": day, "price": price}

    days = range(10, 250)
    await watch(
        stage, world, [tick("OIL", d) for d in days], [tick(s, d) for d in days for s in "AB"]
    )
