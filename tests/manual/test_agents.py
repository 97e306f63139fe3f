import shlex
import sys
from types import SimpleNamespace

import stepline
from stepline.testing import FakeTool, ScriptedModel, call, simulate, simulate_async
from tests.agents.models.test_files import pdf, png, uri
from tests.manual.pages import blocks, python_of
from tests.support.stage import run_cli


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
    python_of("tutorial")["test_a_crash_does_not_refund_twice"]()


def test_the_handler():
    result = simulate(
        python_of("write-a-handler")["app"], {"text": "Fire"}, model=ScriptedModel({"urgent": True})
    )
    assert (result.output, len(result.steps)) == (True, 4)


def test_the_concurrent_handler():
    app, event = (python_of("write-a-handler", 1)["app"], {"orders": ["A", "B"]})
    outputs = [simulate(app, event, approve=approve).output for approve in (True, None)]
    assert outputs == ["refunded", "not approved within an hour"]


async def test_the_case(tmp_path):
    await run_cli("init", cwd=tmp_path)
    (tmp_path / "own.jsonl").write_text(*blocks("check-a-prompt", "json"))
    assert (await run_cli("eval", "app.yaml", "own.jsonl", cwd=tmp_path))[0] == 0


def test_the_lifespan():
    assert simulate(python_of("write-a-handler", 2)["app"], {"a": 1, "b": 2}).output == 3


async def test_the_provider():
    assert (await simulate_async(python_of("choose-a-model")["app"], {})).output == "Hello."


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
