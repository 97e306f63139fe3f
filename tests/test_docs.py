"""Runs the examples in the manual, and holds its reference to the code."""

import asyncio
import re
import shlex
import sys
from types import SimpleNamespace
from typing import get_args

import pytest
from ruamel.yaml import YAML

import stepline
from stepline import App, load_app
from stepline.operators.local.servers import RedisServer
from stepline.schemas.definitions.parts import Definition
from stepline.schemas.support.expressions import evaluate
from stepline.state.redis.store import RedisStore
from stepline.testing import FakeTool, ScriptedModel, call, simulate, simulate_async
from tests.agents.models.test_files import pdf, png, uri
from tests.compatibility import surface
from tests.support.apps import app
from tests.support.handlers import echo
from tests.support.stage import ROOT, run_cli
from tests.support.world import DROP, calls, says
from tests.tools.openapi.test_documents import desk

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def python_of(page, number=0):
    source, names = blocks(page, "python")[number], {}
    exec(source, names)
    return names


@pytest.fixture
def yaml_of(tmp_path, monkeypatch):
    def load(page, **environment):
        models = {"MODEL": "openai:usual", "CHEAPER_MODEL": "openai:cheaper"}
        for name, value in (models | environment).items():
            monkeypatch.setenv(name, value)
        (tmp_path / "app.yaml").write_text(*blocks(page, "yaml"))
        return load_app(tmp_path / "app.yaml")

    return load


def test_the_readmes_agent():
    model = ScriptedModel(call("stock", sku="A-1"), "Twelve.")
    assert simulate(python_of("README.md")["app"], {}, model=model).output == "Twelve."
    assert model.seen[1] == '{"status":"ok","data":12}'
    assert len(blocks("README.md", "python")[0].splitlines()) <= 15


async def test_the_tutorial(stage):
    folder, worker = stage.folder, None
    for line in "".join(blocks("docs/getting-started.md", "sh")).splitlines():
        program, *arguments = shlex.split(line.replace("publish tickets", f"publish {stage.topic}"))
        if program == "cd":
            file = (folder := folder / arguments[0]) / "app.yaml"
            file.write_text(file.read_text().replace("[tickets]", f"[{stage.topic}]"))
        elif program == "#":
            await stage.task("message-3", lambda task: task["step"])
            worker.stop(0)
        elif arguments[0] == "run":
            last = "message-3" if worker else "message-1"
            worker = stage.command("run", folder / arguments[1])
            await stage.task(last, status="completed")
        elif arguments != ["dev"]:  # The tests' own servers stand in.
            code, output, _ = await run_cli(*arguments, cwd=folder)
            assert code == 0
    assert (output.count('order_status gave "shipped"'), "goes on" in output) == (1, True)
    assert worker.log.read_text().count("Reply on") == 1


def test_the_example_test():
    python_of("docs/getting-started.md")["test_a_crash_does_not_refund_twice"]()


def test_the_filter(yaml_of):
    app, event = yaml_of("docs/events.md"), {"message_id": 1, "text": "Help"}
    results = [
        simulate(app, e, model=ScriptedModel("Help."))
        for e in (event, event | {"priority": "high"})
    ]
    assert [result.status for result in results] == ["filtered", "completed"]


def test_the_handler():
    result = simulate(
        python_of("docs/handlers.md")["app"],
        {"text": "Fire"},
        model=ScriptedModel({"urgent": True}),
    )
    assert (result.output, len(result.steps)) == (True, 4)


def test_the_concurrent_handler():
    app, event = python_of("docs/handlers.md", 1)["app"], {"orders": ["A", "B"]}
    outputs = [simulate(app, event, approve=approve).output for approve in (True, None)]
    assert outputs == ["refunded", "not approved within an hour"]


async def test_the_case(tmp_path):
    await run_cli("init", cwd=tmp_path)
    (tmp_path / "own.jsonl").write_text(*blocks("docs/evaluating.md", "json"))
    assert (await run_cli("eval", "app.yaml", "own.jsonl", cwd=tmp_path))[0] == 0


def test_the_import(yaml_of, world, tmp_path):
    desk(world, tmp_path)
    app = yaml_of("docs/openapi.md", DESK_TOKEN="a-token-of-the-desk")
    assert app.agents["support"].tools == ["tickets_list", "createTicket", "searchTickets", "owner"]
    model = ScriptedModel(call("searchTickets"), "Done.")
    simulate(app, {}, model=model, tools={"searchTickets": FakeTool({"id": "seven"})})
    assert '"data":{"$unconfirmed":["id"]}' in model.seen[1]


def test_fallback_models_and_giving_up(yaml_of):
    agent = yaml_of("docs/outages.md").agents["support"]
    assert [model.name for model in agent.model] == ["openai:usual", "openai:cheaper"]
    assert simulate(python_of("docs/outages.md")["app"], {"yesterdays_rate": 1.1}).output == 1.1


def test_the_lifespan():
    assert simulate(python_of("docs/handlers.md", 2)["app"], {"a": 1, "b": 2}).output == 3


