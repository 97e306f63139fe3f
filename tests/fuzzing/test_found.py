"""An example of each fault that fuzzing has found, since the quick runs need not meet them."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from stepline import SteplineError
from stepline.agents.models import openai_chat
from stepline.agents.models.routes import read_turn
from stepline.consumers.recovery import keys, rebuilding
from stepline.producers.kafka import archive, tuning
from stepline.schemas.definitions.openapi.operations import FORM
from stepline.schemas.errors import (
    Altered,
    BadEvent,
    BrokenContract,
    Damaged,
    RegistryUnavailable,
    ShapeError,
    Uncertain,
)
from stepline.schemas.formats import Source, compiled, debezium
from stepline.schemas.wire import Record
from stepline.tools.downstream.transport import Reply
from stepline.tools.formats.registry import Registry
from tests.formats.samples import avro, logical, record
from tests.fuzzing.test_openapi import PET, check_reply, sample, tools_of
from tests.fuzzing.test_stored import reader_of
from tests.fuzzing.test_webhooks import deliver, route, signed


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        (["null", ["int"]], "cannot hold a union"),
        ({"type": "record", "name": "R", "fields": [{"name": 1, "type": "int"}]}, "must be text"),
        ({"type": "record", "name": "R"}, "list of fields"),
        ({"type": "enum", "name": "E", "symbols": "AB"}, "list of symbols"),
        ({"type": "fixed", "name": "F", "size": "4"}, "whole number"),
        (logical("fixed", "decimal", name="F", size=2**31, precision=4), "at most 1000"),
        (logical("bytes", "decimal", scale=2**31, precision=4), "at most 1000"),
    ],
)
def test_a_malformed_avro_schema_is_refused(schema, problem):
    with pytest.raises(ValueError, match=problem):
        avro(schema)


def test_what_an_avro_schema_cannot_write_is_a_misfit():
    with pytest.raises(ShapeError, match="that 1 bytes can hold"):
        avro(logical("fixed", "decimal", name="F", size=1, precision=9)).encode(300)
    schema = record(raw="bytes")
    schema["fields"][0]["default"] = 1
    with pytest.raises(ShapeError, match="default"):
        avro(schema).encode({})
    with pytest.raises(ShapeError, match="surrogate"):
        avro("string").encode("\ud83d")


def test_a_json_schema_is_an_object_or_true_or_false():
    for text in ("1.5", '{"$schema": []}'):
        with pytest.raises(ValueError, match="not a valid JSON Schema"):
            compiled(Source("JSON", text))
    assert [compiled(Source("JSON", t)).json_schema for t in ("true", "false")] == [{}, {"not": {}}]


def test_a_change_with_an_absurd_scale_is_a_bad_event():
    schema = {"name": "io.debezium.data.VariableScaleDecimal"}
    with pytest.raises(BadEvent):
        debezium.payload({"schema": schema, "payload": {"scale": 10**30, "value": "AQ=="}})


@pytest.mark.parametrize(
    ("more", "error"), [({"references": ["a"], "id": 1}, ValueError), ({}, RegistryUnavailable)]
)
async def test_a_registry_gives_a_malformed_reply(monkeypatch, more, error):
    async def ask(*_):
        return {"schema": '"int"'} | more

    monkeypatch.setattr(Registry, "_ask", ask)
    with pytest.raises(error):
        await Registry("http://127.0.0.1").latest("t-value")


async def test_a_delivery_whose_id_is_not_utf_8_is_refused():
    headers = signed("github", b"{}") | {"x-github-delivery": "\udcff"}
    assert await deliver(route("github"), headers, b"{}") == (422, [])


@pytest.mark.parametrize("rule", [1.5, {"style": {}}, {"contentType": 1}])
def test_a_malformed_encoding_is_refused_when_the_app_loads(tmp_path, rule):
    given = sample(FORM)
    given["paths"]["/pets/{id}"]["post"]["requestBody"]["content"][FORM]["encoding"]["age"] = rule
    with pytest.raises(ValidationError, match=r"well-formed|encoding of 'age'"):
        tools_of(tmp_path / "api.json", json.dumps(given).encode())


def test_a_null_in_an_encoding_counts_as_left_out(tmp_path):
    given = sample(FORM)
    content = given["paths"]["/pets/{id}"]["post"]["requestBody"]["content"]
    content[FORM]["encoding"]["age"] = {"style": None}
    assert len(tools_of(tmp_path / "api.json", json.dumps(given).encode())) == 1


def test_a_malformed_schema_of_a_reply_confirms_nothing(tmp_path):
    given = json.loads(json.dumps(sample(FORM)))
    given["components"]["schemas"]["Pet"]["discriminator"]["mapping"] = "cat"
    (tool,) = tools_of(tmp_path / "api.json", json.dumps(given).encode())
    with pytest.raises(BrokenContract):
        check_reply(tool, PET)


def test_a_keyword_with_an_invalid_value_is_left_out(tmp_path):
    given = json.loads(json.dumps(sample(FORM)))
    given["components"]["schemas"]["Pet"] |= {"type": [], "minLength": -1, "multipleOf": 0}
    (tool,) = tools_of(tmp_path / "api.json", json.dumps(given).encode())
    check_reply(tool, PET)


def turn_of(message, **usage):
    reply = {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}
    return read_turn(openai_chat, Reply(200, {}, json.dumps(reply).encode()))


def test_a_models_reply_with_wrong_types_or_counts():
    with pytest.raises(Uncertain):
        turn_of({"refusal": -1})
    with pytest.raises(Uncertain):
        turn_of({"content": "Hi"}, prompt_tokens=10**400)
    assert set(turn_of({"content": "Hi"}, prompt_tokens=-9).usage.values()) == {0}
    (call,) = turn_of({"tool_calls": [{"id": 7, "function": {"name": "f"}}]}).calls
    assert call.id == "call_at_1"


@pytest.mark.parametrize("digits", [20, 5000])
def test_a_kafka_option_is_too_large(monkeypatch, digits):
    monkeypatch.setenv("STEPLINE_KAFKA_OPTIONS", f"linger_ms={'9' * digits}")
    with pytest.raises(SteplineError, match="up to 2147483647"):
        tuning.for_client("producer", "127.0.0.1:1", {})


def test_a_piece_with_damaged_headers():
    headers = [("stepline-journal", b"4 1 x"), ("stepline-subject", b"abc")]
    with pytest.raises(Damaged, match="t:1:2"):
        archive.Piece.of(Record("t", 1, 2, headers=headers))
    with pytest.raises(Altered):
        archive.label_of(Record("t", 1, 2, headers=headers))


@pytest.mark.parametrize("value", [b",", b"{}", b'{"version": 4, "at": 1, "ends": "t:0"}'])
async def test_a_damaged_erasure_stops_a_rebuild_and_is_named(value):
    store = SimpleNamespace(vault=SimpleNamespace(namespace=""))
    with pytest.raises(Damaged, match=r"'erasure:abc' of stepline\.keys"):
        await keys.restore(store, reader_of(Record("t", 0, 0, key=b"erasure:abc", value=value)))


@pytest.mark.parametrize("value", [b",", b"[]", b'{"version": 3, "kind": "pause"}'])
async def test_a_damaged_order_is_counted_as_unreadable(value):
    async def open_message(message):
        return message

    run = object.__new__(rebuilding._Rebuild)
    run._vault, run._counts = SimpleNamespace(open_message=open_message), Counter()
    await run._read_order(Record("t", 0, 0, key=archive.ORDERS_KEY, value=value))
    assert run._counts == {"unreadable": 1}
