from urllib.parse import unquote

import pytest

from stepline import File
from tests.support.apps import converse
from tests.support.world import calls, says
from tests.tools.openapi.documents import (
    NUMBER,
    TEXT,
    call,
    content,
    document,
    generated,
    record,
    ref,
)

LIST, OBJECT = ["a", "b"], {"R": 1, "G": 2}


@pytest.fixture
def sent(world, tmp_path):
    """Calls an operation, and returns the request, or else why none was sent."""
    world.routes["items"] = {}

    async def send(given, keys=None, /, **arguments):
        before = len(world.received)
        result = await call(generated(world, tmp_path, given, **keys or {}), **arguments)
        return world.received[-1] if len(world.received) > before else result.reason

    return send


def taking(location, name="c", path="/items", **keys):
    return document({"parameters": [{"name": name, "in": location} | keys]}, path=path)


@pytest.mark.parametrize(
    ("style", "explode", "value", "expected"),
    [
        ("simple", False, LIST, "a,b"),
        ("simple", False, OBJECT, "R,1,G,2"),
        ("simple", True, OBJECT, "R=1,G=2"),
        ("simple", False, ["a,b", "c/d"], "a%2Cb,c%2Fd"),
        ("label", False, LIST, ".a,b"),
        ("label", True, OBJECT, ".R=1.G=2"),
        ("matrix", False, OBJECT, ";c=R,1,G,2"),
        ("matrix", True, LIST, ";c=a;c=b"),
        ("matrix", True, OBJECT, ";R=1;G=2"),
    ],
)
async def test_styles_in_a_path(sent, style, explode, value, expected):
    given = taking("path", path="/items/{c}", style=style, explode=explode)
    assert (await sent(given, c=value)).path == f"/items/{expected}"


@pytest.mark.parametrize(
    ("keys", "value", "expected"),
    [
        ({}, LIST, [("c", "a"), ("c", "b")]),
        ({}, OBJECT, [("R", "1"), ("G", "2")]),
        ({}, True, [("c", "true")]),
        ({}, None, []),
        ({"explode": False}, OBJECT, [("c", "R,1,G,2")]),
        ({"style": "spaceDelimited"}, LIST, [("c", "a b")]),
        ({"style": "pipeDelimited"}, LIST, [("c", "a|b")]),
        ({"style": "deepObject"}, {"a": {"b": [7]}}, [("c[a][b][0]", "7")]),
        (content({}), OBJECT, [("c", '{"R":1,"G":2}')]),
        ({}, "a&b=c {d}", [("c", "a&b=c {d}")]),
    ],
)
async def test_styles_in_a_query(sent, keys, value, expected):
    assert list((await sent(taking("query", **keys), c=value)).query.items()) == expected


async def test_odd_and_shared_names_each_reach_their_place(sent):
    places = [("$filter", "query"), ("a b", "path"), ("a b", "query"), ("body", "query")]
    places += [("X-Tags", "header"), ("session", "cookie"), ("Accept", "header")]
    listed = [{"name": name, "in": location} for name, location in places]
    operation = {"parameters": listed, "requestBody": content({"type": "array"})}
    arguments = {"$filter": "f", "a b": "p", "a b_query": "q", "body_query": "b", "body": [1]}
    arguments |= {"X-Tags": LIST, "session": "x; admin=1"}
    request = await sent(document(operation, method="post", path="/items/{a b}"), **arguments)
    assert (request.path, request.json, request.headers["X-Tags"]) == ("/items/p", [1], "a,b")
    assert dict(request.query) == {"$filter": "f", "a b": "q", "body": "b"}
    assert request.headers["Cookie"] == "session=x%3B%20admin%3D1"


async def test_no_argument_leaves_its_place(sent):
    assert "part of a URL" in await sent(taking("path", path="/items/{c}"), c=[".."])
    assert "part of a URL" in await sent(taking("path", path="/items/{c}", style="label"), c=".")
    assert "printable" in await sent(taking("header"), c="a\r\nb: c")
    assert "another parameter" in await sent(taking("query"), {"query": {"own": 1}}, c={"own": 2})


