"""Records that Confluent's own serialisers wrote, on a real registry."""

import base64
import json
import signal
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import SerializationContext

from stepline import Agent, App, Unavailable
from stepline.schemas.errors import BadEvent, RegistryUnavailable
from stepline.schemas.formats import Source
from stepline.schemas.wire import Record
from stepline.schemas.wire.records import bytes_from_json
from stepline.testing import simulate_async
from stepline.tools.formats.decoding import DecodingIntake
from tests.formats.samples import MONEY, PROTOBUF, by_confluent, classes, logical, record
from tests.support.apps import app
from tests.support.handlers import echo

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
COUNT = record("Count", n="int")


def intake(**keys):
    return DecodingIntake("a", Agent(topics=["in"], handler=echo, **keys))


def on_kafka(value, key=None, headers=(), topic="in"):
    return Record(topic, 0, 0, 0, key, value, headers)


async def wait_for_a_signal(task):
    return [task.key, task.event, await task.wait_for_signal("go")]


async def take_the_next(task):
    return [task.event, await task.next_event(30)]


async def test_all_three_formats_on_one_topic(stage, registry):
    topic, at = stage.topic, datetime(2020, 4, 20, 18, 30, tzinfo=UTC)
    context = SerializationContext(topic, "value")
    price = record("Price", price=MONEY, at=logical("long", "timestamp-millis"), volume="long")
    data = {"price": Decimal("-36.98"), "at": at, "volume": 2**60 + 1}
    everything, second = classes(Source("PROTOBUF", PROTOBUF), "shop.Everything", "shop.Second")

    def subject(name):
        return {"subject.name.strategy": lambda *_: f"{topic}-{name}"}

    def as_protobuf(message):
        return ProtobufSerializer(type(message), registry, subject("proto"))(message, context)

    ticket = json.dumps(DRAFT_7 | {"title": "T", "properties": {"to": {"format": "email"}}})
    await stage.publish(
        by_confluent(registry, topic, price, data),
        by_confluent(registry, topic, COUNT, {"n": 25}, **subject("count")),
        as_protobuf(everything(big=2**60 + 1, at=at)),
        as_protobuf(second(n=0, a="x")),
        JSONSerializer(ticket, registry, conf=subject("json"))({"to": "nobody"}, context),
        {"plain": True},
        key=by_confluent(registry, topic, "string", "WTI", "key"),
    )
    await stage.run(app(handler=echo, filter="!has(event.price) || event.price < 0.0"))
    outcomes = list((await stage.outcomes(6)).values())
    assert {outcome["key"] for outcome in outcomes} == {"WTI"}
    first, count, whole, *others = (outcome["output"] for outcome in outcomes)
    assert first == {"price": -36.98, "at": "2020-04-20T18:30:00.000Z", "volume": 2**60 + 1}
    assert b'"price":-36.9800' in (await stage.records("outcomes"))[0].value
    assert (whole["big"], whole["snake_name"], whole["flag"]) == (2**60 + 1, "", False)
    assert whole["at"] == "2020-04-20T18:30:00.000000000Z"
    assert [count, *others] == [{"n": 25}, {"n": 0, "a": "x"}, {"to": "nobody"}, {"plain": True}]


async def test_references(registry):
    own = uuid.uuid4().hex
    context = SerializationContext(own, "value")

    def referring(kind, name, referred, text):
        registry.register_schema(f"{own}-{kind}", Schema(referred, kind))
        return Schema(text, kind, [SchemaReference(name, f"{own}-{kind}", 1)])

    order = record(f"Order{own}", lines={"type": "array", "items": "Count"})
    schema = referring("AVRO", "Count", json.dumps(COUNT), json.dumps(order))
    raw = AvroSerializer(registry, schema)({"lines": [{"n": 1}]}, context)
    assert (await intake().load(on_kafka(raw))).data == {"lines": [{"n": 1}]}

    imported = 'syntax = "proto3"; message Id { int32 n = 1; }'
    main = f'syntax = "proto3"; import "id.proto"; message M{own} {{ Id id = 1; }}'
    number = registry.register_schema(f"{own}-p", referring("PROTOBUF", "id.proto", imported, main))
    raw = b"\0" + number.to_bytes(4) + b"\0\x0a\x02\x08\x07"
    assert (await intake().load(on_kafka(raw))).data == {"id": {"n": 7}}

    main = json.dumps(DRAFT_7 | {"title": own, "properties": {"id": {"$ref": "id.json"}}})
    schema = referring("JSON", "id.json", json.dumps(DRAFT_7 | {"type": "integer"}), main)
    frame = b"\0" + registry.register_schema(f"{own}-j", schema).to_bytes(4)
    assert (await intake().load(on_kafka(frame + b'{"id": 7}'))).data == {"id": 7}
    with pytest.raises(BadEvent, match="at /id"):
        await intake().load(on_kafka(frame + b'{"id": "7"}'))


