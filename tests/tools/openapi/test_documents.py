import json

import pytest
from pydantic import ValidationError

from stepline import App, Tool
from tests.support.apps import app, converse
from tests.support.stage import run_cli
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

ITEM = {"$ref": "#/components/schemas/Item"}
DOCUMENT = {
    "openapi": "3.0.3",
    "paths": {
        "/items/{id}": {
            "parameters": [{"name": "id", "in": "path", "schema": {"type": "integer"}}],
            "put": {
                "operationId": "saveItem",
                "summary": "Save an item.",
                "parameters": [{"name": "notify", "in": "query", "schema": {"type": "boolean"}}],
                "requestBody": {"content": {"application/json": {"schema": ITEM}}},
                "responses": {"200": {"content": {"application/json": {"schema": ITEM}}}},
            },
        }
    },
    "components": {
        "schemas": {
            "Item": {
                "type": "object",
                "required": ["name"],
                "properties": {
                    "name": {"type": "string"},
                    "note": {"type": "string", "nullable": True},
                },
            }
        }
    },
}


def tools(world, folder, operation="saveItem"):
    (folder / "api.json").write_text(json.dumps(DOCUMENT))
    source = {"file": folder / "api.json", "operation": operation, "server": world.url}
    return {"save": {"openapi": source, "effect": "write", "approval": "never"}}


async def test_parameters_and_the_replys_schema_come_from_the_document(world, tmp_path):
    world.routes["items"] = {"name": "a", "note": None, "unlisted": 1}
    good = {"id": 7, "notify": True, "body": {"name": "a", "note": None}}
    world.script(calls(("save", {"id": 7, "body": {}}), ("save", good)), says("done"))
    await converse(world, tools(world, tmp_path))
    (request,) = world.at("items")
    assert (request.path, dict(request.query)) == ("/items/7", {"notify": "true"})
    refused, saved = world.received[-1].results
    assert refused["cause"] == "invalid_arguments"
    assert saved["data"] == request.json == good["body"]


async def test_a_misspelt_operation_gets_its_nearest_spelling(world, tmp_path):
    with pytest.raises(ValidationError, match="did you mean 'saveItem'"):
        await converse(world, tools(world, tmp_path, "saveitem"))


