"""One agent with a Python tool, an OpenAPI operation and an MCP server, killed half-way."""

import signal

from ruamel.yaml import YAML

from stepline import Tool
from tests.support.apps import model_app
from tests.support.world import calls, says
from tests.tools.kinds.test_mcp import COMMAND, TOOLS


def shout(text: str) -> str:
    return text.upper()


def test_every_operation_with_a_json_or_form_body_loads(data):
    file = data / "openapi/petstore/openapi.yaml"
    paths = YAML(typ="safe").load(file)["paths"].values()
    names = {operation["operationId"] for path in paths for operation in path.values()}
    source = {"file": file, "server": "http://127.0.0.1"}
    tools = [
        Tool(effect="write", openapi=source | {"operation": n}) for n in names - {"uploadFile"}
    ]
    assert len(tools) == 18


async def test_three_kinds_of_tool_survive_a_kill(data, stage, world):
    pet = {"id": 7, "name": "Rex", "photoUrls": [], "tags": [{"id": 1, "name": "dog"}]}
    world.routes["pet"] = pet | {"cost": 1}
    file, ledger = str(data / "openapi/petstore/openapi.yaml"), stage.folder / "ledger"
    operation = {"file": file, "operation": "getPetById", "server": world.url}
    tools = {
        "pet": {"effect": "read", "openapi": operation},
        "shout": {"effect": "read", "python": f"{__name__}:shout"},
        "save": TOOLS["save"] | {"approval": "never"},
    }
    first = calls(("pet", {"petId": 7}), ("shout", {"text": "a"}), ("save", {"text": "before"}))
    world.script(first, calls(("save", {"text": "after"})), says("done"))
    definition = model_app(world, tools, event_id="/id")
    definition["mcp_servers"] = {"notes": {"command": COMMAND, "env": {"LEDGER": str(ledger)}}}
    await stage.publish({"id": "after turn2"})
    worker = await stage.spawn(definition, holding=True)
    await worker.logs("halted")
    worker.signal(signal.SIGKILL)
    await stage.spawn(definition)
    assert (await stage.outcome())["status"] == "completed"
    assert [r["data"] for r in world.received[-1].results[:3]] == [pet, "A", {"id": "n-1"}]
    assert (len(world.at("pet")), ledger.read_text()) == (1, "before\nafter\n")
