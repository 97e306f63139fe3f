"""Between bytes and JSON data, with no server."""

import io
import struct
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache

import fastavro
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepline.schemas.errors import ShapeError
from stepline.schemas.formats import Source, compiled, from_file, scalars
from stepline.schemas.support import Shape, exact_json
from tests.formats.samples import AVRO, MONEY, PROTOBUF, avro, logical, record


@cache
def protobuf():
    return compiled(Source("PROTOBUF", PROTOBUF))


def written(schema, datum):
    fastavro.schemaless_writer(stream := io.BytesIO(), schema, datum)
    return stream.getvalue()


def events(fraction):
    sides, text = st.sampled_from(["BUY", "SELL"]), st.text(max_size=5)
    return st.fixed_dictionaries(
        {
            "snake_name": text,
            "big": st.integers(-(2**63), 2**63 - 1),
            "small": st.floats(width=32).map(scalars.FLOAT.read),
            "wide": st.floats().map(scalars.DOUBLE.read),
            "flag": st.booleans(),
            "raw": st.binary(max_size=5).map(scalars.BYTES.read),
            "price": st.decimals(-(10**20), 10**20, places=4).map(lambda d: scalars.spelled(d + 0)),
            "at": st.datetimes().map(lambda at: f"{at.isoformat('T', 'microseconds')}{fraction}Z"),
            "day": st.dates().map(str),
            "side": sides,
            "lines": st.lists(st.fixed_dictionaries({"sku": text, "side": sides}), max_size=2),
            "counts": st.dictionaries(text, st.integers(-9, 9), max_size=2),
        }
    )


def same(one, other):
    assert one == other
    assert repr(one["price"]) == repr(other["price"])


@given(events(""))
def test_avro_makes_the_round_trip(event):
    codec = avro(AVRO)
    same(codec.decode(raw := codec.encode(event)), event)
    theirs = fastavro.schemaless_reader(io.BytesIO(raw), AVRO)
    assert theirs["price"] == Decimal(repr(event["price"]))
    assert theirs["at"] == datetime.fromisoformat(event["at"])
    same(codec.decode(written(AVRO, theirs)), event)


@given(events("007"))
def test_protobuf_makes_the_round_trip(event):
    same(protobuf().decode(protobuf().encode(event)), event)


@given(events(""))
def test_json_makes_the_round_trip(event):
    codec = compiled(Source("JSON", '{"type": "object"}'))
    same(codec.decode(codec.encode(event)), event)


@given(st.binary(max_size=40))
def test_any_bytes_give_json_or_a_value_error(raw):
    for codec in (avro(AVRO), protobuf()):
        try:
            data = codec.decode(raw)
        except ValueError:
            continue
        assert exact_json.loads(exact_json.dumps(data)) == data


@pytest.mark.parametrize(
    ("schema", "datum", "expected"),
    [
        (MONEY, Decimal("-36.98"), "-36.9800"),
        (MONEY, Decimal("12345678901234567890123.4567"), "12345678901234567890123.4567"),
        (logical("bytes", "decimal", precision=9, scale=8), Decimal(0), "0.00000000"),
        (logical("fixed", "decimal", name="F", size=4, precision=5), Decimal(-7), "-7"),
        ("long", 2**63 - 1, "9223372036854775807"),
        ("float", 0.1, "0.1"),
        ("double", float("nan"), '"NaN"'),
        (["null", "double"], float("-inf"), '"-Infinity"'),
        ("bytes", b"\xff", '"/w=="'),
        (logical("long", "timestamp-millis"), -1, '"1969-12-31T23:59:59.999Z"'),
        (logical("long", "timestamp-nanos"), 1, '"1970-01-01T00:00:00.000000001Z"'),
        (logical("long", "timestamp-millis"), 2**63 - 1, '"+292278994-08-17T07:12:55.807Z"'),
        (logical("long", "local-timestamp-micros"), 0, '"1970-01-01T00:00:00.000000"'),
        (logical("int", "time-millis"), 3_600_001, '"01:00:00.001"'),
        (logical("long", "of-our-own"), 5, "5"),
        ({"type": "int", "connect.name": "io.debezium.time.Date"}, 18372, '"2020-04-20"'),
        (["string", record("A", a="int"), record("B", b="float")], ("B", {"b": 0.1}), '{"b":0.1}'),
    ],
)
def test_the_json_form_of_avro(schema, datum, expected):
    codec, raw = avro(schema), written(schema, datum)
    assert exact_json.dumps(codec.decode(raw)).decode() == expected
    assert codec.encode(exact_json.loads(expected)) == raw


