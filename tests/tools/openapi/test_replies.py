import pytest
from aiohttp import web

from stepline import App
from stepline.testing import rehearse
from tests.support.apps import app, converse, model_app, write_tool
from tests.support.world import DROP, calls, says, status
from tests.tools.openapi.documents import (
    NUMBER,
    TEXT,
    call,
    content,
    document,
    generated,
    record,
    ref,
    run,
)

MARK, REFUSED = "$unconfirmed", "insufficient_information"
NULL = {"type": "null"}
SCHEMAS = {
    "Text": TEXT,
    "Cat": record("kind", kind={"enum": ["cat"]}, lives=NUMBER),
    "Dog": record("kind", kind={"const": "dog"}, name=TEXT),
    "Pet": record(kind=TEXT) | {"discriminator": {"propertyName": "kind"}},
    "Fish": {"allOf": [ref("Pet"), record(fins=NUMBER)]},
    "Tree": record(name=TEXT, below={"anyOf": [ref("Tree"), NULL]}),
}
PET = {"oneOf": [ref("Cat"), ref("Dog")]}
ORDER = record("id", "total", id=TEXT, total=NUMBER, blocked={"type": "boolean"})


@pytest.fixture
def replying(world, tmp_path):
    def tool(schema, reply, method="get", **keys):
        world.routes["items"] = reply
        given = document({"responses": {"200": content(schema)}}, SCHEMAS, method)
        return generated(world, tmp_path, given, "read" if method == "get" else "write", **keys)

    return tool


@pytest.mark.parametrize(
    "schema",
    [
        TEXT | {"nullable": True},
        TEXT | {"x-nullable": True},
        TEXT | {"nullable": True, "enum": ["a"]},
        {"type": ["string", "null"]},
        {"enum": ["a", None]},
        {"oneOf": [ref("Text"), NULL]},
        ref("Text") | {"nullable": True},
        TEXT | {"allOf": [ref("Text")], "nullable": True},
        {},
    ],
)
async def test_each_spelling_of_null(replying, schema):
    assert (await call(replying(record("a", a=schema), {"a": None}))).output == {"a": None}


def nested(depth):
    return {"name": "a", "below": nested(depth - 1) if depth else None}


@pytest.mark.parametrize(
    ("schema", "reply", "shown"),
    [
        (PET, {"kind": "dog", "name": "a", "lives": 1}, {"kind": "dog", "name": "a"}),
        (PET, {"kind": "cat", "lives": "9"}, {"kind": "cat", MARK: ["lives"]}),
        (
            {"oneOf": [record(amount=NUMBER, blocked={"type": "boolean"}), record(iban=TEXT)]},
            {"amount": "lots", "blocked": True},
            {"blocked": True, MARK: ["amount"]},
        ),
        (
            record(a=PET | {"discriminator": {"propertyName": "kind"}}),
            {"a": {"kind": "Tree", "lives": "nine"}},
            {MARK: ["a"]},
        ),
        (record(pin=TEXT | {"writeOnly": True}) | {"additionalProperties": TEXT}, {"pin": "1"}, {}),
        (record(data={"items": ORDER}), {"items": [1]}, {MARK: ["data"]}),
        (record(a=PET), {"a": {"kind": "cow"}}, {MARK: ["a"]}),
        (ref("Pet"), {"kind": "Fish", "fins": 2, "x": 1}, {"kind": "Fish", "fins": 2}),
        (ref("Tree"), nested(30), nested(30)),
        (ORDER, {"id": "1", "blocked": None}, {"id": "1", MARK: ["blocked", "total"]}),
        ({"items": ORDER}, [{"id": 1, "total": 0}], {"value": [{"total": 0, MARK: ["id"]}]}),
        (record(a={"items": TEXT}, b=TEXT), {"a": ["x", 1], "b": ""}, {"b": "", MARK: ["a"]}),
        (record(a=ref("Gone"), b=TEXT), {"a": 1, "b": ""}, {"b": "", MARK: ["a"]}),
        (record("pin", pin=TEXT | {"writeOnly": True}, b=TEXT), {"b": ""}, {"b": ""}),
        (record(pin=TEXT | {"writeOnly": True}), {"pin": "1234"}, {}),
        (record(a={"additionalProperties": NUMBER}), {"a": {"x": 1}}, {"a": {"x": 1}}),
        (record(a=TEXT | {"format": "date-time"}), {"a": "soon"}, {MARK: ["a"]}),
        (record(a=NUMBER | {"minimum": 0, "exclusiveMinimum": True}), {"a": 0}, {MARK: ["a"]}),
        (record(a=TEXT) | {"additionalProperties": False}, {"a": "", "b": 1}, {"a": ""}),
        (record(id=TEXT, error=TEXT), {"id": "1", "error": "x"}, {"id": "1", "error": "x"}),
    ],
)
async def test_what_is_documented_is_shown_and_what_is_wrong_is_withheld(
    replying, schema, reply, shown
):
    assert (await call(replying(schema, reply))).output == shown