async def test_bad_records_keep_their_bytes_and_bad_events_their_json(stage, registry):
    good = by_confluent(registry, stage.topic, COUNT, {"n": 300})
    bad = [b"\0\x7f\xff\xff\xff2", b"\0\xff\xff\xff\xff2", good[:-1], good + b"x"]
    await stage.publish(*bad, good, key="k")
    await stage.run(app(handler=echo, event_schema={"properties": {"n": {"maximum": 9}}}))
    *letters, invalid = await stage.messages("dead-letters", 5)
    assert [letter["cause"] for letter in letters] == ["unknown_schema"] * 2 + ["undecodable"] * 2
    assert [bytes_from_json(letter["record"]["value"]) for letter in letters] == bad
    assert (invalid["cause"], invalid["record"]["value"]) == ("invalid_event", '{"n":300}')


@pytest.mark.long
async def test_an_outage_holds_only_new_schemas_and_a_waiting_task_needs_no_registry(
    stage, registry, front
):
    definition = app(handler=f"{__name__}:wait_for_a_signal")
    values = [by_confluent(registry, stage.topic, COUNT, {"n": n}) for n in range(20)]
    key = by_confluent(registry, stage.topic, "string", "first", "key")
    await stage.publish(values[0], key=key)
    worker = await stage.spawn(definition)
    await stage.lag_is_zero()
    (parked,) = await stage.messages("parked", 1)
    worker.signal(signal.SIGKILL)
    front.status, front.paths = 503, []
    await stage.publish(*values[1:], key="later")
    await stage.spawn(definition)
    await stage.held_up("HTTP 503")
    await stage.client.signal(parked["task_id"], "go", 1)
    assert (await stage.outcome())["output"] == ["first", {"n": 0}, 1]
    assert await stage.committed() == {0: 1}
    front.status = None
    await stage.lag_is_zero()
    assert len(await stage.messages("parked", 20)) == 20
    assert await stage.records("dead-letters") == []


@pytest.mark.long
async def test_an_emptied_redis_and_a_replay_know_decoded_events_again(
    own_redis, addresses, new_stage, registry
):
    stage = await new_stage(addresses | {"STEPLINE_REDIS": own_redis.url})
    definition = app(handler=f"{__name__}:wait_for_a_signal")
    key = by_confluent(registry, stage.topic, record("Key", id="long"), {"id": 7}, "key")
    await stage.publish(
        *(by_confluent(registry, stage.topic, COUNT, {"n": n}) for n in (1, 2)), key=key
    )
    worker = await stage.spawn(definition)
    await stage.lag_is_zero()
    worker.signal(signal.SIGKILL)
    await stage.redis.flushall()
    await stage.replay(definition, "--mode", "recover", "--from", "earliest")
    await stage.spawn(definition)
    for notice in await stage.messages("parked", 2):
        await stage.client.signal(notice["task_id"], "go", 0)
    outputs = [outcome["output"] for outcome in (await stage.outcomes(2)).values()]
    assert outputs == [['{"id":7}', {"n": n}, 0] for n in (1, 2)]


async def test_a_conversation_finds_the_later_events_of_a_decoded_key(stage, registry):
    key = by_confluent(registry, stage.topic, "long", 7, "key")
    await stage.publish(
        *(by_confluent(registry, stage.topic, COUNT, {"n": n}) for n in (1, 2)), key=key
    )
    await stage.run(app(handler=take_the_next))
    assert (await stage.outcome())["output"] == [{"n": 1}, {"n": 2}]


async def test_logins_ids_in_headers_and_a_wrong_path(registry, front, monkeypatch):
    raw = by_confluent(registry, uuid.uuid4().hex, COUNT, {"n": 25})
    front.guids[str(guid := uuid.uuid4())] = int.from_bytes(raw[1:5])
    in_header = on_kafka(raw[5:], headers=[("__value_schema_id", b"\1" + guid.bytes)])
    front.authorization = f"Basic {base64.b64encode(b'reader:p@ss-word').decode()}"
    with pytest.raises(
        RegistryUnavailable, match=r"HTTP 401\. Check STEPLINE_SCHEMA_REGISTRY_USER"
    ):
        await intake().load(in_header)
    monkeypatch.setenv("STEPLINE_SCHEMA_REGISTRY_USER", "reader")
    monkeypatch.setenv("STEPLINE_SCHEMA_REGISTRY_PASSWORD", "p@ss-word")
    assert (await intake().load(in_header)).data == {"n": 25}
    front.authorization = "Bearer registry-token"
    monkeypatch.setenv("STEPLINE_SCHEMA_REGISTRY_TOKEN", "registry-token")
    reader, front.paths = intake(), []
    assert [(await reader.load(on_kafka(raw))).data for _ in range(3)] == [{"n": 25}] * 3
    assert len(front.paths) == 1
    monkeypatch.setenv("STEPLINE_SCHEMA_REGISTRY", registry.url.removesuffix("/apis/ccompat/v6"))
    with pytest.raises(RegistryUnavailable, match="Check the path"):
        await intake().load(on_kafka(raw))


