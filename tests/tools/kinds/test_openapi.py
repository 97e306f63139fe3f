import json

import pytest
from pydantic import ValidationError

from tests.support.apps import converse
from tests.support.world import calls, says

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
