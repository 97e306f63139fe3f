"""What the commands tell someone who starts from an event, and looks for its task."""

from tests.support.apps import app, write_tool
from tests.support.handlers import obey
from tests.support.world import DROP


async def listen(task):
    return await task.next_event(timeout=600)


async def test_a_conversation_is_followed_from_its_key_and_from_the_answer(stage):
    await stage.publish({"id": "question"}, {"id": "answer"}, key="T-1")
    await stage.run(app(handler=listen, event_id="/id", version="seven"))
    task_id = (await stage.task("question", status="completed"))["task_id"]
    assert "tasks list --search" in (await stage.cli("tasks", "show", "T-1"))[2]
    assert f"tasks show {task_id}" in (await stage.cli("tasks", "show", "answer"))[1]
    shown = (await stage.cli("tasks", "show", task_id))[1]
    assert ("seven" in shown, '{"id": "answer"}' in shown) == (True, True)


async def test_a_task_that_a_deploy_has_stopped_shows_with_its_agent(stage):
    await stage.publish({"id": "e", "do": [600]})
    old = await stage.run(app(handler=obey, event_id="/id"))
    task_id = (await stage.task("e", status="waiting"))["task_id"]
    shown = (await stage.cli("tasks", "show", "e"))[1]
    assert ("waits until 2" in shown, "published" in shown) == (True, False)
    await old.stop()
    await stage.run(app(handler=listen, event_id="/id"))
    await stage.client.signal(task_id, "wake", by="test")
    await stage.held_up(
        f"does not fit the code. Other tasks go on. See `stepline tasks show {task_id}"
    )


async def test_a_request_stays_listed_while_another_task_holds_its_business_key(stage, world):
    world.routes["refund"] = lambda _: DROP
    refund = write_tool(world, "refund", approval="always", business_key="arguments.order")
    await stage.publish(*({"id": name, "do": [["refund", {"order": 1}]]} for name in "ab"))
    await stage.run(app({"refund": refund}, handler=obey, event_id="/id"))
    asked = {request["event_id"]: request["task_id"] for request in await stage.requests(2)}
    await stage.client.approve(asked["a"], by="test")
    await stage.task("a", lambda task: "may not have happened" in (task["why"] or ""))
    await stage.client.signal(asked["b"], "wake", by="test")
    waiting = await stage.task("b", lambda task: "business key" in (task["why"] or ""))
    assert [request["kind"] for request in waiting["requests"]] == ["approval"]