async def test_the_tools_own_keys_replace_a_parameter_or_build_on_it(sent):
    given = taking("query", required=True)
    assert list((await sent(given, {"query": {"c": 1}})).query.items()) == [("c", "1")]
    request = await sent(given, {"query": {"c": "open {c}"}}, c="x")
    assert list(request.query.items()) == [("c", "open x")]


def posting(schema, kind="application/json", schemas=None, **encoding):
    body = {"content": {kind: {"schema": schema, "encoding": encoding}}}
    return document({"requestBody": body}, schemas, "post")


async def test_a_body_goes_in_its_media_type_and_an_absent_one_not_at_all(sent):
    request = await sent(posting({}, "application/merge-patch+json"), body={"a": None})
    assert request.headers["content-type"] == "application/merge-patch+json"
    assert request.json == {"a": None}
    assert (await sent(posting({}))).body == b""
    assert (await sent(posting(TEXT, "text/csv"), body="a,å")).body == "a,å".encode()
    file = File(data=b"\x89PNG\r\n\0")
    request = await sent(posting({"type": "string", "format": "binary"}, "image/*"), body=file)
    assert (request.headers["content-type"], request.body) == ("image/png", file.data)
    form = posting({}, "application/x-www-form-urlencoded", b={"style": "deepObject"})
    request = await sent(form, body={"a": LIST, "b": LIST, "c": {"d": 1}})
    assert unquote(request.body.decode()) == "a=a&a=b&b[0]=a&b[1]=b&c[d]=1"


async def test_a_read_only_property_is_not_required_wherever_that_is_said(sent):
    schemas = {"Id": TEXT | {"readOnly": True}, "Base": record(id=ref("Id"), name=TEXT)}
    schemas["Needs"] = {"required": ["id", "name"]}
    schemas["Item"] = {"allOf": [ref("Base"), ref("Needs")]}
    given = posting(record(items={"type": "array", "items": ref("Item")}), schemas=schemas)
    assert (await sent(given, body={"items": [{"name": "a"}]})).json == {"items": [{"name": "a"}]}
    assert '"name" is a required' in await sent(given, body={"items": [{}]})


async def test_the_model_is_not_asked_for_an_idempotency_key(world, tmp_path):
    given = posting(ref("Pay"), schemas={"Pay": record("key", "sum", key=TEXT, sum=NUMBER)})
    header = {"name": "Idempotency-Token", "in": "header", "required": True, "schema": TEXT}
    given["paths"]["/items"]["post"]["parameters"] = [header]
    tool = generated(world, tmp_path, given, "write", idempotency_parameter="/body/key")
    world.routes["items"] = {}
    world.script(calls(("op", {"body": {"sum": 5, "key": "invented"}})), says("done"))
    await converse(world, {"op": tool})
    (request,) = world.at("items")
    key = request.headers["X-Idempotency-Key"]
    assert (request.json, request.headers["Idempotency-Token"]) == ({"sum": 5, "key": key}, key)
    assert "key" not in str(world.received[0].json["tools"]).lower()


async def test_only_the_header_for_an_idempotency_key_gets_it(sent):
    names = ("Idempotency-Key", "Idempotency-Expiration")
    given = document({"parameters": [{"name": n, "in": "header"} for n in names]}, method="post")
    headers = (await sent(given, {"effect": "write"})).headers
    assert [headers.get(name) for name in names] == [headers["X-Idempotency-Key"], None]


async def test_two_fields_of_a_form_cannot_share_a_name(sent):
    form = {"schema": {"type": "object"}, "encoding": {"extra": {"explode": True}}}
    body = {"requestBody": {"content": {"application/x-www-form-urlencoded": form}}}
    clash = {"amount": 5, "extra": {"amount": 500}}
    assert "both be sent as 'amount'" in await sent(document(body, method="post"), body=clash)
