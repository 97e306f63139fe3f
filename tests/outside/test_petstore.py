"""Tools from the Swagger Petstore's document."""

import signal
from urllib.parse import urlencode

from ruamel.yaml import YAML

from stepline import File
from tests.support.apps import model_app
from tests.support.world import calls, says
from tests.tools.kinds.test_mcp import COMMAND, TOOLS
from tests.tools.openapi.documents import call


def shout(text: str) -> str:
    return text.upper()


PET = {"id": 7, "name": "Rex", "photoUrls": ["a"], "status": "sold"}
ORDER = {"id": 1, "petId": 7, "shipDate": "2026-01-01T00:00:00Z", "complete": True}
USER = {"id": 2, "username": "u"}
# The arguments, the request that they must make, and the mock's reply.
OPERATIONS = {
    "updatePet": ({"body": PET}, "PUT /pet", PET),
    "addPet": ({"body": PET}, "POST /pet", PET),
    "findPetsByStatus": ({"status": "sold"}, "GET /pet/findByStatus?status=sold", [PET]),
    "findPetsByTags": ({"tags": ["a", "b"]}, "GET /pet/findByTags?tags=a&tags=b", [PET]),
    "getPetById": ({"petId": 7}, "GET /pet/7", PET),
    "updatePetWithForm": ({"petId": 7, "name": "R"}, "POST /pet/7?name=R", PET),
    "deletePet": ({"petId": 7}, "DELETE /pet/7", b""),
    "uploadFile": (
        {"petId": 7, "body": File(data=b"\xff")},
        "POST /pet/7/uploadImage",
        {"code": 1},
    ),
    "getInventory": ({}, "GET /store/inventory", {"sold": 1}),
    "placeOrder": ({"body": ORDER}, "POST /store/order", ORDER),
    "getOrderById": ({"orderId": 1}, "GET /store/order/1", ORDER),
    "deleteOrder": ({"orderId": 1}, "DELETE /store/order/1", b""),
    "createUser": ({"body": USER}, "POST /user", USER),
    "createUsersWithListInput": ({"body": [USER]}, "POST /user/createWithList", USER),
    "loginUser": ({"username": "u"}, "GET /user/login?username=u", "session"),
    "logoutUser": ({}, "GET /user/logout", b""),
    "getUserByName": ({"username": "u"}, "GET /user/u", USER),
    "updateUser": ({"username": "u", "body": USER}, "PUT /user/u", b""),
    "deleteUser": ({"username": "u"}, "DELETE /user/u", b""),
}


async def test_every_operation_works_against_a_mock(data, world):
    file = data / "openapi/petstore/openapi.yaml"
    paths = YAML(typ="safe").load(file)["paths"].values()
    assert {op["operationId"] for path in paths for op in path.values()} == OPERATIONS.keys()
    for name, (arguments, line, reply) in OPERATIONS.items():
        world.routes = dict.fromkeys(["pet", "store", "user"], reply)
        source = {"file": file, "operation": name, "server": world.url, "strict": True}
        result = await call(
            {"effect": "write", "approval": "never", "openapi": source}, **arguments
        )
        request, body = world.received[-1], arguments.get("body")
        query = urlencode(list(request.query.items()))
        assert f"{request.method} {request.path}?{query}".removesuffix("?") == line
        assert request.body == getattr(body, "data", b"") or request.json == body
        assert result.output in (reply or {}, {"value": reply}), name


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
