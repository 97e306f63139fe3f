"""The definition changes while a task waits."""

from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.world import DROP, calls, says

ANTHROPIC_ANSWER = {"content": [{"type": "text", "text": "from claude"}], "stop_reason": "end_turn"}


async def wait_under(stage, definition):
    await stage.publish({"id": "e"})
    worker = await stage.run(definition)
    (request,) = await stage.requests()
    await worker.stop()
    return request["task_id"]


async def test_new_instructions_tools_and_model_apply_to_the_steps_that_remain(stage, world):
    world.routes |= {"refund": {"id": "r"}, "stock": {"n": 1}, "claude": ANTHROPIC_ANSWER}
    world.script(calls(("stock", {})), calls(("refund", {"order": "A"})))
    refund = write_tool(world, "refund", approval="always")
    tools = {"refund": refund, "stock": read_tool(world, "stock")}
    task_id = await wait_under(stage, model_app(world, tools, version="one"))

    model = {"name": "anthropic:test", "base_url": f"{world.url}/claude"}
    changes = {"instructions": "Be brief.", "version": "two", "max_tool_calls": 1}
    await stage.run(model_app(world, {"refund": refund}, model, **changes))
    await stage.client.approve(task_id, by="lead")
    outcome = await stage.outcome()
    assert (outcome["output"], outcome["agent_version"]) == ("from claude", "one")
    (request,) = world.at("claude")
    assert request.json["system"].startswith("Be brief.")
    kinds = [message["content"][0]["type"] for message in request.json["messages"][1:]]
    assert kinds == ["tool_use", "tool_result"] * 2
    assert [len(world.at(route)) for route in ("model", "stock", "refund")] == [2, 1, 1]


async def test_an_open_request_stands_when_the_tool_stops_needing_approval(stage, world):
    world.script(calls(("refund", {})), says("done"))
    before = {"refund": write_tool(world, "refund", approval="always")}
    task_id = await wait_under(stage, model_app(world, before))
    await stage.client.reject(task_id, by="lead", reason="no")
    await stage.run(model_app(world, {"refund": write_tool(world, "refund")}))
    await stage.outcome()
    assert not world.at("refund")


async def test_an_approved_call_of_a_removed_tool_is_reported_to_the_model(stage, world):
    world.script(calls(("refund", {})), says("done"))
    before = {"refund": write_tool(world, "refund", approval="always")}
    await stage.client.approve(await wait_under(stage, model_app(world, before)), by="lead")
    await stage.run(model_app(world))
    await stage.outcome()
    assert world.at("model")[-1].results[0]["cause"] == "unknown_tool"


async def test_an_unknown_write_is_still_settled_after_its_tool_is_removed(stage, world):
    world.routes["refund"] = DROP
    world.script(calls(("refund", {})), says("done"))
    task_id = await wait_under(stage, model_app(world, {"refund": write_tool(world, "refund")}))
    await stage.run(model_app(world))
    await stage.client.resolve(task_id, by="ops", happened=True, result={"id": "r"})
    await stage.outcome()
    assert world.at("model")[-1].results[0]["data"] == {"id": "r"}


async def test_a_handler_that_no_longer_matches_stops_the_task_until_it_does(stage, world):
    world.routes["refund"], ran = {"id": "r"}, []
    tools = {"refund": write_tool(world, "refund", approval="always")}

    def handler(step_name):
        async def handle(task):
            await task.step(step_name(task), ran.append, 1)
            return await task.call("refund")

        return app(tools, handler=handle, event_id="/id", version="new" if ran else "old")

    task_id = await wait_under(stage, handler(lambda _: "check"))
    await stage.client.approve(task_id, by="lead")
    renamed = await stage.run(handler(lambda _: "verify"))
    await stage.task("e", lambda task: "has the step 'check'" in (task["why"] or ""))
    await renamed.stop()
    assert (ran, world.received) == ([1], [])

    await stage.run(handler(lambda task: "check" if task.version == "old" else "verify"))
    await stage.client._store.signal(task_id, "instead of the 30 s recheck", b"null")
    assert (await stage.outcome())["status"] == "completed"
    assert ran == [1]