async def test_a_listed_field_has_no_write_only_part_and_is_checked_past_a_wrong_item(replying):
    schema = record(card=record(pin=TEXT | {"writeOnly": True}, id=TEXT), items={"items": ORDER})
    reply = {"card": {"pin": "1234", "id": "c"}, "items": [None, {"id": "1", "total": "lots"}]}
    for path, expected in (("/card", {"x": {"id": "c"}}), ("/items/1/total", REFUSED)):
        result = await call(replying(schema, reply, contract={"fields": {"x": path}}))
        assert (result.output if result.status == "completed" else result.status) == expected


async def test_the_model_is_told_what_was_withheld_and_never_its_value(world, replying):
    world.script(calls(("op", {})), says("done"))
    await converse(world, {"op": replying(ORDER, {"id": "1", "total": "twelve"})})
    (result,) = world.received[-1].results
    assert (result["data"], "Do not guess" in result["note"]) == (
        {"id": "1", MARK: ["total"]},
        True,
    )


async def test_a_withheld_field_is_reported_as_drift(stage, replying):
    tool = replying(record(total=NUMBER, owner=ref("Gone")), {"total": "12", "owner": 1})
    await stage.publish({"id": 1, "do": [["op", {}]]})
    await stage.run(app({"op": tool}, handler="tests.support.handlers:obey"))
    assert (await stage.outcome())["status"] == "completed"
    (report,) = await stage.client.contracts()
    assert [(v["path"], v["expected"]) for v in report["violations"]] == [
        ("/owner", "a usable schema, but #/components/schemas/Gone is not in the document"),
        ("/total", "integer"),
    ]


WRONG = {"id": "1", "total": 5, "blocked": "yes"}


@pytest.mark.parametrize(
    ("keys", "reply", "expected"),
    [
        ({"strict": True}, WRONG, REFUSED),
        ({"strict": True}, {"id": "1", "total": 5}, {"id": "1", "total": 5}),
        ({"contract": {"fields": {"n": "/total"}}}, WRONG | {"id": None}, {"n": 5}),
        ({"contract": {"fields": {"n": "/total"}}}, {"total": "5"}, REFUSED),
        ({"contract": {"fields": {"all": ""}}}, WRONG, REFUSED),
        ({"contract": {"fields": {"b": {"path": "/blocked", "optional": True}}}}, WRONG, REFUSED),
        ({"contract": {"fields": {"n": {"path": "/total", "optional": True}}}}, {}, {}),
        ({"contract": {"schema": {"required": ["other"]}}}, WRONG, REFUSED),
        ({"contract": {"rules": ["!has(reply.blocked)"]}}, WRONG, REFUSED),
        ({"contract": {"rules": ["!('blocked' in reply)"]}}, WRONG, REFUSED),
        ({"contract": {"rules": [lambda reply: not reply.get("blocked")]}}, WRONG, REFUSED),
        ({"contract": {"fields": {}, "rules": ["!has(reply.blocked)"]}}, WRONG, REFUSED),
        ({"contract": {"fields": {}, "rules": ["reply.total > 0"]}}, WRONG, {}),
        (
            {"contract": {"errors": [{"name": "no", "when": "reply.blocked == true"}]}},
            WRONG,
            REFUSED,
        ),
        ({}, {"error": "No such order."}, REFUSED),
        ({}, {"id": "1", "total": 0, "ok": False}, REFUSED),
        ({}, ["a list"], REFUSED),
        (
            {"job": {"id": "result.blocked", "check": {"tool": "op", "done": "true"}}},
            WRONG,
            REFUSED,
        ),
    ],
)
async def test_a_contract_covers_what_is_used(replying, keys, reply, expected):
    result = await call(replying(ORDER, reply, **keys))
    assert (result.output if result.status == "completed" else result.status) == expected


@pytest.mark.parametrize(
    ("rule", "is_sent"),
    [
        ("results.op.id", True),
        ("size(results.op.lines)", True),
        ("results.op.lines.map(line, line.sku)", True),
        ("has(results.op.blocked) ? 1 : 0", False),
        ("results['op'].lines.exists(line, has(line.price))", False),
        ("results.op.lines[0]", False),
        ("'x' in results.op.lines.filter(i, has(i.price)).map(i, i.price)", False),
        (lambda results: "blocked" in results["op"], False),
    ],
)
async def test_a_write_is_not_bound_to_the_absence_of_a_withheld_field(
    world, replying, rule, is_sent
):
    schema = {"allOf": [ORDER, record(lines={"items": record(sku=TEXT, price=NUMBER)})]}
    tools = {"op": replying(schema, WRONG | {"lines": [{"sku": "a", "price": "?"}]})}
    world.routes["pay"], tools["pay"] = {"id": "p"}, write_tool(world, "pay", bind={"n": rule})
    result = await run(tools, ("op", {}), ("pay", {}), crash_after=1)
    assert (result.status, len(world.at("pay"))) == (("completed", 1) if is_sent else (REFUSED, 0))


