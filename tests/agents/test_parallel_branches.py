"""Handlers whose branches overtake, fail and give each other up."""

import asyncio
import contextlib

from stepline import Refused, StepFailed
from stepline.testing import FakeTool
from tests.support.apps import app, write_tool
from tests.support.handlers import obey
from tests.support.waiting import until
from tests.support.world import DROP, in_turn, status

QUICK = {"send_within_seconds": 0.5, "settle_seconds": 0.1}


def fails_after_a_request(world):
    async def fail():
        await until(lambda: world.received)
        raise Refused("No.")

    return fail


async def test_a_write_that_was_given_up_and_made_again_is_not_revived_by_a_replay(stage, world):
    world.routes["mail"] = in_turn(status(429), {"id": "m"})

    async def handle(task):
        with contextlib.suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(task.call("mail"))
                group.create_task(task.step("bad", fails_after_a_request(world)))
        await task.call("mail")
        await task.sleep(0.3)
        await task.sleep(0.3)

    await stage.publish({})
    await stage.run(app({"mail": write_tool(world, "mail")}, handler=handle))
    assert (await stage.outcome())["status"] == "completed"
    assert len(world.received) == 2


async def test_a_write_in_doubt_is_settled_although_the_handler_has_failed(stage, world):
    async def drop_late(_):
        await stage.task("e", step="bad")
        return DROP

    world.routes["mail"] = in_turn(drop_late, {"id": "m"})

    async def handle(task):
        await asyncio.gather(task.call("mail"), task.step("bad", fails_after_a_request(world)))

    await stage.publish({"id": "e"})
    tools = {"mail": write_tool(world, "mail", idempotent=True)}
    await stage.run(app(tools, handler=handle, event_id="/id"))
    outcome = await stage.outcome()
    assert (outcome["status"], outcome["unknown_writes"], len(world.received)) == ("failed", [], 2)


async def test_parallel_sleeps_keep_their_own_timers(stage):
    woken = []

    async def branch(task, name, work_seconds, sleep_seconds):
        await task.step(name, asyncio.sleep, work_seconds)
        await task.sleep(sleep_seconds)
        await task.step(f"after {name}", woken.append, name)

    async def handle(task):
        await asyncio.gather(branch(task, "slow", 0.1, 3600), branch(task, "fast", 0, 0.3))

    await stage.publish({})
    await stage.run(app(handler=handle))
    assert await until(lambda: woken) == ["fast"]


async def test_a_handler_that_cleaned_up_after_its_failure_can_be_retried(stage):
    flaky = FakeTool(Refused("Not yet."), "fine")

    async def handle(task):
        try:
            return await task.step("flaky", flaky)
        except StepFailed:
            await task.step("tell somebody", lambda: None)
            raise

    await stage.publish({"id": "e"})
    await stage.run(app(handler=handle, event_id="/id"))
    await stage.client.retry((await stage.task("e", status="failed"))["task_id"], by="ops")
    assert (await stage.messages("outcomes", 2))[1]["output"] == "fine"


async def test_a_business_key_is_not_held_by_a_task_that_queues_behind_its_asker(stage, world):
    world.routes["refund"] = DROP
    refund = ["refund", {"order": "A"}]
    tools = {"refund": write_tool(world, "refund", business_key="arguments.order")}
    await stage.publish({"id": "a", "do": [refund]}, {"id": "b", "do": [2, refund]}, key="k")
    await stage.run(app(tools, QUICK, handler=obey, event_id="/id"))
    (request,) = await stage.requests()
    await stage.client.cancel(request["task_id"], by="ops")
    await stage.task("a", status="cancelled")
    await stage.task("b", status="waiting")
    await stage.client.retry(request["task_id"], by="ops")
    await stage.task("b", lambda task: task["requests"])
    assert len(world.received) == 1
