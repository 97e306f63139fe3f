import shlex
import sys
from types import SimpleNamespace

import pytest

import stepline
from stepline.testing import FakeTool, ScriptedModel, call, simulate, simulate_async
from tests.agents.models.test_files import pdf, png, uri
from tests.formats.conftest import registry  # noqa: F401
from tests.manual.pages import blocks, python_of
from tests.support.stage import ROOT, run_cli
from tests.support.waiting import until


async def test_the_tutorial(stage):
    folder, worker = stage.folder, None
    for line in "".join(blocks("tutorial", "sh")).splitlines():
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
    python_of("test-an-agent")["test_a_crash_does_not_refund_twice"]()


def test_the_handler():
    result = simulate(
        python_of("write-a-handler")["app"], {"text": "Fire"}, model=ScriptedModel({"urgent": True})
    )
    assert (result.output, len(result.steps)) == (True, 4)


def test_the_concurrent_handler():
    app, event = (python_of("run-steps-concurrently")["app"], {"orders": ["A", "B"]})
    outputs = [simulate(app, event, approve=approve).output for approve in (True, None)]
    assert outputs == ["refunded", "not approved within an hour"]


async def test_the_case(tmp_path):
    await run_cli("init", cwd=tmp_path)
    (tmp_path / "own.jsonl").write_text(*blocks("check-a-prompt", "json"))
    assert (await run_cli("eval", "app.yaml", "own.jsonl", cwd=tmp_path))[0] == 0


def test_the_lifespan():
    assert simulate(python_of("share-a-connection")["app"], {"a": 1, "b": 2}).output == 3


async def test_the_provider():
    assert (await simulate_async(python_of("write-a-model-provider")["app"], {})).output == "Hello."


def test_the_attachments(yaml_of):
    model, photo = ScriptedModel("A dent."), uri(png(9))
    assert (
        simulate(yaml_of("send-files-to-a-model"), {"files": [photo]}, model=model).output
        == "A dent."
    )
    assert '"files":[{"attachment":1}]' in model.seen[0]
    app, model = (python_of("send-files-to-a-model")["app"], ScriptedModel("42 euros."))
    invoice = FakeTool(stepline.File(data=pdf()))
    result = simulate(app, {"order": "A-1"}, model=model, tools={"invoice": invoice})
    assert (result.output, "application/pdf" in model.seen[0]) == ("42 euros.", True)


def test_the_models(yaml_of):
    model = yaml_of("choose-a-model").agents["support"].model
    assert (model.wire_format, model.prompt_caching) == ("messages", True)


def test_the_memory(yaml_of):
    result = simulate(
        yaml_of("remember-earlier-events"), {"text": "Hi"}, key="T", model=ScriptedModel("Hello.")
    )
    assert result.memory == {"earlier": [{"customer": "Hi", "you": "Hello."}], "messages": 1}


def test_the_conversation(yaml_of, monkeypatch):
    names, messages = (python_of("hold-a-conversation"), [(n, {"text": n}) for n in (0, 2, 60)])
    assert simulate(names["app"], key="T-1", events=messages).output == [0, 2, 60]
    late = simulate(names["app"], key="T-1", events=[*messages[:2], (90, {"text": 90})])
    assert late.output == [0, 2]
    monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(reply=names["reply"].python))
    model = ScriptedModel(call("wait_for_answer"), "Thanks.")
    simulate(yaml_of("hold-a-conversation"), key="T-1", events=messages[:2], model=model)
    assert model.seen[1] == '{"status":"ok","data":{"event":{"text":2}}}'


def test_the_delegation_and_the_schedule(yaml_of):
    event = {"payments": [{"amount": 5}, {"amount": 5000}]}
    assert simulate(python_of("delegate")["app"], event).output == [False, True]
    model = ScriptedModel(call("ask_fraud_team", request="Theft?"), "No.", "All is well.")
    result = simulate(yaml_of("delegate"), {"id": 7}, model=model)
    assert (result.children[0].output, '"ticket":{"id":7}' in model.seen[1]) == ("No.", True)
    simulate(yaml_of("run-on-a-schedule"), agent="digest", model=(model := ScriptedModel("Calm.")))
    assert "T08:00:00+0" in model.seen[0]


def test_the_job(yaml_of):
    app = yaml_of("wait-for-a-job", EXPORT_CALLBACK_SECRET="c3RlcGxpbmUtdGVzdC1zZWNyZXQtMDAx")
    status = FakeTool({"state": "running"}, {"state": "done", "rows": 7})
    model = ScriptedModel(call("export", month="March"), "Seven.")
    simulate(app, {}, model=model, tools={"export": FakeTool({"id": "x"}), "export_status": status})
    assert (status.calls, '"rows":7' in model.seen[1]) == ([{"id": "x"}] * 2, True)


async def follow(stage, line, topic):
    """Run one of a page's commands on the stage's topic. Returns its output, or the worker."""
    piped, _, command = line.replace(f"publish {topic}", f"publish {stage.topic}").rpartition("|")
    arguments = shlex.split(command)[1:]
    if arguments[0] == "run":
        return stage.command(*arguments, PYTHONPATH=f"{ROOT}:{stage.folder}")
    code, output, errors = await stage.cli(
        *arguments, stdin="".join(shlex.split(piped)[1:]).encode()
    )
    assert code == 0, errors
    return output


