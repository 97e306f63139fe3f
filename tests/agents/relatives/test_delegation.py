"""Children in the simulator."""

from stepline import App
from stepline.testing import simulate_async
from tests.agents.relatives.programs import does, team
from tests.agents.relatives.test_conversations import at_every_crash_point
from tests.support.apps import model_app, read_tool, write_tool
from tests.support.world import calls, says, status


async def run(definition, event, **how):
    return await simulate_async(App.model_validate(definition), event, key="k", **how)


async def test_children_run_side_by_side_and_equal_ones_are_not_merged():
    slow, quick = does("slow", ["sleep", 60]), does("quick")
    together = ["together", ["delegate", "b", slow], *[["delegate", "a", quick]] * 2]
    result = await at_every_crash_point(team(), does("e", together))
    assert result.output[1] == [[["slow"], None], [["quick"]], [["quick"]]]
    assert [child.status for child in result.children] == ["completed"] * 3


async def test_a_child_writes_once_wherever_a_worker_dies(world):
    world.routes["pay"] = {"id": "p"}
    definition = team({"pay": write_tool(world, "pay", approval="always")})
    event = does("e", ["delegate", "b", does("child", ["call", "pay", {}])])
    result = await run(definition, event, approve=True, crash_after=range(100))
    assert (result.output[1], len(world.received)) == ([["child"], {"id": "p"}], 1)
    assert [request["agent"] for request in result.requests] == ["b"]


async def test_a_childs_failure_is_raised_and_what_cannot_start_says_why():
    cases = [("b", does("child", ["fail", "no_such_card"])), ("c", {}), ("b", {"no": "id"})]
    cases += [("b", does("child", ["next", 1])), ("b", does("child", ["fail", "unconfirmed"]))]
    definition = team(specialist={"event_schema": {"required": ["id"]}})
    event = does("e", *(["delegate", *case] for case in cases), catch=True)
    causes = ["no_such_card", "unknown_agent", "invalid_arguments", "no_key", "child_failed"]
    assert (await at_every_crash_point(definition, event)).output[1:] == causes


async def test_depth_and_fan_out_are_bounded():
    definition = team() | {"agent_session": {"max_children": 2, "max_delegation_depth": 3}}
    result = await run(definition, does("e", ["nest"]))
    assert (result.cause, result.children[0].children[0].children[0].children) == ("too_deep", [])
    result = await run(definition, does("e", *[["delegate", "b", {}]] * 3))
    assert (result.cause, len(result.children)) == ("too_many_children", 2)


async def test_a_child_has_its_parents_identity_and_no_wider_scope(world):
    world.routes["look"] = {}
    tools = {"look": read_tool(world, "look", scope=["admin"])}
    definition = team(specialist={"identity": {"scope": ["admin"]}, "tools": ["look"]})
    child = does("child", ["about"], ["call", "look", {}], catch=True)
    event, who = does("e", ["delegate", "b", child]), {"user": "u", "tenant": "t"}
    result = await run(definition | {"tools": tools}, event, **who)
    assert (result.output[1][1:], world.received) == ([["k", "u", "t", {}], "out_of_scope"], [])
    definition["agents"]["a"]["identity"] = {"scope": ["admin"]}
    assert (await run(definition | {"tools": tools}, event)).output[1][2] == {}


async def test_a_child_reads_the_memory_and_changes_none():
    memory = {"initial": {"n": 0}, "each_event": {"n": "memory.n + 1"}}
    child = does("child", ["about"], ["remember", {"n": 99}])
    result = await at_every_crash_point(team(memory=memory), does("e", ["delegate", "a", child]))
    assert (result.output[1][1][3], result.memory) == ({"n": 1}, {"n": 1})


async def test_a_child_that_nobody_waits_for_is_cancelled():
    slow = does("slow", ["sleep", 60])
    given_up = does("e", ["impatiently", 5, "b", slow], ["sleep", 600])
    outlived = does(
        "e", ["together", ["delegate", "b", slow], ["delegate", "b", {"do": [["fail", "x"]]}]]
    )
    for event in (given_up, outlived):
        assert (await at_every_crash_point(team(), event)).children[0].status == "cancelled"


async def test_nothing_is_delegated_on_unconfirmed_data(world):
    world.routes["look"] = status(200, {})
    tools = {"look": read_tool(world, "look", contract={"fields": {"n": "/n"}})}
    result = await run(
        team(tools), does("e", ["call", "look", {}], ["delegate", "b", {}], catch=True)
    )
    assert (result.status, result.children) == ("insufficient_information", [])


async def test_a_model_delegates_through_a_tool(world):
    tool = {"delegate": "b", "bind": {"id": "event.id"}}
    definition = model_app(world, {"expert": tool})
    definition["agents"]["b"] = team()["agents"]["b"]
    world.script(calls(("expert", {"request": "Look."}), ("expert", {})), says("Done."))
    result = await run(definition, {"id": "e"}, crash_after=range(100))
    offer = world.received[0].json["tools"][0]["function"]
    assert (list(offer["parameters"]["properties"]), len(result.children)) == (["request"], 1)
    answered, refused = world.received[-1].results
    assert (answered["data"], refused["cause"]) == ([["e"]], "invalid_arguments")
