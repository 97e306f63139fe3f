"""Sleeps, jobs, cancelling, retrying and stalls."""

import asyncio
import json
from datetime import UTC, datetime

import httpx
import pytest
from standardwebhooks import Webhook
from structlog.testing import capture_logs

from stepline import SteplineError
from stepline.operators.local.processes import free_ports
from stepline.schemas.wire import task_ids
from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.handlers import obey
from tests.support.waiting import until
from tests.support.world import calls, in_turn, says, status

WEEK = 7 * 86_400
SECRET = "whsec_c3RlcGxpbmUtdGVzdC1zZWNyZXQtMDAx"


async def test_waiting_tasks_hold_no_slot_offset_or_coroutine(stage):
    await stage.publish({"id": "warm"})
    await stage.run(app(handler=obey, event_id="/id", max_in_flight=5))
    await stage.lag_is_zero()
    before = len(asyncio.all_tasks())
    await stage.publish(*({"id": n, "do": [WEEK]} for n in range(300)), key=lambda e: str(e["id"]))
    await stage.publish({"id": "passes"})
    await stage.lag_is_zero()
    assert list(await stage.outcomes()) == ["warm", "passes"]
    assert len(await stage.client.tasks(status="waiting", limit=999)) == 300
    assert len(asyncio.all_tasks()) < before + 30


async def test_a_task_that_waits_on_after_its_approval_is_no_longer_counted_as_asking(stage, world):
    world.routes["mail"] = {"id": "m"}
    mail = write_tool(world, "mail", approval="always")
    await stage.publish({"id": "e", "do": [["mail", {}], WEEK]})
    await stage.run(app({"mail": mail}, handler=obey, event_id="/id"))
    (request,) = await stage.requests()
    assert [agent["asking"] for agent in await stage.client.agents()] == [1]
    await stage.client.approve(request["task_id"], by="test")
    await stage.task("e", lambda task: "sleep" in (task["why"] or ""), status="waiting")
    assert [agent["asking"] for agent in await stage.client.agents()] == [0]


async def test_a_sleep_ends_on_another_worker_and_never_early(stage, world):
    world.routes["mark"] = {}
    definition = app({"mark": read_tool(world, "mark")}, handler=obey, event_id="/id")
    await stage.publish({"id": "e", "do": [["mark", {}], 3, ["mark", {}]]})
    first = await stage.run(definition)
    task = await stage.task("e", status="waiting")
    await first.stop()
    await stage.run(definition)
    for number in range(3):  # Wake-ups that mean nothing.
        await stage.client._store.signal(task["task_id"], f"spurious{number}", b"null")
    await stage.outcome()
    before, after = world.received
    assert after.at - before.at >= 3


@pytest.mark.parametrize(("hold", "order"), [(True, ["first", "next"]), (False, ["next", "first"])])
async def test_later_events_queue_behind_a_wait_unless_the_agent_opts_out(stage, hold, order):
    await stage.publish({"id": "first", "do": [1]}, {"id": "next"}, key="k")
    await stage.run(app(handler=obey, event_id="/id", hold_key_while_waiting=hold))
    assert list(await stage.outcomes(2)) == order


async def test_a_wait_in_one_branch_lets_the_others_finish_their_calls(stage, world):
    world.routes["mail"] = lambda _: world.held({"id": "m"})

    async def handle(task):
        async with asyncio.TaskGroup() as group:
            group.create_task(task.sleep(0.2))
            mail = group.create_task(task.call("mail"))
        return mail.result()

    await stage.publish({})
    await stage.run(app({"mail": write_tool(world, "mail")}, handler=handle))
    await until(lambda: world.received)
    world.released.set()
    assert (await stage.outcome())["output"] == {"id": "m"}
    assert len(world.received) == 1