def test_the_models_that_are_named_are_current():
    from anthropic.types import Model as Claude
    from openai.types import ChatModel

    current = [name for name in get_args(ChatModel) if name.startswith("gpt-6")]
    current += get_args(get_args(Claude)[0])
    texts = [file.read_text() for file in (*PAGES, *ROOT.glob("*/*/*.yaml"))]
    named = set(re.findall(r"\b(?:gpt|claude)-[\w.-]*\w", "".join(texts)))
    assert named
    assert named <= set(current)


async def test_the_provider():
    assert (await simulate_async(python_of("docs/models.md")["app"], {})).output == "Hello."


def test_the_attachments(yaml_of):
    model, photo = ScriptedModel("A dent."), uri(png(9))
    assert simulate(yaml_of("docs/files.md"), {"files": [photo]}, model=model).output == "A dent."
    assert '"files":[{"attachment":1}]' in model.seen[0]
    app, model = python_of("docs/files.md")["app"], ScriptedModel("42 euros.")
    invoice = FakeTool(stepline.File(data=pdf()))
    result = simulate(app, {"order": "A-1"}, model=model, tools={"invoice": invoice})
    assert (result.output, "application/pdf" in model.seen[0]) == ("42 euros.", True)


def test_the_models(yaml_of):
    model = yaml_of("docs/models.md").agents["support"].model
    assert (model.wire_format, model.prompt_caching) == ("messages", True)


def test_the_tools(yaml_of):
    app = yaml_of("docs/tools.md", ERP_TOKEN="token")
    agent = app.agents["triage"].model_copy(update={"tools": ["stock", "ship"]})
    tools = app.tools | {"ship": python_of("docs/tools.md")["ship"]}
    app = App(agents={"triage": agent}, tools=tools, allowed_hosts=app.allowed_hosts)
    model = ScriptedModel(
        call("stock", sku="A"), call("ship", order="A-1", speed="express"), "Done."
    )
    simulate(app, {}, model=model, tools={"stock": FakeTool({"availableQty": 3, "cost": 9})})
    assert model.seen[1] == '{"status":"ok","data":{"available":3}}'
    assert "tracking" in model.seen[2]


async def test_the_publisher(stage):
    await stage.run(app(handler=echo))
    assert await python_of("docs/publishing.md")["ask"](stage.topic, "a", "Hi") == "completed"


def test_the_webhook_and_the_consoles_users(yaml_of):
    hooked = yaml_of("docs/publishing.md", GITHUB_SECRET="github-secret")
    keys = [
        evaluate(hooked.webhooks["github"].key, {"event": e}) for e in ({"issue": {"id": 7}}, {})
    ]
    assert keys == [7, None]
    assert yaml_of("docs/console.md", ON_CALL_TOKEN="t" * 16).console.proxy.header


def test_the_memory(yaml_of):
    result = simulate(
        yaml_of("docs/keys.md"), {"text": "Hi"}, key="T", model=ScriptedModel("Hello.")
    )
    assert result.memory == {"earlier": [{"customer": "Hi", "you": "Hello."}], "messages": 1}


def test_the_conversation(yaml_of, monkeypatch):
    names, messages = python_of("docs/conversations.md"), [(n, {"text": n}) for n in (0, 2, 60)]
    assert simulate(names["app"], key="T-1", events=messages).output == [0, 2, 60]
    monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(reply=names["reply"].python))
    model = ScriptedModel(call("wait_for_answer"), "Thanks.")
    simulate(yaml_of("docs/conversations.md"), key="T-1", events=messages[:2], model=model)
    assert model.seen[1] == '{"status":"ok","data":{"event":{"text":2}}}'


def test_the_delegation_and_the_schedule(yaml_of):
    event = {"payments": [{"amount": 5}, {"amount": 5000}]}
    assert simulate(python_of("docs/delegation.md")["app"], event).output == [False, True]
    model = ScriptedModel(call("ask_fraud_team", request="Theft?"), "No.", "All is well.")
    result = simulate(yaml_of("docs/delegation.md"), {"id": 7}, model=model)
    assert (result.children[0].output, '"ticket":{"id":7}' in model.seen[1]) == ("No.", True)
    simulate(yaml_of("docs/schedules.md"), agent="digest", model=(model := ScriptedModel("Calm.")))
    assert "T08:00:00+0" in model.seen[0]


def test_the_schema_file_and_the_own_topics(yaml_of, tmp_path):
    (tmp_path / "price.avsc").write_bytes((ROOT / "examples/market_watch/price.avsc").read_bytes())
    model = ScriptedModel("It is negative.")
    simulate(yaml_of("docs/formats.md"), b"\x88\x9f\x02\x04\xf1\x8e\x06WTI", model=model)
    assert '{"date":"2020-04-20","price":-36.98,"symbol":"WTI"}' in model.seen[0]
    model = ScriptedModel(call("note", text="Dark mode"), '{"urgent": true}')
    sent = simulate(yaml_of("docs/own-topics.md"), {}, model=model).published
    assert [(message["topic"], message["value"]) for message in sent] == [
        ("wishes", {"text": "Dark mode"}),
        ("alerts", {"urgent": True}),
    ]