async def test_a_withheld_field_neither_waives_an_approval_nor_answers_a_lookup(world, replying):
    tools, world.routes["pay"] = {"op": replying(ORDER, WRONG)}, DROP
    tools["pay"] = write_tool(world, "pay", approval={"unless": "!has(results.op.blocked)"})
    result = await run(tools, ("op", {}), ("pay", {}))
    assert ([r["kind"] for r in result.requests], world.at("pay")) == (["approval"], [])
    tools["pay"] = write_tool(world, "pay", lookup={"tool": "op", "found": "has(result.blocked)"})
    result = await run(tools, ("pay", {}))
    assert ([r["kind"] for r in result.requests], len(world.at("pay"))) == (["unknown_write"], 1)


async def test_records_keep_their_gaps_but_a_withheld_cursor_is_no_last_page(replying):
    page = record(rows={"items": ORDER}, meta=record(next=TEXT))
    turn = {"cursor": "/meta/next", "parameter": "after"}
    records = {"items": "/rows", "id": "/id", "next": turn}
    result = await call(replying(page, {"rows": [WRONG]}, records=records))
    assert result.output == [{"id": "1", "total": 5, MARK: ["blocked"]}]
    listed = {"records": records, "contract": {"fields": {"n": "/total"}}}
    assert (await call(replying(page, {"rows": [WRONG]}, **listed))).output == [{"n": 5}]
    rows = [WRONG, {"id": "2", "total": "5"}]
    assert (await call(replying(page, {"rows": rows}, **listed))).status == REFUSED
    for meta in ({"next": 7}, "none"):
        tool = replying(page, {"rows": [WRONG], "meta": meta}, records=records)
        assert (await call(tool)).status == REFUSED


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"id": "1", "total": None}, {"id": "1", MARK: ["total"]}),
        (web.Response(status=204), {MARK: ["id", "total", "blocked"]}),
        ({"id": "1", "total": 1, "success": False}, "waiting"),
        (b"<html>Please log in</html>", "waiting"),
    ],
)
async def test_a_write_is_not_in_doubt_for_a_field_that_nothing_uses(replying, reply, expected):
    result = await call(replying(ORDER, reply, "post"))
    assert (result.output or result.status) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (status(200, {"id": "1", "job": "j"}), {"id": "1"}),
        (status(202, {"id": "1", "job": "j"}), {"job": "j"}),
        (web.Response(status=204), {}),
        (web.Response(text="a,b", content_type="text/csv"), {"value": "a,b"}),
        (web.Response(status=201, text="done"), {"value": "done"}),
        (
            web.Response(body=b"%PDF-", content_type="application/pdf"),
            {"$file": "data:application/pdf;base64,JVBERi0=", "name": "items"},
        ),
    ],
)
async def test_each_status_and_media_type_has_its_own_schema(world, tmp_path, reply, expected):
    kinds = {"application/hal+json": {"schema": record(id=TEXT)}, "text/csv": {}}
    replies = {"200": {"content": kinds | {"application/pdf": {}}}, "201": content(TEXT, "*/*")}
    replies |= {"2XX": content(record(job=TEXT)), "204": {}}
    world.routes["items"] = reply
    result = await call(generated(world, tmp_path, document({"responses": replies})))
    assert result.output == expected
    assert world.received[0].headers["accept"] == "application/hal+json, application/json"


def test_a_rehearsal_passes_for_a_tool_that_withholds(world, replying, tmp_path):
    definition = App.model_validate(model_app(world, {"op": replying(ORDER, {})}))
    sample = "{name: one, reply: &order {id: a, total: 5, blocked: true}, expect: {data: *order, "
    sample += "status: completed}}"
    (tmp_path / "op.yaml").write_text(f"{{tool: op, event: {{}}, samples: [{sample}]}}")
    rehearse(definition, tmp_path / "op.yaml", offline=True)


@pytest.mark.parametrize(
    ("kind", "text", "ending"),
    [
        ("text/html", "<html>Please log in</html>", "waiting"),
        ("text/plain", '{"error": "bad"}', "waiting"),
        ("text/plain", "OK", "completed"),
    ],
)
async def test_a_write_without_a_documented_body_can_still_fail(
    world, tmp_path, kind, text, ending
):
    world.routes["items"] = web.Response(body=text.encode(), content_type=kind)
    tool = generated(world, tmp_path, document({}, method="patch"), "write")
    assert (await call(tool)).status == ending
