"""The example that reads Avro and writes Protobuf."""

import asyncio
import json
import random
import signal
from datetime import date, timedelta

import pytest
from confluent_kafka import Consumer
from ruamel.yaml import YAML

from stepline.schemas.formats import from_file
from tests.formats.samples import classes, read_by_confluent
from tests.support.stage import ROOT
from tests.support.waiting import until
from tests.support.world import says

FOLDER = ROOT / "examples/market_watch"


def expected_alerts(prices):
    (_, last), *rest = prices
    for day, price in rest:
        if (price - last) * (price - last) >= 0.01 * last * last:
            yield day, price, last
            last = price


async def watch(stage, world, prices):
    """Half of the prices have an older schema, and the worker is killed during a model's reply."""
    old = json.loads((FOLDER / "price.avsc").read_text())
    new = old | {"fields": [*old["fields"], {"name": "unit", "type": "string", "default": "bbl"}]}
    await stage.create_topic(partitions=2)
    for schema, part in ((old, prices[: len(prices) // 2]), (new, prices[len(prices) // 2 :])):
        (stage.folder / "price.avsc").write_text(json.dumps(schema))
        rows = "".join(f"WTI,{day},{price}\n" for day, price in part)
        (stage.folder / "prices.csv").write_text(f"Symbol,Date,Price\n{rows}")
        how = ["--schema", "price.avsc", "--key", "symbol"]
        code, _, errors = await stage.cli("publish", stage.topic, "prices.csv", *how)
        assert code == 0, errors
    assert len({record.value[:5] for record in await stage.records(stage.topic)}) == 2

    (agent,) = YAML(typ="safe").load(FOLDER / "registry.yaml")["agents"].values()
    agent["publish"] |= {
        "topic": (topic := f"{stage.topic}.alerts"),
        "schema": str(FOLDER / "alert.proto"),
    }
    agent["handler"] = "examples.market_watch.alerts:describe_move"
    definition = {"agents": {"a": agent}, "worker": {"session_timeout_seconds": 3}}
    expected, workers = list(expected_alerts(prices)), []

    def model(_):
        if len(world.at("model")) == len(expected) // 2:
            workers[0].signal(signal.SIGKILL)
        return says("It moved.")

    world.routes["model"] = model
    workers.append(await stage.spawn(definition, MODEL_URL=f"{world.url}/model"))
    await until(lambda: workers[0].process.poll() is not None, 60 + len(prices) / 40)
    await stage.spawn(definition, MODEL_URL=f"{world.url}/model")
    await stage.outcomes(len(expected), seconds=60 + len(prices) / 40)

    (alert,) = classes(from_file(FOLDER / "alert.proto").source, "market.Alert")
    settings = {"bootstrap.servers": stage.kafka, "auto.offset.reset": "earliest"}
    with Consumer(settings | {"group.id": topic}) as consumer:
        consumer.subscribe([topic])
        messages = await asyncio.to_thread(consumer.consume, len(expected), 30)
    alerts = [read_by_confluent(alert, topic, message.value()) for message in messages]
    found = [
        (date(a.date.year, a.date.month, a.date.day), a.price, a.previous_price) for a in alerts
    ]
    assert found == expected
    assert {(m.key(), a.comment) for m, a in zip(messages, alerts, strict=True)} == {
        (b"WTI", "It moved.")
    }
    assert (date(2020, 4, 20), -36.98) in [(day, price) for day, price, _ in found]
    print(len(prices), "prices,", len(found), "alerts")


@pytest.mark.long
async def test_alerts_go_out_through_a_schema_change_and_a_kill(stage, world, registry):
    dice, crash = random.Random(1), date(2020, 4, 20)
    days = [crash + timedelta(days) for days in range(-30, 10)]
    prices = [(day, -36.98 if day == crash else round(dice.uniform(18, 22), 2)) for day in days]
    await watch(stage, world, prices)
