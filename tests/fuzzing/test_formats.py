"""Schemas, and the records that they describe."""

import json
import uuid
from functools import cache

import pytest

from stepline import Agent
from stepline.schemas.errors import BadEvent, RegistryUnavailable, ShapeError
from stepline.schemas.formats import Source, compiled
from stepline.schemas.support import exact_json
from stepline.schemas.wire import Record, framing
from stepline.tools.formats.decoding import DecodingIntake
from stepline.tools.formats.registry import VARIABLE, Registry
from tests.formats.samples import AVRO, PROTOBUF, avro, logical, record
from tests.fuzzing.dice import examples

EVENT = {
    **{"snake_name": "a", "big": 2**40, "small": 0.5, "wide": 0.1, "flag": True, "raw": "/w=="},
    **{"price": 1.25, "at": "2026-01-31T09:00:00.5+01:00", "day": "2026-01-31", "side": "SELL"},
    **{"lines": [{"sku": "x", "side": "BUY"}], "counts": {"a": 1}},
}
SCALED = record("Scaled", scale="int", value="bytes")
RARE_AVRO = record(
    id=logical("fixed", "uuid", name="Id", size=16),
    cents=logical("fixed", "decimal", name="Cents", size=2, precision=4, scale=2),
    scaled=SCALED | {"connect.name": "io.debezium.data.VariableScaleDecimal"},
    time=logical("int", "time-millis"),
    either=["null", "float", "long", {"type": "array", "items": "R"}],
)
RARE_AVRO["fields"] += [
    {"name": "raw", "type": "bytes", "default": "ÿ"},
    {"name": "rates", "type": {"type": "map", "values": "double"}, "default": {"a": 1}},
    {"name": "inner", "type": record("Inner", n=["int", "null"]), "default": {"n": 1}},
]
RARE = {"id": str(uuid.UUID(int=1)), "cents": 1.25, "scaled": 0.125, "time": "09:00", "either": 1}
RARE_PROTOBUF = """syntax = "proto2";
import "google/protobuf/duration.proto"; import "google/protobuf/struct.proto";
import "google/protobuf/wrappers.proto"; import "confluent/type/decimal.proto";
message Rare {
  enum Side { BUY = 0; }
  required uint32 n = 1; optional google.protobuf.Duration wait = 2;
  optional google.protobuf.Struct free = 3; optional google.protobuf.FloatValue maybe = 4;
  optional confluent.type.Decimal price = 5; map<int64, Rare> by_number = 6;
  map<bool, Side> by_flag = 7; oneof choice { Side side = 8; bytes raw = 9; }
}"""
RARE_MESSAGE = {
    **{"n": 1, "wait": "-P1DT2.5S", "free": {"a": [1, None, "b"]}, "maybe": 0.5, "price": 1.25},
    **{"by_number": {"-7": {"n": 2, "raw": "AA=="}}, "by_flag": {"true": "BUY"}, "side": "BUY"},
}
JSON_SCHEMA = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "required": ["big"],
    "properties": {
        "big": {"type": "integer", "minimum": 0},
        "price": {"type": "number", "multipleOf": 0.25},
        "day": {"type": "string", "format": "date", "pattern": "^[0-9]+"},
        "side": {"$ref": "#/definitions/side"},
        "lines": {"type": "array", "items": {"anyOf": [{"$ref": "#/definitions/side"}, {}]}},
    },
    "definitions": {"side": {"enum": ["BUY", "SELL"]}},
}
SAMPLES = {
    "avro": ("AVRO", json.dumps(AVRO), EVENT),
    "rare avro": ("AVRO", json.dumps(RARE_AVRO), RARE),
    "protobuf": ("PROTOBUF", PROTOBUF, EVENT),
    "rare protobuf": ("PROTOBUF", RARE_PROTOBUF, RARE_MESSAGE),
    "json": ("JSON", json.dumps(JSON_SCHEMA), EVENT),
}


@cache
def codec_of(sample):
    return compiled(Source(*SAMPLES[sample][:2]))


def assert_is_json(data):
    assert exact_json.loads(exact_json.dumps(data)) == data


@pytest.mark.parametrize("sample", SAMPLES)
def test_decoding(sample):
    codec = codec_of(sample)
    valid = codec.encode(SAMPLES[sample][2])
    for dice in examples(200):
        with dice, dice.allowing(ValueError):
            assert_is_json(codec.decode(dice.bytes(valid)))


@pytest.mark.parametrize("sample", SAMPLES)
def test_what_is_encoded_can_be_decoded_and_then_stays_the_same(sample):
    codec = codec_of(sample)
    for dice in examples(200):
        with dice:
            raw = None
            with dice.allowing(ShapeError):
                raw = codec.encode(dice.data(SAMPLES[sample][2]))
            if raw is not None:
                data = codec.decode(raw)
                assert codec.decode(codec.encode(data)) == data


