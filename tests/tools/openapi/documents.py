"""Builds small OpenAPI documents, and calls their operations from a handler."""

import json

from stepline import App
from stepline.testing import simulate_async
from tests.support.apps import app

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def content(schema, kind="application/json"):
    return {"content": {kind: {"schema": schema}}}


def document(operation, schemas=None, method="get", path="/items"):
    paths = {path: {method: {"operationId": "op", "responses": {"204": {}}} | operation}}
    return {"openapi": "3.0.3", "paths": paths, "components": {"schemas": schemas or {}}}


def generated(world, folder, given, effect="read", strict=False, **keys):
    file = folder / f"api{len(list(folder.iterdir()))}.json"
    file.write_text(json.dumps(given))
    source = {"file": str(file), "operation": "op", "server": world.url, "strict": strict}
    approval = {"approval": "never"} if effect == "write" else {}
    return {"openapi": source, "effect": effect} | approval | keys


async def run(tools, *calls, **how):
    """The output is that of the last call."""

    async def handle(task):
        return [await task.call(name, **arguments) for name, arguments in calls][-1]

    return await simulate_async(App.model_validate(app(tools, handler=handle)), {}, **how)


async def call(tool, /, **arguments):
    return await run({"op": tool}, ("op", arguments))
