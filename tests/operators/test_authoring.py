import json
import subprocess
import sys

import pytest

from tests.support.apps import model_app, read_tool, write_tool
from tests.support.stage import run_cli
from tests.support.world import calls, says, status


@pytest.mark.parametrize(
    ("template", "output", "write"),
    [
        ("help-desk", "shipped", "Reply on"),
        ("market-watch", "ACME is at 100.0.", "Alert:"),
        ("existing-agent", "I have asked for a refund of order A-100.", "Refunded 30"),
    ],
)
async def test_each_template_runs_as_init_says(tmp_path, template, output, write):
    code, said, _ = await run_cli("init", "mine", "--template", template, cwd=tmp_path)
    assert (code, "[pydantic-ai]" in said) == (0, template == "existing-agent")
    project, command = tmp_path / "mine", said.split("start with: stepline ")[1].split()
    code, steps, _ = await run_cli(*command, cwd=project)
    assert (code, steps.splitlines()[-1]) == (0, f"completed: {output}")
    assert write not in steps
    _, steps, _ = await run_cli(*command, "--send-writes", cwd=project, stdin=b"y\n")
    assert steps.count(write) == 1
    own_tests = [sys.executable, "-m", "pytest", "-q"]
    assert subprocess.call(own_tests, cwd=project) == 0  # noqa: ASYNC221


async def test_init_writes_the_help_desk_by_default_and_overwrites_nothing(tmp_path):
    assert (await run_cli("init", cwd=tmp_path))[0] == 0
    written = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert written.keys() == {
        *("app.yaml", "support.py", "test_support.py"),
        *("cases.jsonl", "slow.jsonl", "tickets.jsonl"),
    }
    code, _, error = await run_cli("init", "--template", "market-watch", cwd=tmp_path)
    assert (code, "already has app.yaml" in error) == (1, True)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == written


@pytest.mark.parametrize(
    ("flags", "answer", "sent"),
    [([], b"", 0), (["--send-writes"], b"n\n", 0), (["--send-writes"], b"y\n", 1)],
)
async def test_try_sends_a_write_only_when_asked_and_approved(tmp_path, world, flags, answer, sent):
    world.routes |= {"stock": {"n": 12}, "mail": {"id": "m"}}
    world.script(calls(("stock", {})), calls(("mail", {})), says("done \x1b[2J"))
    tools = {
        "stock": read_tool(world, "stock"),
        "mail": write_tool(world, "mail", approval="always"),
    }
    (tmp_path / "app.json").write_text(json.dumps(model_app(world, tools)))
    code, output, _ = await run_cli("try", "app.json", "{}", *flags, cwd=tmp_path, stdin=answer)
    assert (code, len(world.at("mail"))) == (0, sent)
    assert 'turn1/call1           stock gave {"n":12}' in output
    assert output.endswith("completed: done \\x1b[2J\n")


async def test_try_ends_with_the_reason_where_a_worker_would_pause(tmp_path, world):
    world.routes["model"] = status(401)
    (tmp_path / "app.json").write_text(json.dumps(model_app(world)))
    code, output, _ = await run_cli("try", "app.json", "{}", cwd=tmp_path)
    assert (code, "refuses the API key" in output) == (1, True)
