"""Change events in the shape that Debezium's connectors for Postgres and MySQL document."""

import json

import pytest

from stepline.schemas.errors import BadEvent
from tests.formats.samples import by_confluent, record
from tests.formats.test_reading import intake, on_kafka
from tests.support.apps import app
from tests.support.handlers import echo

ROW = {"id": 7, "total": "8Y4=", "day": 18372, "at": 1_587_407_400_000_001}
DECIMAL = {"name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
COLUMNS = [
    {"field": "total", "type": "bytes", **DECIMAL},
    {"field": "day", "type": "int32", "name": "io.debezium.time.Date"},
    {"field": "at", "type": "int64", "name": "io.debezium.time.MicroTimestamp"},
]
SCHEMA = {"fields": [{"field": side, "fields": COLUMNS} for side in ("before", "after")]}


def change(op="c", before=None, after=ROW, sent_at=1, **source):
    where = {"connector": "postgresql", "name": "shop", "table": "orders", "ts_ms": 5, "lsn": 9}
    varies = {"version": f"3.{sent_at}", "sequence": f'["{sent_at}","9"]'}
    source = where | varies | source
    return {"before": before, "after": after, "source": source, "op": op, "ts_ms": sent_at}


async def load(value, key=None):
    key = json.dumps({"id": 7} if key is None else key).encode()
    return await intake(debezium=True).load(on_kafka(json.dumps(value).encode(), key))


async def test_an_envelope_gives_the_columns_their_types():
    key = {"schema": {}, "payload": {"id": 7}}
    event = await load({"schema": SCHEMA, "payload": change()}, key)
    row = {"id": 7, "total": -36.98, "day": "2020-04-20", "at": "2020-04-20T18:30:00.000001"}
    assert (event.record.key, event.data["op"], event.data["after"]) == (b"7", "c", row)
    assert await load({"schema": None, "payload": None}) is None
    assert (await load(change(), {"shop": "n", "id": 7})).record.key == b'{"shop":"n","id":7}'


async def test_only_the_same_change_has_the_same_id():
    async def ids(*changes):
        return len({(await load(each)).id for each in changes})

    assert await ids(change(), change(sent_at=2)) == 1
    assert await ids(change("r"), change("r", sent_at=2, lsn=10, ts_ms=6)) == 1
    assert await ids(change("u"), change("u", lsn=10), change("d"), change("u", after={})) == 4
    assert await ids(*(change(file="bin.1", pos=4, row=row) for row in (0, 1))) == 2
    with pytest.raises(BadEvent, match="flattened rows"):
        await load(ROW)


async def test_a_restarted_connector_makes_no_second_task_and_a_delete_is_one(stage):
    changes = [change(), change(sent_at=2), change("d", ROW, None, lsn=10), None]
    await stage.publish(*changes, key='{"id": 7}')
    await stage.run(app(handler=echo, debezium=True))
    await stage.lag_is_zero()
    seen = [
        (o["key"], o["output"]["op"], o["output"]["before"])
        for o in await stage.messages("outcomes")
    ]
    assert seen == [("7", "c", None), ("7", "d", ROW)]
    assert await stage.records("dead-letters") == []


async def test_in_avro(stage, registry):
    amount = record("Variable", scale="int", value="bytes")
    row = record("Row", amount=amount | {"connect.name": "io.debezium.data.VariableScaleDecimal"})
    sides = {"before": ["null", row], "after": ["null", "Row"]}
    envelope = record("Envelope", **sides, source=record("Source", lsn="long"), op="string")
    after = {"amount": {"scale": 2, "value": b"\xf1\x8e"}}
    data = {"before": None, "after": after, "source": {"lsn": 9}, "op": "c"}
    key = by_confluent(registry, stage.topic, record("Key", id="string"), {"id": "A-1"}, "key")
    value = by_confluent(registry, stage.topic, envelope, data)
    event = await intake(debezium=True).load(on_kafka(value, key, topic=stage.topic))
    assert (event.record.key, event.data["after"]) == (b"A-1", {"amount": -36.98})
