from ruamel.yaml import YAML

from stepline import App
from stepline.schemas.support.expressions import evaluate
from stepline.testing import FakeTool, ScriptedModel, call, simulate
from tests.manual.pages import blocks, python_of
from tests.support.apps import app
from tests.support.handlers import echo
from tests.support.stage import ROOT
from tests.support.world import DROP, calls, says
from tests.tools.openapi.test_documents import desk


def test_the_filter(yaml_of):
    app, event = yaml_of("choose-events"), {"message_id": 1, "text": "Help"}
    results = [
        simulate(app, e, model=ScriptedModel("Help."))
        for e in (event, event | {"priority": "high"})
    ]
    assert [result.status for result in results] == ["filtered", "completed"]


def test_the_import(yaml_of, world, tmp_path):
    desk(world, tmp_path)
    app = yaml_of("import-openapi", DESK_TOKEN="a-token-of-the-desk")
    assert app.agents["support"].tools == ["tickets_list", "createTicket", "searchTickets", "owner"]
    model = ScriptedModel(call("searchTickets"), "Done.")
    simulate(app, {}, model=model, tools={"searchTickets": FakeTool({"id": "seven"})})
    assert '"data":{"$unconfirmed":["id"]}' in model.seen[1]


def test_the_tools(yaml_of):
    app = yaml_of("add-a-tool", ERP_TOKEN="token")
    agent = app.agents["triage"].model_copy(update={"tools": ["stock", "ship"]})
    tools = app.tools | {"ship": python_of("add-a-tool")["ship"]}
    app = App(agents={"triage": agent}, tools=tools, allowed_hosts=app.allowed_hosts)
    model = ScriptedModel(
        call("stock", sku="A"), call("ship", order="A-1", speed="express"), "Done."
    )
    simulate(app, {}, model=model, tools={"stock": FakeTool({"availableQty": 3, "cost": 9})})
    assert model.seen[1] == '{"status":"ok","data":{"available":3}}'
    assert "tracking" in model.seen[2]


async def test_the_publisher(stage):
    await stage.run(app(handler=echo))
    assert await python_of("publish-events")["ask"](stage.topic, "a", "Hi") == "completed"


def test_the_webhook(yaml_of):
    hooked = yaml_of("publish-events", GITHUB_SECRET="github-secret")
    keys = [
        evaluate(hooked.webhooks["github"].key, {"event": e}) for e in ({"issue": {"id": 7}}, {})
    ]
    assert keys == [7, None]


def test_the_schema_file_and_the_own_topics(yaml_of, tmp_path):
    (tmp_path / "price.avsc").write_bytes((ROOT / "examples/market_watch/price.avsc").read_bytes())
    model = ScriptedModel("It is negative.")
    simulate(yaml_of("read-avro-and-protobuf"), b"\x88\x9f\x02\x04\xf1\x8e\x06WTI", model=model)
    assert '{"date":"2020-04-20","price":-36.98,"symbol":"WTI"}' in model.seen[0]
    model = ScriptedModel(call("note", text="Dark mode"), '{"urgent": true}')
    sent = simulate(yaml_of("publish-results"), {}, model=model).published
    assert [(message["topic"], message["value"]) for message in sent] == [
        ("wishes", {"text": "Dark mode"}),
        ("alerts", {"urgent": True}),
    ]


def test_the_gateway(yaml_of):
    app = yaml_of("act-as-a-user", CLIENT_SECRET="client-secret", ASSERTION_KEY="k" * 32)
    account, model = (
        FakeTool({"plan": "gold", "email": "c@example.org"}),
        ScriptedModel(call("account"), "Gold."),
    )
    event = {"customer": "c-1", "shop": "north", "channel": "chat"}
    simulate(app, event, model=model, tools={"account": account})
    assert (account.calls, '"email":"[email]"' in model.seen[1]) == ([{"customer": "c-1"}], True)


async def test_the_refund_agent(stage, world, yaml_of):
    yaml_of(
        "make-a-safe-write",
        SHOP_HOST="127.0.0.1",
        SHOP_URL=world.url,
        MODEL_URL=f"{world.url}/model",
    )
    definition = YAML(typ="safe").load(blocks("make-a-safe-write", "yaml")[0])
    definition["agents"] = {"a": definition["agents"]["refunds"] | {"start": "earliest"}}
    world.routes["orders"] = lambda request: {"id": request.path[-1], "total": 100}
    world.routes["refunds"] = lambda request: DROP if request.method == "POST" else {"id": "r"}
    world.script(
        lambda request: calls(("order", {"order": request.event["order"]})),
        lambda request: calls(("refund", {k: request.event[k] for k in ("order", "amount")})),
        says("done"),
    )
    asked = [("A", 100), ("A", 90), ("B", 150)]
    events = [
        {"id": n, "order": order, "amount": amount} for n, (order, amount) in enumerate(asked)
    ]
    await stage.publish(*events, key="customer")
    await stage.spawn(definition)
    assert [request["event_id"] for request in await stage.requests()] == ["2"]
    await python_of("make-a-safe-write")["approve_small_refunds"]()
    assert {outcome["status"] for outcome in (await stage.outcomes(3)).values()} == {"completed"}
    assert [r.json["amount"] for r in world.at("refunds") if r.method == "POST"] == [100, 150]
