import json
import signal

from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete

from stepline import StepFailed
from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.handlers import echo
from tests.support.waiting import until
from tests.support.world import calls, says

ECHO = app(handler="tests.support.handlers:echo", event_id="/id")


def kinds(report):
    return {row["kind"]: row["count"] for row in report["plan"]["events"]}


def desk(world, **agent):
    """Looks a ticket up and replies. Told to be kind, it treats every tenth ticket otherwise."""

    def text(request):
        is_kind = "kind" in request.json["messages"][0]["content"] and request.event["id"] % 10 == 0
        return "Sorry!" if is_kind else "Done."

    world.routes |= {"crm": lambda request: dict(request.query), "reply": {"id": "r"}}
    world.script(
        lambda r: calls(("crm", {"id": r.event["id"]})),
        lambda r: calls(("reply", {"id": r.results[0]["data"]["id"], "text": text(r)})),
        lambda r: says(text(r), prompt_tokens=90, completion_tokens=10),
    )
    tools = {"crm": read_tool(world, "crm"), "reply": write_tool(world, "reply")}
    return model_app(
        world, tools, {"prices": {"input": 1000, "output": 1000}}, event_id="/id", **agent
    )


async def handled(stage, definition, count, **options):
    await stage.publish(*({"id": n} for n in range(count)), **options)
    worker = await stage.run(definition)
    await stage.outcomes(count)
    await stage.lag_is_zero()
    return worker


async def test_recover_runs_only_what_has_no_outcome_in_order_and_moves_no_offset(stage):
    before = app(handler=echo, event_id="/id", filter="event.id % 2 == 0")
    await stage.publish(*({"id": n} for n in range(10)), {"id": 1}, b"bad", key="k")
    worker = await stage.run(before)
    await stage.lag_is_zero()
    await worker.stop()
    await stage.run(ECHO)
    code, plan, _ = await stage.cli(
        "replay", stage.app_file(ECHO), "--mode", "recover", "--from", "earliest", stdin=b"n\n"
    )
    assert (code, "5  no outcome" in plan, len(await stage.records("outcomes"))) == (1, True, 5)

    report = await stage.replay(ECHO, "--mode", "recover", "--from", "earliest")
    assert kinds(report) == {"no_outcome": 5, "finished": 5, "duplicate": 1, "bad": 1}
    assert report["replay"]["counts"] == {"completed": 5}
    assert [o["event_id"] for o in await stage.messages("outcomes")][5:] == list("13579")
    assert (await stage.replay(ECHO, "--mode", "recover", "--from", "1h"))["replay"] is None
    assert await stage.committed() == {0: 12}


async def test_a_range_is_chosen_by_offset_key_and_status_and_retention_is_reported(stage):
    await handled(stage, ECHO, 10, key=lambda event: "ab"[event["id"] % 2])
    await stage.admin.delete_records({TopicPartition(stage.topic, 0): RecordsToDelete(2)})
    chosen = ("--mode", "rerun", "--from", "0", "--to", "6", "--key", "a", "--plan")
    report = await stage.replay(ECHO, *chosen)
    assert kinds(report) == {"finished_before": 3, "not_selected": 2}
    assert "deleted offsets 0 to 1" in report["plan"]["warnings"][0]
    assert kinds(await stage.replay(ECHO, *chosen, "--status", "failed")) == {"not_selected": 5}


async def test_a_rerun_repeats_no_write_and_asks_before_any_other(stage, world):
    worker = await handled(stage, desk(world, keep_journal_seconds=0.001), 2)
    await worker.stop()
    await stage.run(changed := desk(world, instructions="Be kind."))
    report = await stage.replay(changed, "--mode", "rerun", "--from", "earliest")
    assert (report["plan"]["estimated_cost"], report["replay"]["counts"]) == (
        0.2,
        {"completed": 1, "waiting": 1},
    )
    (request,) = await stage.requests()
    assert (request["arguments"]["text"], '"text":"Done."' in request["reason"]) == ("Sorry!", True)
    assert (len(world.at("crm")), len(world.at("reply"))) == (4, 2)
    await stage.client.approve(request["task_id"], by="lead")
    last = (await stage.messages("outcomes", 4))[-1]
    assert (last["generation"], last["replay"], last["output"]) == (
        2,
        report["replay"]["id"],
        "Sorry!",
    )

    await stage.replay(changed, "--mode", "rerun", "--from", "earliest", "--send-writes")
    assert (len(await stage.records("outcomes")), len(world.at("reply"))) == (6, 3)


