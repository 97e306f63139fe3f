"""What tasks, the command and the client put on a company's own topics."""

import itertools
import json
from datetime import date
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import Schema
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.serialization import SerializationContext

from stepline import App, Publisher, SteplineError
from stepline.consumers.output.user_topics import UserTopics
from stepline.schemas.errors import Uncertain
from stepline.schemas.formats import from_file
from stepline.testing import ScriptedModel, call, simulate_async
from tests.formats.samples import PROTOBUF, classes, read_by_confluent
from tests.support.apps import app
from tests.support.handlers import echo
from tests.support.stage import ROOT

PRICE = ROOT / "examples/market_watch/price.avsc"
EVENT = {"date": "2020-04-20", "price": -36.98, "symbol": "WTI"}
READ = {"date": date(2020, 4, 20), "price": Decimal("-36.98"), "symbol": "WTI"}


def simulated(event, how=None, tools=None, **agent):
    return simulate_async(App.model_validate(app(tools, **agent)), event, key="k", **(how or {}))


def from_avro(registry, record):
    return AvroDeserializer(registry)(record.value, SerializationContext(record.topic, "value"))


async def changed(task):
    return task.event | {"changed": True}


async def test_the_output_goes_out_as_plain_json_with_an_id_and_the_trace(stage):
    to = {"topic": f"{stage.topic}.out", "when": "output.n > 1", "key": "output.n"}
    trace = b"00-" + b"1" * 32 + b"-" + b"2" * 16 + b"-01"
    headers = [("traceparent", trace), ("stepline-tenant", b"north")]
    await stage.publish({"n": 1}, {"n": 2}, key="k", headers=headers)
    await stage.run(app(handler=echo, publish=to | {"cloudevent": {"source": "/s", "type": "t"}}))
    await stage.outcomes(2)
    (sent,) = await stage.records(to["topic"])
    carried = dict(sent.headers)
    assert (sent.key, sent.value, carried["stepline-tenant"]) == (b"2", b'{"n":2}', b"north")
    assert carried["traceparent"].startswith(trace[:36])
    assert (carried["ce_id"], carried["ce_type"]) == (carried["stepline-event-id"], b"t")


async def test_another_agent_drops_a_repeat(stage, monkeypatch):
    send, topic = UserTopics.send, f"{stage.topic}.out"

    async def lose_the_acknowledgement(*arguments):
        monkeypatch.setattr(UserTopics, "send", send)
        await send(*arguments)
        if not await stage.records("outcomes") and len(await stage.records(topic)) == 1:
            raise Uncertain("Kafka did not acknowledge it in time", outage=True)

    monkeypatch.setattr(UserTopics, "send", lose_the_acknowledgement)
    definition = app(handler=echo, publish={"topic": topic})
    await stage.publish({"n": 1}, {"n": 2}, key="k")
    await stage.run(definition)
    await stage.outcomes(2)
    assert [record.value for record in await stage.records(topic)] == [b'{"n":1}'] * 2 + [
        b'{"n":2}'
    ]
    stage.topic = topic
    await stage.run(definition | {"agents": {"b": app(handler=echo)["agents"]["a"]}})
    await stage.outcomes(2, agent="b")
    assert [m["output"] for m in await stage.messages("outcomes", agent="b")] == [
        {"n": 1},
        {"n": 2},
    ]


@pytest.mark.long
async def test_a_shadow_run_publishes_nothing_and_a_rerun_only_what_a_person_approves(stage):
    to = {"topic": f"{stage.topic}.out"}
    same, other = (app(handler=f"{__name__}:{name}", publish=to) for name in ("echo", "changed"))
    await stage.publish({"n": 1}, key="k")
    worker = await stage.spawn(same)
    await stage.outcome()
    await stage.replay(same, "--mode", "rerun", "--from", "earliest")
    await stage.messages("outcomes", 2)
    await worker.terminate()
    await stage.spawn(other)
    await stage.replay(other, "--mode", "shadow", "--from", "earliest")
    await stage.replay(other, "--mode", "rerun", "--from", "earliest")
    (request,) = await stage.requests()
    assert len(await stage.records(to["topic"])) == 1
    await stage.client.approve(request["task_id"], by="lead")
    await stage.messages("outcomes", 3)
    assert await stage.messages(to["topic"]) == [{"n": 1}, {"n": 1, "changed": True}]


async def test_an_output_that_breaks_the_schema_fails_the_task():
    to = {"topic": "out", "schema": PRICE}
    result = await simulated(EVENT | {"price": 1.234}, handler=echo, publish=to)
    assert (result.status, result.cause, result.published) == ("failed", "invalid_output", [])
    assert "at /price: expected at most 9 digits, 2 of them after the point" in result.reason


