import json
import subprocess
import sys

import pytest

from tests.support.apps import model_app, read_tool, write_tool
from tests.support.stage import run_cli
from tests.support.world import calls, says, status


async def test_the_starter_project_runs_as_it_stands(tmp_path):
    assert (await run_cli("init", "desk", cwd=tmp_path))[0] == 0
    project = tmp_path / "desk"
    code, output, _ = await run_cli("try", "app.yaml", "tickets.jsonl", cwd=project)
    assert (code, output.splitlines()[-1]) == (0, "completed: shipped")
    assert "Reply on T-1" not in output
    own_tests = [sys.executable, "-m", "pytest", "-q"]
    assert subprocess.call(own_tests, cwd=project) == 0  # noqa: ASYNC221

    code, _, error = await run_cli("init", "desk", cwd=tmp_path)
    assert (code, "already has app.yaml" in error) == (1, True)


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