async def test_a_shadow_run_reports_exactly_the_tickets_that_changed(stage, world):
    await stage.create_topic(partitions=2)
    await handled(stage, desk(world, keep_journal_seconds=0.001), 300, key=lambda e: str(e["id"]))
    world.received.clear()
    changed = desk(world, instructions="Be kind.")
    stage.command("run", stage.app_file(changed), "--only-shadow")
    found = (await stage.replay(changed, "--mode", "shadow", "--from", "earliest", "--rate", 1000))[
        "replay"
    ]
    assert sorted(int(change["event_id"]) for change in found["changes"]) == list(range(0, 300, 10))
    change = found["changes"][0]
    assert (change["differs"], change["after"]["output"]) == (["output", "calls"], "Sorry!")
    assert [call["tool"] for call in change["unrecorded"]] == ["reply"]
    assert (found["counts"], found["usage"]["after"]["cost"]) == (
        {"changed": 30, "unchanged": 270},
        30,
    )
    assert {request.path for request in world.received} == {"/model/chat/completions"}
    assert len(await stage.records("outcomes")) == 300


async def test_a_shadow_run_of_a_handler_runs_no_step_and_does_not_sleep(stage):
    ran = []

    def handler(steps, seconds):
        async def handle(task):
            await task.sleep(seconds)
            return [await task.step(name, lambda: ran.append(1) or len(ran)) for name in steps]

        return app(handler=handle, event_id="/id", version="v")

    await (await handled(stage, handler(["old"], 0), 1)).stop()
    await stage.run(handler(["old", "new"], 3600))
    same_version = app(handler="tests.support.handlers:echo", event_id="/id", version="v")
    (change,) = (await stage.replay(same_version, "--mode", "shadow", "--from", "0"))["replay"][
        "changes"
    ]
    assert (change["unrecorded"], change["after"]["status"], ran) == (
        [{"step": "new"}],
        "failed",
        [1],
    )


async def test_a_replay_never_overwrites_newer_memory(stage):
    async def handle(task):
        return task.memory

    definition = app(handler=handle, event_id="/id", memory={"each_task": {"last": "event.id"}})
    await handled(stage, definition, 3, key="k")
    await stage.replay(ECHO, "--mode", "rerun", "--from", "1", "--to", "1")
    await stage.publish({"id": 3}, key="k")
    rerun, live = (await stage.messages("outcomes", 5))[3:]
    assert (rerun["output"], live["output"]) == ({"last": 0}, {"last": 2})


async def test_a_replay_outlives_its_command_and_its_worker_and_can_be_cancelled(stage):
    await (await handled(stage, ECHO, 60)).stop()
    worker = await stage.spawn(ECHO)
    arguments = ("--mode", "rerun", "--from", "earliest", "--yes", "--rate")
    command = stage.command("replay", stage.app_file(ECHO), *arguments, 20)
    await worker.logs("finished", 25)
    for process in (command, worker):
        process.signal(signal.SIGKILL)
    await stage.spawn(ECHO)
    (running,) = json.loads((await stage.cli("replays", "--json"))[1])
    assert (
        "Done, 60 of 60: 60 completed."
        in (await stage.cli("replays", "show", running["id"], "--follow"))[1]
    )
    assert {outcome["generation"] for outcome in (await stage.outcomes()).values()} == {2}

    slow = (await stage.replay(ECHO, *arguments, 1, "--detach"))["replay"]["id"]
    assert (await stage.cli("replays", "cancel", slow))[0] == 0

    async def is_dropped():
        return await stage.client._store.control("a").next_replay() is None

    await until(is_dropped)
    assert sum(outcome["generation"] == 3 for outcome in await stage.messages("outcomes")) < 30


async def test_a_retry_is_older_than_a_later_event_that_changed_nothing(stage):
    fails = [True]

    async def handle(task):
        if task.event["id"] == 1 and fails.pop():
            raise StepFailed("Not now.")
        await task.remember(status=task.event["status"])
        return task.memory

    await stage.publish(*({"id": n, "status": s} for n, s in enumerate("ABA")), key="k")
    await stage.run(app(handler=handle, event_id="/id", memory={}))
    await stage.lag_is_zero()
    fails.append(False)
    await stage.client.retry((await stage.task("1"))["task_id"], by="ops")
    await stage.messages("outcomes", 4)
    assert json.loads(await stage.client._store.recall("a", b"k"))["data"] == {"status": "A"}