async def test_references_are_followed_across_files_from_where_each_stands(world, tmp_path):
    (tmp_path / "parts").mkdir()
    files = {
        "parts/item.yaml": "get: {operationId: op, responses: {200: {$ref: 'replies.yaml#/200'}}}",
        "parts/replies.yaml": "200: {content: {application/json: {schema: {$ref: '#/Item'}}}}\n"
        "Item: {properties: {day: {enum: [2026-01-01]}, owner: {$ref: '../the%20owner.json'}}}",
        "the owner.json": json.dumps(record(name=TEXT)),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    world.routes["items"] = {"day": "2026-01-01", "owner": {"name": "a", "other": 1}}
    given = {"openapi": "3.1.0", "paths": {"/items": {"$ref": "parts/item.yaml"}}}
    result = await call(generated(world, tmp_path, given))
    assert result.output == {"day": "2026-01-01", "owner": {"name": "a"}}


def test_the_nearest_server_counts_with_its_variables(tmp_path):
    def url(given):
        file = tmp_path / f"{len(json.dumps(given))}.json"
        file.write_text(json.dumps(given))
        return Tool(effect="read", openapi={"file": file, "operation": "GET /items"}).url

    given = document({}) | {"servers": [{"url": "/relative"}, {"url": "https://whole.test/v1/"}]}
    assert url(given) == "https://whole.test/v1/items"
    server = {"url": "https://{region}.path.test", "variables": {"region": {"default": "eu"}}}
    given["paths"]["/items"]["servers"] = [server]
    assert url(given) == "https://eu.path.test/items"
    given["paths"]["/items"]["get"]["servers"] = [{"url": "https://own.test"}]
    assert url(given) == "https://own.test/items"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"swagger": "2.0"}, "Swagger 2.0"),
        ({"openapi": "3.0.0", "paths": {"/a": {"get": 7}}}, "not a well-formed"),
        (document({}, method="head"), "the method HEAD"),
        (document({"requestBody": content(record(a=TEXT), "application/xml")}), "application/xml"),
        (document({"requestBody": {"$ref": "#/gone"}}), "#/gone is not in the document"),
        (document({"requestBody": {"$ref": "https://a.test/b.json"}}), "is not fetched"),
        (document({"parameters": [{"name": "q", "in": "querystring"}]}), "'q' is in 'querystring'"),
        (document({"parameters": [{"name": "q", "in": "query", "style": "label"}]}), "'label'"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(world, tmp_path, given, words):
    with pytest.raises(ValidationError, match=words):
        Tool(**generated(world, tmp_path, given))


def desk(world, folder, **keys):
    def operation(name, tag="Tickets"):
        reply = {"200": content(record("id", id=NUMBER, owner=ref("Gone")))}
        limit = {"name": "page[size]", "in": "query", "schema": ref("Gone")}
        return {"operationId": name, "tags": [tag], "responses": reply, "parameters": [limit]}

    paths = {
        "/tickets": {"get": operation("tickets/list"), "post": operation("createTicket")},
        "/tickets/search": {"post": operation("searchTickets")},
        "/users": {"get": operation("listUsers", "Users"), "delete": operation("wipe", "Users")},
    }
    (folder / "desk.json").write_text(json.dumps({"openapi": "3.0.0", "paths": paths}))
    definition = app(handler="tests.support.handlers:echo")
    definition["agents"]["a"]["tools"] = ["desk"]
    source = {"file": str(folder / "desk.json"), "server": world.url}
    return definition | {"imports": {"desk": source | keys}}


BY_TAG = {"tags": ["Tickets"], "reads": ["GET *", "searchTickets"], "writes": ["create*"]}


def test_one_entry_imports_many_operations_each_with_its_effect(world, tmp_path):
    shared = {"each": {"timeout_seconds": 9}, "each_write": {"idempotent": True}}
    loaded = App.model_validate(desk(world, tmp_path, **BY_TAG, **shared))
    assert {n: (t.effect, t.idempotent, t.timeout_seconds) for n, t in loaded.tools.items()} == {
        "tickets_list": ("read", False, 9),
        "createTicket": ("write", True, 9),
        "searchTickets": ("read", False, 9),
    }
    assert loaded.agents["a"].tools == list(loaded.tools)
    assert loaded.tools["createTicket"].approval is not None
    by_pattern = App.model_validate(desk(world, tmp_path, reads=["*list*"], prefix="d_"))
    assert list(by_pattern.tools) == ["d_tickets_list", "d_listUsers"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tags": ["Tickets"]}, "say which operations"),
        ({"tags": ["Users"], "reads": ["list*"]}, r"'skip': wipe \(DELETE\)"),
        ({"tags": ["Users"], "reads": ["*"]}, r"matches wipe \(DELETE\); name it in full"),
        ({"reads": ["listUsers"], "writes": ["*Users"]}, "both 'reads' and 'writes'"),
        ({"reads": ["lsit*"]}, "matches no operation"),
        ({"tags": ["tickets"], "reads": ["*"]}, "the tags are: Tickets, Users"),
        ({"reads": ["listUsers"], "each": {"effect": "read"}}, "sets 'effect' itself"),
    ],
)
def test_no_imported_operation_gets_its_effect_by_accident(world, tmp_path, keys, words):
    with pytest.raises(ValidationError, match=words):
        App.model_validate(desk(world, tmp_path, **keys))


async def test_the_command_lists_tools_and_tries_only_reads(world, tmp_path):
    (tmp_path / "app.json").write_text(json.dumps(desk(world, tmp_path, **BY_TAG)))
    world.routes["tickets"] = {"id": 1, "owner": {}, "other": 2}

    async def command(*arguments):
        return await run_cli("tools", "app.json", *arguments, cwd=tmp_path)

    first, *_ = json.loads((await command("--json"))[1])
    assert (first["name"], list(first["parameters"]["properties"])) == (
        "tickets_list",
        ["page_size"],
    )
    assert 0 < first["fewest_tokens"] < first["most_tokens"]
    assert "sent unchecked, because #/components/schemas/Gone" in (await command())[1]
    code, tried, _ = await command("tickets_list", "--try", '{"page[size]": 2}')
    assert (code, json.loads(tried)["data"]) == (0, {"id": 1, "$unconfirmed": ["owner"]})
    code, _, refusal = await command("createTicket", "--try", "{}")
    assert (code, "only a read" in refusal, len(world.received)) == (1, True, 1)