async def test_cancel_ends_waiting_and_queued_tasks_and_frees_their_key(stage):
    await stage.publish({"id": "waits", "do": [WEEK]}, {"id": "queued"}, {"id": "last"}, key="k")
    await stage.run(app(handler=obey, event_id="/id"))
    await stage.lag_is_zero()
    for count, name in enumerate(["queued", "waits"], 1):
        task_id = (await stage.task(name))["task_id"]
        assert (await stage.cli("tasks", "cancel", task_id, "--by", "ops", "--reason", "Spam."))[
            0
        ] == 0
        assert (await stage.outcomes(count))[name]["reason"] == "Cancelled by ops. Spam."
    assert (await stage.outcomes(3))["last"]["status"] == "completed"
    await stage.task("waits", status="cancelled")
    with pytest.raises(SteplineError, match="already cancelled"):
        await stage.client.cancel(task_id, by="ops")


async def test_cancel_lets_a_write_in_flight_be_journaled_and_starts_no_other(stage, world):
    world.routes["mail"] = lambda _: world.held({"id": "m"})
    await stage.publish({"id": "e", "do": [["mail", {"n": 1}], ["mail", {"n": 2}]]})
    await stage.run(app({"mail": write_tool(world, "mail")}, handler=obey, event_id="/id"))
    await until(lambda: world.received)
    await stage.client.cancel((await stage.task("e"))["task_id"], by="ops")
    world.released.set()
    outcome = await stage.outcome()
    assert (outcome["status"], outcome["unknown_writes"], len(world.received)) == (
        "cancelled",
        [],
        1,
    )


async def test_a_retry_is_a_new_generation_that_repeats_no_finished_step(stage, world):
    world.routes["mail"] = {"id": "m"}
    world.script(calls(("mail", {})), in_turn(says("cut", finish_reason="length"), says("whole")))
    await stage.publish({"id": "e"})
    await stage.run(model_app(world, {"mail": write_tool(world, "mail")}, event_id="/id"))
    task = await stage.task("e", status="failed")
    assert (await stage.cli("tasks", "retry", task["task_id"]))[0] == 0
    outcomes = await stage.messages("outcomes", 2)
    assert [(o["generation"], o["output"]) for o in outcomes] == [(1, None), (2, "whole")]
    assert (len(world.at("mail")), len(world.at("model"))) == (1, 3)
    await stage.task("e", status="completed")
    with pytest.raises(SteplineError, match="is completed"):
        await stage.client.retry(task["task_id"], by="ops")


async def test_a_stalled_task_is_reported_and_stays_with_its_live_owner(stage):
    release, starts = asyncio.Event(), []

    async def handle(task):
        starts.append(task.id)
        await task.step("stuck", release.wait)

    definition = app(handler=handle, event_id="/id") | {"agent_session": {"idle_ttl_seconds": 3.5}}
    await stage.publish({"id": "e"})
    with capture_logs() as lines:
        for _ in range(2):
            await stage.run(definition)
        assert "its owner is alive" in (await stage.task("e", status="stalled"))["why"]
        await until(lambda: any(line["event"] == "stalled" for line in lines))
    release.set()
    await stage.outcome()
    assert len(starts) == 1


def job_app(world, **job):
    tools = {
        "export": write_tool(world, "export", job={"id": "result.id"} | job),
        "progress": read_tool(world, "progress"),
    }
    return app(tools, handler="tests.support.handlers:obey", event_id="/id")


CHECK = {
    "tool": "progress",
    "arguments": {"job": "job_id"},
    "done": "result.done",
    "every_seconds": 0.1,
}
EXPORT = {"id": "e", "do": [["export", {}]]}


async def test_a_job_is_checked_until_it_is_done(stage, world):
    world.routes["export"] = {"id": "j1"}
    world.routes["progress"] = in_turn({"done": False}, status(404), {"done": True, "rows": 5})
    await stage.publish(EXPORT)
    await stage.run(job_app(world, check=CHECK))
    assert (await stage.outcome())["output"] == [{"done": True, "rows": 5}]
    assert [request.query.get("job") for request in world.received] == [None, "j1", "j1", "j1"]


