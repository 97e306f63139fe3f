import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from stepline import App
from stepline.operators.evaluation import running
from stepline.operators.evaluation.cases import Case
from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.stage import run_cli
from tests.support.waiting import until
from tests.support.world import calls, in_turn, says, status

REFUNDED = "calls.exists(c, c.tool == 'refund' && c.arguments.amount == 20) && output == 'gold'"
CASE = {"event": {"id": 1}, "tools": {"crm": {"plan": "gold", "hidden": 1}}, "expect": REFUNDED}


def desk(world, **agent):
    def answer(request):
        plan = request.results[0].get("data", {}).get("plan", "unknown")
        is_loud = "Shout" in request.json["messages"][0]["content"]
        return says(plan.upper() if is_loud else plan, prompt_tokens=100 + 50 * is_loud)

    world.script(calls(("crm", {"id": 7})), calls(("refund", {"amount": 20})), answer)
    tools = {
        "crm": read_tool(world, "crm", contract={"fields": {"plan": "/plan"}}),
        "refund": write_tool(world, "refund", approval="always"),
    }
    return model_app(world, tools, {"prices": {"input": 1000, "output": 0}}, **agent)


@pytest.fixture
def evaluate(tmp_path):
    async def run(definition, cases, *options):
        (tmp_path / "app.json").write_text(json.dumps(definition))
        text = cases if isinstance(cases, str) else "\r\n".join(map(json.dumps, cases))
        (tmp_path / "cases.jsonl").write_text(text, encoding="utf-8-sig")
        nowhere = {"STEPLINE_KAFKA": "", "STEPLINE_REDIS": ""}
        return await run_cli("eval", "app.json", "cases.jsonl", *options, cwd=tmp_path, **nowhere)

    return run


async def test_only_the_model_is_called_and_a_miss_fails(world, evaluate, tmp_path):
    answered = CASE | {"name": "answered", "tools": CASE["tools"] | {"refund": {"id": "r"}}}
    broken = CASE | {"tools": {"crm": {}}, "expect": "status == 'insufficient_information'"}
    assert (await evaluate(desk(world), [CASE, answered, broken]))[0] == 0
    bare = {"name": "bare \x00<&>", "event": {}, "expect": REFUNDED}
    code, output, progress = await evaluate(desk(world), [CASE, bare], "--junit", "out/junit.xml")
    assert (code, "2 of 2" in progress, "1 of 2 passed" in output) == (1, True, True)
    assert ("cases.jsonl:2" in output, 'no result for  [{"tool":"crm"' in output) == (True, True)
    suite = ElementTree.parse(tmp_path / "out/junit.xml").find("testsuite")
    assert (suite.get("failures"), [len(test) for test in suite]) == ("1", [0, 1])
    assert {request.path.split("/")[1] for request in world.received} == {"model"}
    assert not any(b"hidden" in request.body for request in world.received)


async def test_cases_run_side_by_side_and_can_be_repeated_to_a_pass_rate(world, evaluate):
    async def when_all_have_asked(reply):
        await until(lambda: len(world.received) % 4 == 0)
        return says(reply)

    definition, case = desk(world), {"event": {}, "expect": "output == 'yes'"}
    for rate, expected in (("0.75", 0), ("0.76", 1)):
        replies = (lambda _, text=text: when_all_have_asked(text) for text in ("no", "yes"))
        world.routes["model"] = in_turn(*replies)
        code, output, _ = await evaluate(definition, [case], "--repeat", "4", "--pass-rate", rate)
        assert (code, "3 of 4 passed" in output) == (expected, True)


async def test_a_run_is_compared_with_a_saved_one(world, evaluate):
    other = {"name": "other", "event": {}}
    await evaluate(desk(world), [CASE, other], "--save", "base.json")
    louder = desk(world, instructions="Shout.")
    code, output, _ = await evaluate(louder, [CASE], "--compare", "base.json", "--repeat", "2")
    assert (code, '["GOLD"]' in output) == (1, True)
    assert "1 changed, 0 new, 1 removed. Tokens 100 to 150, cost 0.1000 to 0.1500." in output
    asked = len(world.received)
    code, _, errors = await evaluate(louder, [CASE], "--compare", "app.json")
    assert (code, "is not a run" in errors, len(world.received)) == (1, True, asked)


async def test_no_rule_passes_because_the_model_is_down(world, tmp_path, monkeypatch):
    monkeypatch.setattr(running, "_PAUSES", (0,))
    definition = App.model_validate(desk(world))
    cases = {"a": (1, Case(event={}, expect="size(calls) == 0"))}
    for replies, passes in (
        ([status(503)], False),
        ([status(400)], False),
        ([status(503), says("Back.")], True),
    ):
        world.routes["model"] = in_turn(*replies)
        (trial,) = await running.Evaluation(definition, None).run(cases, 1, 1, lambda _: None)
        assert (trial.miss is None) == passes, trial


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no case"),
        ('{"event": 1}\n[]', "cases.jsonl:2: a case is a JSON object"),
        ('{"event": 1, "expcet": "true"}', "did you mean 'expect'"),
        ('{"event": 1, "expect": "result == 1"}', "can only see: status, output, calls"),
        ('{"event": 1, "expect": "!calls.exists(c, c.tool == \'cmr\')"}', "no tool 'cmr'"),
        ('{"event": 1, "tools": {"cmr": 1}}', "no tool 'cmr'"),
    ],
)
async def test_a_bad_case_is_named_before_any_runs(world, evaluate, text, words):
    code, _, errors = await evaluate(desk(world), text)
    assert (code, words in errors, world.received) == (1, True, []), errors


def mark(path):
    with Path(path).open("a") as file:
        file.write("x")
    return 3


async def handle(task):
    count = await task.step("count", mark, task.event["file"])
    rows = await task.call("rows")
    await task.call("refund", amount=count * len(rows))
    return [task.user, rows]


async def test_a_real_task_becomes_a_case_whose_steps_never_run(stage, world, evaluate, tmp_path):
    world.routes |= {"rows": {"items": [{"id": 1}, {"id": 2}]}, "refund": {"id": "r"}}
    rows = read_tool(world, "rows", records={"items": "/items", "id": "/id"})
    tools = {"rows": rows, "refund": write_tool(world, "refund")}
    definition = app(tools, handler=f"{__name__}:handle", event_id="/id")
    event = {"id": "e", "file": str(tmp_path / "marks")}
    await stage.publish(event, headers=[("stepline-user", b"u-1")])
    await stage.run(definition)
    outcome = await stage.outcome()
    await stage.lag_is_zero()
    _, exported, _ = await stage.cli("tasks", "export")
    assert exported == (await stage.cli("tasks", "export", "e"))[1]
    code, report, _ = await evaluate(definition, exported, "--json")
    assert (code, json.loads(report)["trials"][0]["output"]) == (0, outcome["output"])
    code, output, _ = await evaluate(definition, [json.loads(exported) | {"steps": {}}])
    assert (code, '[{"step":"count"}]' in output) == (1, True)
    assert ((tmp_path / "marks").read_text(), len(world.received)) == ("x", 2)


async def test_the_starters_cases_pass(tmp_path):
    await run_cli("init", cwd=tmp_path)
    code, output, _ = await run_cli("eval", "app.yaml", "cases.jsonl", cwd=tmp_path)
    assert (code, output) == (0, "2 of 2 passed. 0 tokens, cost 0.0000.\n")