def test_fastavro_still_gives_other_code_its_own_types():
    avro(schema := logical("long", "timestamp-millis"))
    assert fastavro.schemaless_reader(io.BytesIO(b"\0"), schema) == datetime(1970, 1, 1, tzinfo=UTC)


def test_protobuf_keeps_zeros_names_and_numbers():
    zeros = {"snake_name": "", "big": 0, "small": 0, "wide": 0, "flag": False, "raw": ""}
    assert protobuf().decode(b"") == zeros | {"side": "BUY", "lines": [], "counts": {}}
    assert protobuf().decode(b"\x1d" + struct.pack("<f", 0.1))["small"] == 0.1
    second = protobuf().named("Second")
    assert second.decode(second.encode({"n": 2**64 - 1, "b": ""})) == {"n": 2**64 - 1, "b": ""}


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ({"big": 2**63}, "/big"),
        ({"big": True}, "/big"),
        ({"small": 1e39}, "/small"),
        ({"price": "much"}, "/price"),
        ({"at": "2026-01-31T09:00:00"}, "/at"),
        ({"at": "2026-01-31T99:00:00Z"}, "/at"),
        ({"day": 20200420}, "/day"),
        ({"day": "2026-02-30"}, "/day"),
        ({"lines": [{"sku": "a", "side": "HOLD"}]}, "/lines/0/side"),
        ({"counts": {"a": "1"}}, "/counts/a"),
        ({"snakeName": ""}, "/snakeName"),
    ],
)
def test_data_that_breaks_a_schema_says_where(change, place):
    event = protobuf().decode(b"") | {"price": 1, "at": "2026-01-31T09:00:00+01:00"}
    for codec in (avro(AVRO), protobuf()):
        assert codec.decode(codec.encode(event))["at"].startswith("2026-01-31T08:00:00.000")
        Shape(codec.json_schema).parse(event | {"day": "2026-01-31"})
        with pytest.raises(ShapeError, match=f"^at {place}: "):
            codec.encode(event | change)


def test_no_digit_and_no_choice_is_dropped_in_silence():
    with pytest.raises(ShapeError, match="4 of them after the point"):
        avro(MONEY).encode(1.23456)
    with pytest.raises(ShapeError, match="only one of a, b"):
        protobuf().named("shop.Second").encode({"a": "", "b": ""})


def test_a_few_bytes_cannot_hold_a_worker_up_or_kill_it():
    with pytest.raises(ValueError, match="nests too deeply"):
        avro(record("Link", next=["null", "Link"])).decode(b"\2" * 1_000_000)
    with pytest.raises(ValueError, match="does not fit"):
        avro({"type": "array", "items": "null"}).decode(written("long", 2**62))
    fields = "".join(f"int32 f{n} = {n};" for n in range(1, 51))
    wide = f'syntax = "proto3"; message All {{ repeated W w = 1; }} message W {{ {fields} }}'
    with pytest.raises(ValueError, match="too large"):
        compiled(Source("PROTOBUF", wide)).decode(b"\x0a\0" * 11_000)
    with pytest.raises(ValueError, match="ends too soon"):
        avro({"type": "array", "items": "int"}).decode(written("long", 2**62))
    with pytest.raises(ValueError, match="1 bytes are left over"):
        avro("int").decode(b"22")