async def test_a_kms_sealed_outcomes_and_an_erasure(stage, monkeypatch):
    def encrypt(Plaintext, KeyId, EncryptionContext):
        held[blob := str(len(held)).encode(), KeyId, str(EncryptionContext)] = Plaintext
        return {"CiphertextBlob": blob}

    def decrypt(CiphertextBlob, KeyId, EncryptionContext):
        return {"Plaintext": held[CiphertextBlob, KeyId, str(EncryptionContext)]}

    held, client = {}, SimpleNamespace(encrypt=encrypt, decrypt=decrypt)
    master = python_of("docs/encryption.md", 1)["AwsKey"](client, "alias/stepline")
    monkeypatch.setitem(sys.modules, "kms", SimpleNamespace(master=master))
    monkeypatch.setenv("STEPLINE_ENCRYPTION_KEY", "kms:master")
    await stage.run(app(handler=echo))
    for user in ("c-17", "c-18"):
        await stage.publish(user, headers=[("stepline-user", user.encode())])
    await stage.outcomes(2)
    assert await python_of("docs/erasing.md")["forget"]("c-17") == []
    outputs = python_of("docs/encryption.md")["outputs"](
        [r.value for r in await stage.records("outcomes")]
    )
    assert [output async for output in outputs] == ["c-18"]


def test_every_command_and_route_is_documented():
    text = (ROOT / "docs/operating.md").read_text() + (ROOT / "docs/console.md").read_text()
    listed = set(re.findall("`([^`]+)`", text.replace("```", "")))
    names = [
        name.split(" ", 2)[2]
        for name, _ in surface.commands(surface.command)
        if name.count(" ") > 1
    ]
    leaves = {name for name in names if not any(other.startswith(f"{name} ") for other in names)}
    assert (leaves | {f"{o.method} {o.path}" for o in surface.OPERATIONS}) - listed == set()


def test_the_gateway(yaml_of):
    app = yaml_of("docs/gateway.md", CLIENT_SECRET="client-secret", ASSERTION_KEY="k" * 32)
    account, model = (
        FakeTool({"plan": "gold", "email": "c@example.org"}),
        ScriptedModel(call("account"), "Gold."),
    )
    event = {"customer": "c-1", "shop": "north", "channel": "chat"}
    simulate(app, event, model=model, tools={"account": account})
    assert (account.calls, '"email":"[email]"' in model.seen[1]) == ([{"customer": "c-1"}], True)


async def test_the_refund_agent(stage, world, yaml_of):
    yaml_of(
        "docs/writes.md", SHOP_HOST="127.0.0.1", SHOP_URL=world.url, MODEL_URL=f"{world.url}/model"
    )
    definition = YAML(typ="safe").load(blocks("docs/writes.md", "yaml")[0])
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
    await python_of("docs/writes.md")["approve_small_refunds"]()
    assert {outcome["status"] for outcome in (await stage.outcomes(3)).values()} == {"completed"}
    assert [r.json["amount"] for r in world.at("refunds") if r.method == "POST"] == [100, 150]


def test_the_job(yaml_of):
    app = yaml_of("docs/waiting.md", EXPORT_CALLBACK_SECRET="c3RlcGxpbmUtdGVzdC1zZWNyZXQtMDAx")
    status = FakeTool({"state": "running"}, {"state": "done", "rows": 7})
    model = ScriptedModel(call("export", month="March"), "Seven.")
    simulate(app, {}, model=model, tools={"export": FakeTool({"id": "x"}), "export_status": status})
    assert (status.calls, '"rows":7' in model.seen[1]) == ([{"id": "x"}] * 2, True)


async def test_the_redis_settings_raise_no_warning(tmp_path):
    careless = ["--appendonly", "no", "--maxmemory-policy", "allkeys-lru", "--appendfsync", "no"]
    server = RedisServer(
        tmp_path, options=[*careless, "--include", str(ROOT / "deploy/redis.conf")]
    )
    await asyncio.to_thread(server.start)
    try:
        store = await RedisStore.open(server.url, "")
        assert await store.durability_risks() == []
        await store.aclose()
    finally:
        server.child.stop(0)


def test_every_key_is_in_the_reference():
    manual = "".join(page.read_text() for page in PAGES)
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", manual.replace("```", "")))))
    models = [m for own in Definition.__subclasses__() for m in (own, *own.__subclasses__())]
    keys = {field.alias or name for m in models for name, field in m.model_fields.items()}
    assert keys - words == set()


def test_every_public_name_exists_and_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    for name in stepline.__all__:
        assert getattr(stepline, name).__name__ in manual


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        content = (page.parent / (target or page.name)).read_text(errors="replace")
        headings = [h.lower().replace(",", "") for h in re.findall(r"^#+ (.*)", content, re.M)]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings]
    for path in re.findall(r"`(\w+/[\w/]+\.py)`", text):
        assert (ROOT / path).exists()