@pytest.mark.parametrize("sample", ["avro", "rare avro", "json"])
def test_a_schema_is_refused_or_can_be_used(sample):
    kind, text, event = SAMPLES[sample]
    valid = codec_of(sample).encode(event)
    for dice in examples(60):
        with dice:
            codec = None
            with dice.allowing(ValueError):
                codec = compiled(Source(kind, dice.json(json.loads(text)).decode(errors="replace")))
            if codec:
                assert_is_json(codec.json_schema)
                with dice.allowing(ShapeError):
                    codec.encode(event)
                with dice.allowing(ValueError):
                    assert_is_json(codec.decode(valid))


def test_a_schema_id_comes_back_from_its_frame_or_header():
    for dice in examples(100):
        with dice:
            number, guid, rest = dice.getrandbits(32), dice.randbytes(16), dice.bytes(b"data")
            for header, value, found in [
                (None, framing.framed(number, rest), number),
                (framing.framed(number, b""), rest, number),
                (b"\1" + guid, rest, uuid.UUID(bytes=guid)),
            ]:
                given = Record("t", 0, 0, value=value, headers=[("__value_schema_id", header)])
                assert framing.split(given, "value") == (found, rest)


async def test_framed_records(monkeypatch):
    codecs = dict(enumerate([*map(codec_of, ("avro", "protobuf", "json")), avro("string")], 1))

    async def by_id(_, schema_id):
        return codecs.get(schema_id)

    async def has(*_):
        return True

    monkeypatch.setenv(VARIABLE, "http://127.0.0.1")
    monkeypatch.setattr(Registry, "by_id", by_id)
    monkeypatch.setattr(Registry, "has", has)
    intake = DecodingIntake("a", Agent(topics=["t"], instructions="x", model="openai:m"))
    values = [framing.framed(n, codecs[n].selector + codecs[n].encode(EVENT)) for n in (1, 2, 3)]
    for dice in examples(300):
        with dice, dice.allowing(BadEvent):
            key, value, headers = dice.bytes(b"k", b"\0\0\0\0\4\2k"), dice.bytes(*values), []
            if dice.random() < 0.4:
                headers, value = [("__value_schema_id", dice.bytes(value[:5]))], value[5:]
            if dice.random() < 0.2:
                headers += [("__key_schema_id", dice.bytes(b"\0\0\0\0\4", b"\1" * 17))]
            assert_is_json((await intake.load(Record("t", 0, 0, 0, key, value, headers))).data)


async def test_replies_of_a_registry(monkeypatch):
    side = {"schema": json.dumps({"type": "enum", "name": "Side", "symbols": ["BUY"]})}
    references = [{"name": "Side", "subject": "side", "version": 1}]
    main = {"schema": '["null", "Side"]', "schemaType": "AVRO", "references": references}
    main |= {"id": 1, "version": 1}

    async def ask(_, path, body=None):
        reply = dice.data(side if path.startswith("subjects/side") else main)
        return reply if isinstance(reply, dict | list) else None

    monkeypatch.setattr(Registry, "_ask", ask)
    registry = Registry("http://127.0.0.1")
    for dice in examples(100):
        with dice, dice.allowing(ValueError, RegistryUnavailable):
            if latest := await registry.latest("t-value"):
                assert framing.framed(latest[0], b"")


async def test_debezium_changes():
    def column(name, kind, **more):
        return {"field": name, "name": kind, **more}

    columns = [
        column("day", "io.debezium.time.Date"),
        column("at", "io.debezium.time.MicroTimestamp"),
        column("price", "org.apache.kafka.connect.data.Decimal", parameters={"scale": "2"}),
        column("rate", "io.debezium.data.VariableScaleDecimal"),
        column("times", "", items={"name": "io.debezium.time.Time"}),
    ]
    row = {"day": 1, "at": 2, "price": "AQ==", "rate": {"scale": 1, "value": "AQ=="}, "times": [3]}
    change = {"op": "u", "after": row, "source": {"table": "t", "lsn": 1}, "ts_ms": 1}
    value = {"schema": {"fields": [{"field": "after", "fields": columns}]}, "payload": change}
    keys = [{"id": 1}, {"schema": {"fields": columns[:1]}, "payload": {"day": 1}}]
    agent = Agent(topics=["t"], instructions="x", model="openai:m", debezium=True)
    intake = DecodingIntake("a", agent)
    for dice in examples(300):
        with dice, dice.allowing(BadEvent):
            given = Record("t", 0, 0, 0, dice.json(*keys), dice.json(value, value, change))
            if event := await intake.load(given):
                assert_is_json(event.data)