def test_files_with_imports_and_references(tmp_path):
    (tmp_path / "common").mkdir()
    (tmp_path / "common/id.proto").write_text('syntax = "proto3"; message Id { int32 n = 1; }')
    (tmp_path / "a.proto").write_text(
        '\ufeffsyntax = "proto3"; import "common/id.proto"; import "confluent/type/decimal.proto";'
        'import "google/protobuf/duration.proto"; import "google/protobuf/wrappers.proto";'
        "message A { map<int32, Id> ids = 1; confluent.type.Decimal d = 2;"
        " google.protobuf.Duration took = 3; google.protobuf.Int64Value n = 4; }"
    )
    codec, text = (
        from_file("a.proto", tmp_path),
        b'{"ids":{"7":{"n":0}},"d":1.50,"took":"-PT1.5S","n":0}',
    )
    assert exact_json.dumps(codec.decode(codec.encode(exact_json.loads(text)))) == text
    with pytest.raises(ValueError, match="no message 'B'; the schema has: A"):
        from_file("a.proto#B", tmp_path)
    (tmp_path / "b.json").write_text('{"properties": {"id": {"$ref": "common/id.json"}}}')
    (tmp_path / "common/id.json").write_text('{"type": "integer"}')
    with pytest.raises(ShapeError, match="at /id"):
        from_file("b.json", tmp_path).encode({"id": "7"})


@pytest.mark.parametrize(
    ("schema", "raw"),
    [
        ({"type": "enum", "name": "E", "symbols": ["A", "B"]}, b"\1"),
        (["int", "null"], b"\1"),
        ("int", written("long", 2**31)),
        ("long", b"\xff" * 12 + b"\1"),
        ("boolean", b"\2"),
    ],
)
def test_damaged_avro_is_no_plausible_value(schema, raw):
    with pytest.raises(ValueError, match="does not fit"):
        avro(schema).decode(raw)


def test_protobuf_is_not_read_as_another_type_or_message():
    with pytest.raises(ValueError, match="wide has another type"):
        protobuf().decode(b"\x20\5")
    line = protobuf().named("Everything.Line")
    assert [protobuf().selected(index)[0] for index in (b"\4\0\0", b"\4\0\2")] == [line, line]
    text = 'syntax = "proto2"; message O { map<int32, int32> m = 1; message A {} message B {}'
    codec = compiled(Source("PROTOBUF", text + " enum E { X = 0; } optional E e = 2; }"))
    assert codec.decode(b"\x10\7") == {"e": 7, "m": {}}
    with pytest.raises(ValueError, match=r"it may be O\.A or O\.B"):
        codec.selected(b"\4\0\2")


def test_avro_defaults_and_unions_of_numbers():
    inner = record("Inner", raw="bytes")
    stated = [("double", 0), ("float", "NaN"), (MONEY, "\u0001"), (inner, {"raw": "\u00ff"})]
    fields = [{"name": f"f{n}", "type": t, "default": d} for n, (t, d) in enumerate(stated)]
    codec = avro({"type": "record", "name": "R", "fields": fields})
    assert list(codec.decode(codec.encode({})).values()) == [0, "NaN", 0.0001, {"raw": "/w=="}]
    codec = avro(["float", "double", "long"])
    assert [codec.decode(codec.encode(n)) for n in (1234567.891, 2**60 + 1)] == [
        1234567.891,
        2**60 + 1,
    ]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b'{"type": "bytes", "logicalType": "decimal", "precision": "9"}', "whole numbers"),
        (
            b'{"type": "RECORD", "fields": [{"name": "a", "type": "double"}]}',
            "the type 'RECORD' is not one of Avro's, [a-z ]+$",
        ),
        ('"int"'.encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_bad_schema_file_is_named(tmp_path, content, problem):
    (tmp_path / "a.avsc").write_bytes(content)
    with pytest.raises(ValueError, match=rf"^a\.avsc.*{problem}"):
        from_file("a.avsc", tmp_path)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("strng", "the type 'strng' is not one of Avro's"),
        ({"type": "long."}, "the type 'long.' is not one of Avro's"),
        ({"type": "RECORD", "name": "A", "fields": []}, "the type 'RECORD' is not one of Avro's"),
        ({"type": {"type": "string"}}, "a type must be a name"),
        (None, "a type must be a name"),
    ],
)
def test_a_mistaken_avro_type_is_named(kind, words):
    with pytest.raises(ValueError, match=words):
        avro(record("R", field=kind))