async def test_a_registry_changes_neither_a_binary_key_nor_the_id_of_framed_json(
    registry, monkeypatch
):
    own = uuid.uuid4().hex
    raw = JSONSerializer(json.dumps(DRAFT_7 | {"title": own}), registry)(
        {}, SerializationContext(own, "value")
    )
    records = [on_kafka(raw, number.to_bytes(8), topic=own) for number in (7, 2**24)]
    with_one = [(await intake().load(each)).task_id for each in records]
    monkeypatch.delenv("STEPLINE_SCHEMA_REGISTRY")
    assert [(await intake().load(each)).task_id for each in records] == with_one


@pytest.mark.parametrize(
    "framed",
    [
        on_kafka(b"\0\0\0\0\x012"),
        on_kafka(b"\0\0\0\0\x01\n[1,2]"),
        on_kafka(b"\0\0\0\0\x01"),
        on_kafka(b"2", headers=[("__value_schema_id", b"\1" + bytes(16))]),
    ],
)
async def test_without_a_registry_framed_bytes_are_not_guessed_at(framed):
    with pytest.raises(BadEvent, match="Set STEPLINE_SCHEMA_REGISTRY"):
        await intake().load(framed)


async def test_nor_is_a_value_whose_key_has_a_schema_file(tmp_path):
    (key := tmp_path / "key.avsc").write_text('"long"')
    framed = on_kafka(b"2", b"2", [("__value_schema_id", b"\1" + bytes(16))])
    with pytest.raises(BadEvent, match="Set STEPLINE_SCHEMA_REGISTRY"):
        await intake(key_schema=key).load(framed)


async def test_a_key_keeps_its_order_when_its_schema_changes(stage, registry, front):
    schemas = [record("Key", id="long") | {"doc": f"{stage.topic} {n}"} for n in (1, 2)]
    keys = [by_confluent(registry, stage.topic, each, {"id": 7}, "key") for each in schemas]
    front.slow = f"/schemas/ids/{int.from_bytes(keys[0][1:5])}"
    await stage.publish(0, 1, key=keys.__getitem__)
    await stage.run(app(handler=echo))
    assert [outcome["output"] for outcome in await stage.messages("outcomes", 2)] == [0, 1]


async def test_a_schema_file_and_a_decoder(tmp_path):
    (schema := tmp_path / "link.avsc").write_text(json.dumps(record("L", next=["null", "L"])))
    (key := tmp_path / "key.avsc").write_text('"long"')
    linked = intake(value_schema=schema, key_schema=key, max_event_bytes=1000)
    event = await linked.load(on_kafka(b"\2\0", b"2"))
    assert (event.data, event.record.key) == ({"next": {"next": None}}, b"25")
    for depth, limit in ((64, "nests deeper than 64"), (120, "raise max_event_bytes")):
        with pytest.raises(BadEvent, match=limit):
            await linked.load(on_kafka(b"\2" * depth + b"\0"))

    def decoder(value, headers):
        if value == b"wait":
            raise Unavailable("the key service is down")
        return {"price": Decimal(value.decode()), "by": headers["by"].decode()}

    event = await intake(decoder=decoder).load(on_kafka(b"1.10", headers=[("by", b"us")]))
    assert event.record.value == b'{"price":1.10,"by":"us"}'
    with pytest.raises(BadEvent, match="The decoder raised"):
        await intake(decoder=decoder).load(on_kafka(b"?"))
    with pytest.raises(RegistryUnavailable, match="the key service"):
        await intake(decoder=decoder).load(on_kafka(b"wait"))

    definition = App.model_validate(app(handler=echo, value_schema=schema))
    for given in (b"\0", {"next": None}):
        assert (await simulate_async(definition, given)).output == {"next": None}


async def test_try_and_doctor(stage, registry):
    raw = by_confluent(registry, stage.topic, COUNT, {"n": 25})
    (stage.folder / "record.bin").write_bytes(raw)
    file = stage.app_file(app(handler="tests.support.handlers:echo"))
    assert 'completed: {"n":25}' in (await stage.cli("try", file, "record.bin", "--raw"))[
        1
    ].replace(": 25", ":25")
    await stage.publish(raw)
    _, said, _ = await stage.cli("doctor", file)
    assert "registry" in said
    assert "dead letter" not in said
    _, said, _ = await stage.cli("doctor", file, STEPLINE_SCHEMA_REGISTRY="")
    assert "Set STEPLINE_SCHEMA_REGISTRY" in said
