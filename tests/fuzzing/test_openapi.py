"""OpenAPI documents, the requests that are built from them, and the replies that they describe."""

import json
from urllib.parse import parse_qsl, quote, unquote

import pytest
from pydantic import ValidationError

from stepline.schemas.definitions import Contract
from stepline.schemas.definitions.openapi.imports import Import
from stepline.schemas.definitions.openapi.operations import FORM, MULTIPART, Parameter
from stepline.schemas.errors import BrokenContract, StepFailed
from stepline.tools.contracts.generated import GeneratedCheck
from stepline.tools.kinds import styles
from stepline.tools.kinds.http_requests import RequestForm
from stepline.tools.kinds.invoker import RawReply, closed_shape
from tests.fuzzing.dice import examples
from tests.tools.openapi.documents import NUMBER, TEXT, content, document, record, ref

SCHEMAS = {
    "Pet": record(
        "kind",
        kind=TEXT | {"pattern": "^[A-Za-z]+$", "maxLength": 9},
        age=NUMBER | {"minimum": 0, "exclusiveMinimum": True, "nullable": True, "multipleOf": 1},
        born=TEXT | {"format": "date-time", "readOnly": True},
        friends={"type": "array", "items": {"oneOf": [ref("Cat"), TEXT]}},
        photo=TEXT | {"format": "binary", "writeOnly": True},
    )
    | {"discriminator": {"propertyName": "kind", "mapping": {"cat": "#/components/schemas/Cat"}}},
    "Cat": {"allOf": [ref("Pet"), record(coat={"enum": ["long"]})]},
}
PARAMETERS = [
    {"name": "id", "in": "path", "style": "matrix", "explode": True, "schema": {}},
    {"name": "filter", "in": "query", "style": "deepObject", "schema": {"type": "object"}},
    {"name": "tags", "in": "query", "style": "pipeDelimited", "required": True},
    {"name": "where", "in": "query"} | content({}),
    {"name": "X-Team", "in": "header"},
    {"name": "session", "in": "cookie"},
]
PET = {"kind": "cat", "age": 1, "friends": [{"kind": "Cat", "coat": "long"}, "Rex"]}
ARGUMENTS = {"id": ["a", 1], "filter": {"a": [{"b": 1}]}, "tags": ["a", "b"], "where": {"a": 1}}
ARGUMENTS |= {"X-Team": "a", "session": {"a": "b"}}
ARGUMENTS |= {"body": PET | {"photo": {"$file": "data:text/plain;base64,YQ==", "name": "a.txt"}}}
MEDIA_TYPES = ["application/json", FORM, MULTIPART]


def sample(media_type):
    encoding = {"friends": {"style": "deepObject"}, "age": {"contentType": "application/json"}}
    operation = {
        "tags": ["pets"],
        "summary": "Adds a pet.",
        "servers": [{"url": "http://{host}/v1", "variables": {"host": {"default": "127.0.0.1"}}}],
        "parameters": PARAMETERS,
        "requestBody": {"content": {media_type: {"schema": ref("Pet"), "encoding": encoding}}},
        "responses": {"200": content(ref("Pet"))},
    }
    return document(operation, SCHEMAS, "post", "/pets/{id}")


def tools_of(path, text):
    path.write_bytes(text)
    return list(Import.model_validate({"file": path, "writes": ["*"]}).tools.values())


def check_reply(tool, body):
    check = GeneratedCheck(Contract(), tool.described, is_write=False, strict=False)
    check.open(RawReply(body, status=200), {})


@pytest.mark.parametrize("suffix", ["json", "yaml"])
def test_a_document_is_refused_or_gives_tools_that_can_be_used(tmp_path, suffix):
    for number, dice in enumerate(examples(60 if suffix == "json" else 10)):
        with dice:
            given, tools = sample(dice.choice(MEDIA_TYPES)), []
            text = dice.json(given) if suffix == "json" else dice.bytes(json.dumps(given).encode())
            with dice.allowing(ValidationError):
                tools = tools_of(tmp_path / f"{number}.{suffix}", text)
            for tool in tools:
                with dice.allowing(ValueError):
                    closed_shape(tool.parameters).parse(ARGUMENTS)
                with dice.allowing(ValueError):
                    RequestForm(tool).fill(ARGUMENTS, {})
                with dice.allowing(BrokenContract, StepFailed):
                    check_reply(tool, PET)


@pytest.mark.parametrize("media_type", MEDIA_TYPES)
def test_arguments_stay_in_their_places(tmp_path, media_type):
    (tool,) = tools_of(tmp_path / "api.json", json.dumps(sample(media_type)).encode())
    form = RequestForm(tool)
    for dice in examples(100):
        if isinstance(arguments := dice.data(ARGUMENTS), dict):
            with dice, dice.allowing(ValueError):
                url = form.fill(arguments, {}).url
                path = url.raw_path.partition(b"?")[0].split(b"/")
                assert (url.host, path[:-1], url.fragment) == (
                    "127.0.0.1",
                    [b"", b"v1", b"pets"],
                    "",
                )


def test_replies(tmp_path):
    (tool,) = tools_of(tmp_path / "api.json", json.dumps(sample(FORM)).encode())
    for dice in examples(100):
        with dice, dice.allowing(BrokenContract, StepFailed):
            check_reply(tool, dice.data(PET | {"born": "2026-01-31 09:00", "photo": "a"}))


def test_a_server_reads_back_the_items_of_a_list():
    def escape(text):
        return quote(text, safe="")

    for dice in examples(100):
        with dice:
            name, *items = (dice.text("a b", "c,d") for _ in range(3))
            pairs = styles.pairs(Parameter(name, "query", "form", True), items, escape)
            query = "&".join(map("=".join, pairs))
            assert parse_qsl(query, keep_blank_values=True) == [(name, item) for item in items]
            segment = styles.single(Parameter(name, "path", "simple", False), items, escape)
            assert list(map(unquote, segment.split(","))) == items