async def test_a_job_past_its_deadline_fails_and_a_retry_waits_for_the_same_job(stage, world):
    world.routes |= {"export": {"id": "j1"}, "progress": {"done": False}}
    await stage.publish(EXPORT)
    await stage.run(job_app(world, check=CHECK, deadline_seconds=0.5))
    task = await stage.task("e", status="failed")
    assert task["outcome"]["cause"] == "job_deadline"
    world.routes["progress"] = {"done": True}
    await stage.client.retry(task["task_id"], by="ops")
    await stage.task("e", status="completed")
    assert len(world.at("export")) == 1


async def test_callbacks_must_be_signed_and_may_come_early_or_twice(stage, world):
    callback = {"secret": SECRET, "id": "/job", "contract": {"fields": {"rows": "/rows"}}}
    definition, (port,) = job_app(world, callback=callback), free_ports(1)
    await stage.command("ingest", stage.app_file(definition), "--port", port).logs("listening")

    async def post(content, secret=SECRET):
        body, now = json.dumps(content), datetime.now(UTC)
        headers = {"webhook-id": "m", "webhook-timestamp": str(int(now.timestamp()))}
        headers["webhook-signature"] = Webhook(secret).sign("m", now, body)
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as client:
            return (await client.post("/jobs/export", content=body, headers=headers)).status_code

    async def create(request):
        name = request.json["name"]
        if name == "early":
            await post({"job": name, "rows": 1, "hidden": True})
        return {"id": name}

    world.routes["export"] = create
    await stage.publish(*({"id": n, "do": [["export", {"name": n}]]} for n in ("early", "late")))
    await stage.run(definition)
    assert "waiting for job late" in (await stage.task("late", status="waiting"))["why"]
    assert await post({"job": "late", "rows": 666}, secret="whsec_d3JvbmctZm9yLXN1cmU=") == 401
    assert await post({"job": "late"}) == 422
    assert [await post({"job": "late", "rows": rows}) for rows in (2, 3)] == [204, 204]
    outputs = {name: outcome["output"] for name, outcome in (await stage.outcomes(2)).items()}
    assert outputs == {"early": [{"rows": 1}], "late": [{"rows": 2}]}


@pytest.mark.parametrize(
    ("damage", "why"), [(b"{broken", "cannot be read"), (b'{"v":99}', "newer Stepline")]
)
async def test_a_step_that_cannot_be_read_stops_its_task_alone(stage, world, damage, why):
    world.routes["read"] = {}
    definition = app({"read": read_tool(world, "read")}, handler=obey, event_id="/id")
    await stage.publish({"id": "e", "do": [["read", {}], WEEK]})
    await stage.run(definition)
    task_id = (await stage.task("e", status="waiting"))["task_id"]
    (journal,) = await stage.redis.keys(
        f"stepline:{{{stage.namespace}:*:j:{task_ids.split(task_id)[2]}"
    )
    await stage.redis.lset(journal, 1, damage)
    await stage.client._store.signal(task_id, "wake", b"null")
    await stage.publish({"id": "other"})

    await stage.task("e", lambda task: why in (task["why"] or ""), status="waiting")
    assert list(await stage.outcomes(1)) == ["other"]
    assert (len(world.received), await stage.redis.lindex(journal, 1)) == (1, damage)
    await stage.client.cancel(task_id, by="ops")
    await stage.task("e", status="cancelled")


async def test_a_task_in_a_newer_format_is_left_as_it_is_and_holds_no_other_up(stage):
    await stage.publish({"id": "e", "do": [WEEK]})
    await stage.run(app(handler=obey, event_id="/id"))
    task_id = (await stage.task("e", status="waiting"))["task_id"]
    own = task_ids.split(task_id)[2]
    (key,) = await stage.redis.keys(f"stepline:{{{stage.namespace}:*:t:{own}")
    due = key.partition(b"}")[0] + b"}:due"
    await stage.redis.hset(key, "format", 99)
    stored = await stage.redis.hgetall(key)

    async def is_out_of_the_way():
        return await stage.redis.zscore(due, own) > 1

    with capture_logs() as lines:
        await stage.redis.zadd(due, {own: 1})
        await until(is_out_of_the_way)
        await until(lambda: any(line["event"] == "left to a newer release" for line in lines))
    assert await stage.redis.hgetall(key) == stored
    assert "a newer release" in (await stage.task("e"))["why"]
