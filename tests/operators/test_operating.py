import json
import signal
import socket
from pathlib import Path

import psutil
import pytest

from stepline.operators.demo.services import Ledger, Step
from stepline.operators.demo.verdict import check
from stepline.schemas.support import clock
from tests.support.apps import app, model_app, read_tool
from tests.support.stage import run_cli
from tests.support.waiting import until
from tests.support.world import calls, says

OBEY = "tests.support.handlers:obey"


async def test_tasks_tell_the_step_the_owner_and_why(stage, world):
    world.routes |= {"quick": {}, "slow": lambda _: world.held({})}
    tools = {name: read_tool(world, name, timeout_seconds=60) for name in world.routes}
    events = [{"id": "m-1", "t": "k", "do": [["quick", {}], ["slow", {}]]}]
    Path(stage.folder / "events.json").write_text(json.dumps(events))
    assert (await stage.cli("publish", stage.topic, "events.json", "--key", "t", "--create"))[
        0
    ] == 0
    worker = await stage.spawn(app(tools, handler=OBEY, event_id="/id"))
    await until(lambda: world.at("slow"))

    (listed,) = json.loads((await stage.cli("tasks", "list", "--json"))[1])
    assert (listed["status"], listed["key"], listed["step"][:6]) == ("running", "k", "quick@")
    assert f":{worker.process.pid}:" in listed["owner"]
    assert listed["task_id"] in (await stage.cli("tasks", "list", "--status", "running"))[1]
    worker.signal(signal.SIGKILL)
    await stage.task("m-1", lambda task: task["why"])
    by_event, by_task = [
        await stage.cli("tasks", "show", name) for name in ("m-1", listed["task_id"])
    ]
    assert by_event == by_task
    assert "lease has lapsed" in by_event[1]
    assert "quick gave {}" in by_event[1]
    assert "No task has" in (await stage.cli("tasks", "show", "m-2"))[2]


async def test_a_bad_row_stops_publishing_before_anything_is_sent(stage):
    await stage.create_topic()
    Path(stage.folder / "rows.csv").write_text("ticket,text\n1,a\n,b\n")
    code, _, error = await stage.cli("publish", stage.topic, "rows.csv", "--key", "Ticket")
    assert (code, "rows.csv:3" in error, "Nothing was sent" in error) == (1, True, True)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("STEPLINE_KAFKA", "", "STEPLINE_KAFKA is not set"),
        ("STEPLINE_KAFKA", "127.0.0.1:{port}", "Cannot reach Kafka"),
        ("STEPLINE_REDIS", "redis://:hunter2@127.0.0.1:{port}", "Cannot use Redis"),
        ("STEPLINE_REDIS", "127.0.0.1:{port}", "redis://"),
    ],
)
async def test_a_wrong_address_gives_a_message(stage, name, value, message):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        wrong = {name: value.format(port=closed.getsockname()[1])}
        code, _, error = await run_cli(
            "run", stage.app_file(app(handler=OBEY)), cwd=stage.folder, **wrong
        )
    assert (code, message in error, "hunter2" in error) == (1, True, False)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.long
async def test_dev_serves_and_leaves_no_process_behind(stage, ending):
    dev = stage.command("dev", "--json", TMPDIR=str(stage.folder))
    (line,) = await until(
        lambda: [x for x in dev.log.read_text().splitlines() if x.startswith("{")], 120
    )
    addresses = {f"STEPLINE_{name.upper()}": value for name, value in json.loads(line).items()}
    assert await run_cli("tasks", "list", cwd=stage.folder, **addresses) == (0, "No tasks.\n", "")
    children = psutil.Process(dev.process.pid).children(recursive=True)
    assert {"java", "redis-server"} <= {child.name() for child in children}

    def alive(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    dev.signal(ending)
    await until(lambda: not any(map(alive, children)))


@pytest.mark.long
async def test_the_demo_survives_its_kill(tmp_path):
    code, output, story = await run_cli("demo", "--json", cwd=tmp_path)
    verdict = json.loads(output)
    assert (code, verdict["outcomes"], verdict["writes_applied"]) == (0, {"completed": 201}, 403)
    assert (verdict["approvals"], verdict["unknown_writes"]) == (1, 1)
    assert verdict["tasks_taken_over"] > 0
    assert "rule-based stand-in" in story


async def test_the_demos_check_sees_each_kind_of_violation(stage, world):
    world.routes["search"] = {}
    world.script(calls(("search", {})), says("done"))
    await stage.publish({"id": "e"})
    await stage.run(model_app(world, {"search": read_tool(world, "search")}, event_id="/id"))
    task_id = (await stage.outcome())["task_id"]
    ledger, later = Ledger(), clock.now_ms() + 1
    ledger.received |= {
        Step(task_id, "search", 1): [1, 2, later],
        Step("e", "model", 2): [1, later],
    }
    ledger.applied[Step(task_id, "mail", 2)] = 2
    counts = dict.fromkeys(["tasks_taken_over", "approvals", "unknown_writes", "seconds"], 0)
    counts["workers_killed"] = 1
    verdict = await check(stage.client, ledger, ["e", "lost"], await stage.outcomes(), **counts)
    assert (verdict.events_lost, verdict.finished_steps_repeated, verdict.writes_applied_twice) == (
        1,
        2,
        1,
    )
    assert (verdict.calls_in_flight_repeated, verdict.clean) == (1, False)
