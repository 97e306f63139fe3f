"""Reloading a worker, and running a real task again on a laptop."""

import json
import signal

import pytest

from stepline import SteplineError
from stepline.testing import simulate
from tests.agents.handler.test_determinism import app_of, pay
from tests.support.waiting import until

SOURCE = """
from pathlib import Path
from stepline import Agent, App

def note(name):
    with Path(__file__).with_name("calls.txt").open("a") as file:
        file.write(name + " ")
    return 0

async def handle(task):
    count = await task.step("count", note, "count")
    share = {share}
    await task.step("send", note, "send")
    return share

agent = Agent(topics=["{topic}"], start="earliest", event_id="/id", handler=handle)
app = App(agents={{"a": agent}}, tool_execution={{"retry_backoff": [0.01]}})
"""


def write_app(stage, share):
    (folder := stage.folder / "shop").mkdir(exist_ok=True)
    (folder / "shop.py").write_text(SOURCE.format(share=share, topic=stage.topic))
    agents = {"a": {"topics": [stage.topic], "start": "earliest", "event_id": "/id"}}
    agents["a"]["handler"] = "shop:handle"
    definition = {"agents": agents, "tool_execution": {"retry_backoff": [0.01]}}
    (folder / "app.yaml").write_text(json.dumps(definition))
    return folder / "app.yaml"


async def test_a_failed_task_runs_again_from_its_journal_and_sends_nothing(stage):
    await stage.publish({"id": "e"})
    app = write_app(stage, "100 / count")
    worker = stage.command("run", app)
    before = await stage.task("e", status="failed")
    worker.stop(0)
    calls = app.with_name("calls.txt")

    code, output, _ = await stage.cli(
        "try", app, "--task", "e", "--pdb", stdin=b"p count + 41\nc\n"
    )
    assert (code, "41" in output, "ZeroDivisionError" in output) == (1, True, True)
    write_app(stage, "100 / (count + 1)")
    _, output, _ = await stage.cli("try", app, "--task", before["task_id"])
    assert ("ends before the step 'send'" in output, calls.read_text()) == (True, "count ")
    code, output, _ = await stage.cli("try", app, "--task", "e", "--go-on", "--json")
    assert (code, json.loads(output)["output"], calls.read_text()) == (0, 100, "count send ")
    assert await stage.task("e") == before


@pytest.mark.long
async def test_a_worker_reloads_and_outlives_a_mistake(stage):
    await stage.publish({"id": "1"})
    worker = stage.command("run", write_app(stage, "1"), "--reload")
    await stage.task("1", status="completed")
    write_app(stage, "(")
    await until(lambda: "SyntaxError" in worker.log.read_text())
    write_app(stage, "2")
    await stage.publish({"id": "2"})
    assert (await stage.task("2", status="completed"))["outcome"]["output"] == 2
    worker.signal(signal.SIGTERM)
    await until(lambda: worker.process.poll() is not None)
    assert (worker.process.returncode, worker.log.read_text().count('"stopped"')) == (0, 2)


def test_a_simulation_stops_at_each_wait_and_goes_on_with_other_code():
    def version(word):
        async def handle(task):
            first = await task.step("first", lambda: word)
            await task.sleep(60)
            await task.call("pay")
            return [first, word]

        return app_of(handle, pay)

    sleeping = simulate(version("old"), {}, stop_at_wait=True, approve=True)
    asking = simulate(version("new"), journal=sleeping.journal, stop_at_wait=True, approve=True)
    assert [(r.reason[:8], r.steps) for r in (sleeping, asking)] == [
        ("sleeping", ["first"]),
        ("pay need", ["first", "sleep@1"]),
    ]
    for word in ("new", "newer"):
        assert simulate(version(word), journal=asking.journal, approve=True).output == ["old", word]
    with pytest.raises(SteplineError, match="either an event"):
        simulate(version("new"), {}, journal=asking.journal)