@pytest.mark.parametrize("crash_after", [(), 1, 2, 3, 4])
async def test_the_model_publishes_in_mid_task_and_answers_by_the_topics_schema(crash_after):
    tool = {"publish": {"topic": "mid", "schema": PRICE, "key": "arguments.symbol"}}
    model = ScriptedModel(call("quote", **EVENT), json.dumps(EVENT))
    result = await simulated(
        {},
        {"model": model, "crash_after": crash_after, "approve": True},
        {"quote": tool},
        instructions="Quote.",
        model="openai:m",
        publish={"topic": "out", "schema": PRICE},
    )
    sent = [(m["topic"], m["key"], m["value"]) for m in result.published]
    assert (result.status, sent) == ("completed", [("mid", "WTI", EVENT), ("out", "k", EVENT)])


async def test_a_handler_publishes_in_all_three_formats(stage, registry):
    (stage.folder / "all.proto").write_text(PROTOBUF)
    (stage.folder / "n.json").write_text(schema := json.dumps({"title": "N", "required": ["n"]}))
    registry.register_schema(f"{stage.topic}-theirs", Schema(PRICE.read_text(), "AVRO"))
    settings = {
        "avro": {"schema": PRICE},
        "theirs": {"subject": f"{stage.topic}-theirs"},
        "bare": {"schema": PRICE, "registry": False},
        "proto": {"schema": f"{stage.folder}/all.proto#Second"},
        "json": {"schema": stage.folder / "n.json"},
    }
    tools = {
        name: {"publish": to | {"topic": f"{stage.topic}.{name}"}, "approval": "never"}
        for name, to in settings.items()
    }

    async def handle(task):
        for name in tools:
            await task.call(name, **({"n": 0} if name in ("proto", "json") else EVENT))

    await stage.publish({})
    await stage.run(app(tools, handler=handle))
    assert (await stage.outcome())["reason"] is None
    sent = {name: (await stage.records(f"{stage.topic}.{name}"))[0] for name in tools}
    assert from_avro(registry, sent["avro"]) == from_avro(registry, sent["theirs"]) == READ
    assert sent["bare"].value == sent["avro"].value[5:]
    (second,) = classes(from_file(stage.folder / "all.proto").source, "shop.Second")
    assert read_by_confluent(second, "", sent["proto"].value) == second(n=0)
    assert sent["proto"].value[5:] == b"\2\2"
    context = SerializationContext(sent["json"].topic, "value")
    assert JSONDeserializer(schema, None, registry)(sent["json"].value, context) == {"n": 0}


async def test_a_registry_that_is_down_makes_the_task_wait(stage, registry, front):
    front.status, topic = 503, f"{stage.topic}.out"
    await stage.publish(EVENT)
    await stage.run(app(handler=echo, publish={"topic": topic, "schema": PRICE}))
    (parked,) = await stage.messages("parked", 1)
    await stage.task(parked["event_id"], lambda task: "HTTP 503" in (task["why"] or ""))
    front.status = None
    assert (await stage.outcome())["status"] == "completed"
    assert [from_avro(registry, record) for record in await stage.records(topic)] == [READ]


async def test_the_command_and_the_client(stage, registry):
    await stage.create_topic()
    (stage.folder / "bad.csv").write_text("Date,Price\n2020-04-20,-36.98\n20.4.2020,1\n")
    code, _, errors = await stage.cli("publish", stage.topic, "bad.csv", "--schema", PRICE)
    assert (code, "bad.csv:3: at /date: expected text like 2026-01-31" in errors) == (1, True)
    assert f"{stage.topic}-value" not in registry.get_subjects()
    (stage.folder / "good.csv").write_text("Date,Price\n2020-04-20,-36.98\n")
    for how in (["--schema", PRICE], ["--subject", f"{stage.topic}-value"]):
        assert (await stage.cli("publish", stage.topic, "good.csv", *how))[0] == 0
    async with Publisher() as publisher:
        await publisher.publish(stage.topic, READ, schema=PRICE)
        with pytest.raises(SteplineError, match="not sent: at /cost: the schema has no such"):
            await publisher.publish(stage.topic, READ | {"cost": 1}, schema=PRICE)
    assert [from_avro(registry, record) for record in await stage.records(stage.topic)] == [
        READ
    ] * 3


def test_an_agent_may_not_feed_itself_for_ever():
    with pytest.raises(ValueError, match="its own output"):
        App.model_validate(app(handler=echo, publish={"topic": "in"}))


async def test_the_outcome_and_the_topic_agree():
    to, runs = {"topic": "out"}, itertools.count()
    result = await simulated({}, handler=echo, publish=to, memory={"after_task": {"a": "output.a"}})
    assert (result.cause, result.published) == ("memory_error", [])

    async def differs_each_time(task):
        return next(runs)

    result = await simulated({}, {"crash_after": 1}, handler=differs_each_time, publish=to)
    assert (result.crashes, result.output, [m["value"] for m in result.published]) == (1, 0, [0])
