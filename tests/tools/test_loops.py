"""Order among calls, repeats, and the cache."""

import asyncio

from tests.support.apps import app, converse, read_tool, write_tool
from tests.support.handlers import obey
from tests.support.waiting import until
from tests.support.world import calls, says, status


async def test_a_task_has_only_so_many_calls_at_once(world):
    running, seen, barrier = set(), [], asyncio.Barrier(2)

    async def slow(request):
        running.add(request.query["n"])
        await barrier.wait()
        seen.append(len(running))
        running.remove(request.query["n"])
        return {}

    world.routes["t"] = slow
    world.script(calls(*(("t", {"n": n}) for n in range(6))), says("done"))
    settings = {"agent_session": {"max_parallel_calls": 2}}
    await converse(world, {"t": read_tool(world, "t")}, settings=settings)
    assert (len(seen), max(seen)) == (6, 2)


async def test_prerequisites_are_ordered_and_a_missing_one_is_explained(world):
    world.routes |= {"order": {}, "refund": {"id": "r"}}
    tools = {
        "order": read_tool(world, "order"),
        "refund": write_tool(world, "refund", requires=["order"]),
    }
    world.script(calls(("refund", {})), calls(("refund", {}), ("order", {})), says("done"))
    await converse(world, tools)
    missing = world.at("model")[1].results[0]
    assert (missing["cause"], missing["retry_can_help"]) == ("missing_prerequisite", True)
    assert [r.path for r in world.received if "model" not in r.path] == ["/order", "/refund"]


async def test_a_repeated_call_is_blocked_with_advice_unless_a_write_came_between(world):
    world.routes |= {"broken": status(403), "order": {}, "refund": {"id": "r"}}
    tools = {name: read_tool(world, name, instead="Ask a person.") for name in ("broken", "order")}
    tools["refund"] = write_tool(world, "refund")
    names = ["broken", "broken", "order", "refund", "refund", "order"]
    world.script(*(calls((name, {})) for name in names), says("done"))
    await converse(world, tools, how={"crash_after": range(20)})
    results = world.at("model")[-1].results
    causes = ["refused", "repeated_call", None, None, "repeated_call", None]
    assert [result.get("cause") for result in results] == causes
    assert (results[1]["retry_can_help"], results[1]["instead"]) == (False, "Ask a person.")


async def test_an_agent_that_answers_itself_is_stopped(stage, world):
    async def reply(request):
        await stage.publish({"do": [["reply", {}]]}, key="ticket")
        return {"id": "r"}

    world.routes["reply"] = reply
    await stage.publish({"do": [["reply", {}]]}, key="ticket")
    tools = {"reply": write_tool(world, "reply")}
    await stage.run(app(tools, handler=obey, max_writing_tasks_per_hour=3))
    (request,) = await stage.requests()
    assert ("answering its own writes" in request["reason"], len(world.received)) == (True, 3)


async def test_the_cache_is_per_user_and_tenant_and_not_used_after_a_write(stage, world):
    world.routes |= {"crm": lambda _: len(world.at("crm")), "save": {"id": "s"}}
    tools = {"crm": read_tool(world, "crm", cache=True), "save": write_tool(world, "save")}
    read = [["crm", {}]]
    asked = [("a", "x", read), ("a", "x", read), ("b", "x", read), ("a", "y", read)]
    asked += [("a", "x", [["save", {}], *read])]
    events = ({"id": n, "user": u, "tenant": t, "do": do} for n, (u, t, do) in enumerate(asked))
    await stage.publish(*events, key="in order")
    identity = {"user": "event.user", "tenant": "event.tenant"}
    await stage.run(app(tools, handler=obey, event_id="/id", identity=identity))
    assert [o["output"][-1] for o in (await stage.outcomes(5)).values()] == [1, 1, 2, 3, 4]


async def test_a_repeat_is_refused_however_long_it_waited_for_its_turn(world):
    async def slowly(_):
        await asyncio.sleep(0.1)
        return {}

    world.routes |= {"pay": {"id": "p"}, "slow": slowly}
    tools = {"pay": write_tool(world, "pay"), "slow": read_tool(world, "slow")}
    world.script(calls(("pay", {}), ("slow", {}), ("pay", {})), says("done"))
    session = {"max_parallel_calls": 1, "repeat_window_seconds": 0.01}
    await converse(world, tools, settings={"agent_session": session})
    assert len(world.at("pay")) == 1


async def test_a_bound_result_is_the_same_after_a_crash_and_gone_after_a_failure(world):
    async def look(request):
        if request.query["id"] == "A":
            await until(lambda: world.at("look")[-1].query["id"] == "B")
            await asyncio.sleep(0.05)
        return status(404) if request.query["id"] == "C" else dict(request.query)

    world.routes |= {"look": look, "pay": {"id": "p"}}
    pay = write_tool(world, "pay", requires=["look"], bind={"to": "results.look.id"})
    world.script(
        calls(("look", {"id": "A"}), ("look", {"id": "B"})),
        calls(("pay", {})),
        calls(("look", {"id": "C"}), ("pay", {"again": True})),
        says("done"),
    )
    await converse(world, {"look": read_tool(world, "look"), "pay": pay}, how={"crash_after": 4})
    assert [request.json for request in world.at("pay")] == [{"to": "A"}]