def commands_of(page):
    return "".join(blocks(page, "sh")).splitlines()


async def test_running_the_conversation(stage):
    (source,) = blocks("hold-a-conversation", "python")
    # Only the ticket that gets no answer has its minute shortened.
    source = source.replace("minutes=1", "seconds=60 if task.key == 'T-1' else 1")
    (stage.folder / "chat.py").write_text(source.replace('"chats"', repr(stage.topic)))
    first, run, answer, show, second = commands_of("hold-a-conversation")
    await follow(stage, first, "chats")
    worker = await follow(stage, run, "chats")
    await until(lambda: "To T-1: Which card is it?" in worker.log.read_text())
    await follow(stage, answer, "chats")
    await stage.task("lost-1", status="completed")
    shown = await follow(stage, show, "chats")
    assert ("I lost my card." in shown, "the Visa" in shown) == (True, True)
    await follow(stage, second, "chats")
    await stage.task("lost-2", status="completed")
    assert [line for line in worker.log.read_text().splitlines() if line.startswith("To ")] == [
        "To T-1: Which card is it?",
        "To T-1: We have blocked the Visa.",
        "To T-2: Which card is it?",
        "To T-2: We heard nothing, and closed the ticket.",
    ]


@pytest.mark.usefixtures("registry")
async def test_an_existing_agent_on_avro(stage, monkeypatch):
    monkeypatch.delenv("MODEL", raising=False)
    page = "run-an-agent-on-avro"
    texts = blocks(page, "python") + blocks(page, "json")
    for name, text in zip(["refunds.py", "complaint.avsc", "complaints.jsonl"], texts, strict=True):
        (stage.folder / name).write_text(text.replace('"complaints"', repr(stage.topic)))
    _dev, publish, run, requests, approve, show = commands_of(page)
    await follow(stage, publish, "complaints")
    assert (await stage.records(stage.topic))[0].value[0] == 0  # Framed, and so not JSON.
    first = await follow(stage, run, "complaints")
    await stage.requests()
    assert "arrived broken" in await follow(stage, requests, "complaints")
    await first.terminate()
    second = await follow(stage, run, "complaints")
    await follow(stage, approve, "complaints")
    await stage.task("complaint-1", status="completed")
    assert "refund gave" in await follow(stage, show, "complaints")
    assert [worker.log.read_text().count("Refunded ") for worker in (first, second)] == [0, 1]


async def test_trying_an_event(tmp_path):
    await run_cli("init", cwd=tmp_path)
    (command,) = commands_of("debug-a-handler")
    assert "completed: being packed" in (await run_cli(*shlex.split(command)[1:], cwd=tmp_path))[1]
    _, output, _ = await run_cli("try", "app.yaml", "tickets.jsonl", cwd=tmp_path)
    assert [output] == blocks("tutorial", "text")


def test_the_replay(capsys):
    result = simulate(python_of("tasks-and-steps")["app"], {}, crash_after=1)
    lines = capsys.readouterr().out.splitlines()
    assert (result.crashes, set(lines)) == (1, {f"The case is {result.output}"})
    assert len(lines) > 1


def test_the_model_loop(yaml_of, monkeypatch):
    def order_status(order: str) -> str:
        return "shipped"

    monkeypatch.setitem(sys.modules, "support", SimpleNamespace(order_status=order_status))
    model = ScriptedModel(call("order_status", order="A-100"), "No JSON.", {"answer": "Shipped."})
    assert simulate(yaml_of("define-an-agent"), {}, model=model).output == {"answer": "Shipped."}
    assert model.seen[1] == '{"status":"ok","data":"shipped"}'


def test_the_deploy():
    async def handle(task):
        await task.step("open case", lambda: "opened")
        await task.sleep(2 * 86_400)

    old = stepline.App(agents={"cases": stepline.Agent(topics=["t"], handler=handle, version="1")})
    waiting, new = simulate(old, {}, stop_at_wait=True), python_of("change-running-code")["app"]
    assert (simulate(new, journal=waiting.journal).output, simulate(new, {}).output) == ("1", "2")


def test_the_typed_result():
    result = simulate(python_of("get-typed-results")["app"], {"product": "tea"}, crash_after=1)
    assert result.output == "It costs 19.90."


def test_the_failed_step():
    assert simulate(python_of("handle-a-failed-step")["app"], {"address": "x"}).output == "unknown"


def test_the_signal():
    app = python_of("send-a-signal")["app"]
    assert simulate(app, {}, signals=[(30, "paid", {"amount": 20})]).output == "paid 20"
    assert simulate(app, {}).output == "not paid"


def test_the_skipping(yaml_of):
    app = yaml_of("skip-stale-events")
    assert (app.agents["watch"].latest_only, app.agents["watch"].max_age_seconds) == (True, 60)
    assert simulate(app, {"price": 1}, key="oil", model=ScriptedModel("Low.")).output == "Low."


def test_the_chain(yaml_of):
    app, model = yaml_of("chain-agents"), ScriptedModel("Cassé.")
    outcomes = [{"status": "completed", "output": "Broken."}, {"status": "failed", "output": None}]
    results = [simulate(app, outcome, agent="translate", model=model) for outcome in outcomes]
    assert [result.status for result in results] == ["completed", "filtered"]
