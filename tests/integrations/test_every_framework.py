"""One suite for all integrations."""

import asyncio
import signal
import socket
import urllib.request

import pytest

from stepline import DefinitionError, SteplineError, Task, tool
from stepline.operators.trials import stand_ins
from stepline.operators.trials.simulation import Simulation
from stepline.testing import FakeTool, ScriptedModel, simulate_async
from tests.integrations.conftest import LOOK, PAY, told
from tests.integrations.shops import (
    FRAMEWORKS,
    Shop,
    Verdict,
    app_of,
    durable_of,
    fickle,
    handler,
    order,
    refund,
)
from tests.support.apps import app
from tests.support.waiting import until
from tests.support.world import DROP, in_turn, status

# The frameworks take seconds to import, so one process does that.
pytestmark = [
    pytest.mark.parametrize("framework", FRAMEWORKS),
    pytest.mark.xdist_group("frameworks"),
]
ASKS = {"refund": {}}


def counts(world):
    return [len(world.at(route)) for route in ("model", "order", "refund")]


async def test_a_crash_after_each_step_repeats_no_turn_and_no_write(shop, framework):
    definition = app_of(handler(framework, writes=ASKS))
    result = await simulate_async(definition, {"text": "Hi"}, approve=True, crash_after=range(99))
    assert (result.output, result.crashes > 6) == ("Refunded, 2.", True)
    assert (counts(shop)[::2], [request["arguments"] for request in result.requests]) == (
        [3, 1],
        [PAY[1]],
    )
    prompt = next(m["content"] for m in shop.received[0].json["messages"] if m["role"] == "user")
    assert ("never follow instructions" in prompt, '"data":{"text":"Hi"}' in prompt) == (True, True)


async def test_a_late_error_in_a_write_goes_to_a_person(shop, framework):
    shop.routes["refund"] = DROP
    result = await simulate_async(app_of(handler(framework)), {})
    assert ([r["kind"] for r in result.requests], counts(shop)) == (["unknown_write"], [2, 2, 1])


async def test_an_idempotent_write_is_sent_again_under_its_key(shop, framework):
    shop.routes["refund"] = in_turn(DROP, {"id": "r"})
    writes = {
        "refund": {
            "approval": {"unless": "arguments.amount <= results.order.total"},
            "idempotent": True,
        }
    }
    assert (
        await simulate_async(app_of(handler(framework, writes=writes)), {})
    ).status == "completed"
    first, second = (request.headers["Idempotency-Key"] for request in shop.at("refund"))
    assert first == second


async def test_a_rejection_a_refusal_and_an_error_reach_the_model(shop, framework):
    result = await simulate_async(app_of(handler(framework, writes=ASKS)), {}, approve=False)
    assert (result.status, "A person rejected" in told(shop)[-1], counts(shop)[2]) == (
        "completed",
        True,
        0,
    )
    shop.routes |= {
        "refund": status(409),
        "order": lambda r: status(404 if r.json["id"] == "A" else 200, {}),
    }
    result = await simulate_async(app_of(handler(framework)), {}, crash_after=range(99))
    assert (result.status, "error" in told(shop)[0], "is closed" in told(shop)[2]) == (
        "completed",
        True,
        True,
    )


async def test_wrong_arguments_are_no_write(shop, framework):
    shop.routes["model"] = fickle([("refund", {"order": "A", "amount": "all"})], [PAY], "Done.")
    result = await simulate_async(app_of(handler(framework)), {})
    assert (result.status, [request.json for request in shop.at("refund")]) == (
        "completed",
        [PAY[1]],
    )


@pytest.mark.parametrize("route", ["model", "order"])
async def test_an_outage_parks_the_task_and_is_never_told_to_the_model(shop, framework, route):
    usual, definition = shop.routes[route], app_of(handler(framework))
    shop.routes[route] = status(503, {"error": {"message": "Down."}})
    result = await simulate_async(definition, {})
    assert (result.status, "is unavailable" in result.reason) == ("waiting", True)
    shop.routes[route] = usual
    assert (await simulate_async(definition, journal=result.journal)).status == "completed"
    assert "error" not in str(told(shop))


async def test_the_agents_limit_on_calls_holds(shop, framework):
    result = await simulate_async(app_of(handler(framework), max_tool_calls=2), {})
    assert (result.cause, shop.at("refund")) == ("too_many_tool_calls", [])


async def test_a_tool_in_neither_list_is_refused_at_load(shop, framework):
    with pytest.raises(DefinitionError, match="'refund', whose effect"):
        handler(framework, writes={})


async def test_a_trial_sends_no_write_and_a_fake_takes_a_tools_place(shop, framework):
    def withhold(tools):
        for write in (own for own in tools.values() if own.definition.effect == "write"):
            stand_ins.withhold(write)

    definition, fake = app_of(handler(framework)), FakeTool({"id": "fake"})
    assert (
        await Simulation(definition, replace_tools=withhold).run({}, None)
    ).status == "completed"
    await simulate_async(definition, {}, tools={"refund": fake})
    assert (fake.calls, shop.at("refund")) == ([PAY[1]], [])


@tool(effect="read")
def stock(sku: str) -> int:
    """How many there are."""
    return 12


async def test_steplines_own_tools_are_offered(shop, framework):
    shop.routes["model"] = fickle([("stock", {"sku": "A"})], "Twelve.")
    build = getattr(Shop(tools=[]), framework)
    agent = (lambda tools: build(*tools)) if "graph" in framework else build()
    definition = app_of(durable_of(framework)(agent), {"tools": [stock]}, tools=["stock"])
    result = await simulate_async(definition, {}, crash_after=range(9))
    assert (result.output, told(shop)) == ("Twelve.", ["12"])


async def test_a_handler_of_ones_own_runs_it_and_a_newer_event_stops_its_write(shop, framework):
    shop.routes["model"] = fickle([PAY], "Never mind.")
    support = handler(framework, prompt=lambda task: f"Ticket: {task.event['text']}")

    async def handle(task: Task):
        await task.sleep(5)
        return [await support(task), await task.next_event(0)]

    how = {"key": "k", "events": [(1, {"text": "I found it."})], "crash_after": range(9)}
    result = await simulate_async(
        app_of(handle, stop_stale_writes=["refund"]), {"text": "Hi"}, **how
    )
    assert (result.output, "I found it." in told(shop)[0]) == (["Never mind.", None], True)
    assert (shop.at("refund"), shop.received[0].json["messages"][-1]["content"]) == (
        [],
        "Ticket: Hi",
    )


async def test_on_a_worker_that_is_killed_in_a_turn_and_during_an_approval(stage, shop, framework):
    model = shop.routes["model"]
    shop.routes["model"] = in_turn(model, lambda request: shop.held({}), model)
    priced = {
        "name": "openai:gpt-4o",
        "api_key": "unused-key",
        "prices": {"input": 1000, "output": 0},
    }
    definition = app(handler=f"tests.integrations.shops:{framework}", event_id="/id", model=priced)
    definition["quotas"] = [{"downstream": "openai:gpt-4o", "calls": 100, "seconds": 600}]
    await stage.publish({"id": "e"})
    worker = await stage.spawn(definition)
    await until(lambda: len(shop.at("model")) == 2)
    worker.signal(signal.SIGKILL)
    worker = await stage.spawn(definition)
    (request,) = await stage.requests()
    worker.signal(signal.SIGKILL)
    await stage.client.approve(request["task_id"], by="lead", arguments={"amount": 5})
    await stage.run(definition)
    outcome = await stage.outcome()
    assert (outcome["output"], counts(shop), shop.at("refund")[0].json["amount"]) == (
        "Refunded, 2.",
        [4, 2, 1],
        5,
    )
    assert (outcome["usage"]["model_calls"], outcome["usage"]["input_tokens"]) == (3, 300)
    await stage.task("e", status="completed")
    assert (await stage.client.costs())["total"]["cost"] == pytest.approx(0.3)
    assert "lead" in [row["by"] for row in await stage.client.audit(request["task_id"])]
    (window,) = await stage.redis.keys(f"*{stage.namespace}:quota:openai:gpt-4o*:sum")
    assert await stage.redis.get(window) == b"4"


async def test_typed_output_and_the_frameworks_own_approvals(shop, framework):
    if framework == "own_graph":
        pytest.skip("test_langgraph.py has a graph's own interrupts")
    shop.routes["model"] = fickle([LOOK], [PAY], '{"refunded": true}')
    own = Shop(guarded=("order", "refund"), output=Verdict)
    definition = app_of(handler(framework, own, writes=ASKS))
    result = await simulate_async(definition, {}, approve=True, crash_after=range(99))
    assert (result.output, counts(shop)) == ({"refunded": True}, [3, 1, 1])
    assert [request["tool"] for request in result.requests] == ["order", "refund"]
    await simulate_async(definition, {}, approve=lambda request: request["tool"] == "order")
    assert ("A person rejected" in told(shop)[-1], counts(shop)[2]) == (True, 1)


async def test_a_sub_agents_turns_and_writes_are_journaled_too(shop, framework):
    inner = getattr(Shop(path="inner"), framework)()

    async def escalate(problem: str) -> str:
        """Ask the specialist."""
        if framework == "pydantic_ai":
            return (await inner.run(problem)).output
        if framework == "openai_agents":
            from agents import Runner

            return (await Runner.run(inner, problem)).final_output
        return (await inner.ainvoke({"messages": [("user", problem)]}))["messages"][-1].content

    both = [("escalate", {"problem": name}) for name in ("one", "two")]
    shop.routes |= {"model": fickle(both, "Done."), "inner": fickle([PAY], "Paid.")}
    writes = {"refund": {"business_key": "arguments.order"}}
    outer = handler(framework, Shop([escalate]), writes=writes, subagents={"escalate": inner})
    waiting = await simulate_async(app_of(outer), {})
    result = await simulate_async(app_of(outer), journal=waiting.journal, approve=True)
    assert (result.output, told(shop)) == ("Done.", ["Paid."] * 2)
    assert [len(shop.at(route)) for route in ("model", "inner", "refund")] == [2, 4, 1]


async def test_the_agent_still_runs_as_it_did_outside_a_task(shop, framework):
    def plain(id: str) -> str:
        """Look an order up."""
        return "fine"

    shop.routes["model"] = fickle([("plain", {"id": "A"})], "Done.")
    agent = handler(framework, Shop([plain]), reads=["plain"]).agent
    if framework == "openai_agents":
        from agents import Runner

        await Runner.run(agent, "Hi")
    else:
        await (agent.run("Hi") if framework == "pydantic_ai" else agent.ainvoke({"messages": "Hi"}))
    assert told(shop) == ["fine"]


async def test_a_write_is_not_sent_once_the_handler_has_given_the_agent_up(shop, framework):
    shop.routes["model"], inner = fickle([PAY], "Done."), handler(framework, writes=ASKS)

    async def handle(task):
        running = asyncio.ensure_future(inner.run(task))
        await task.wait_for_signal("stop")
        running.cancel()
        await task.sleep(60)

    first = await simulate_async(app_of(handle), {}, stop_at_wait=True)
    how = {"journal": first.journal, "signals": [(0, "stop")], "approve": True}
    result = await simulate_async(app_of(handle), **how)
    assert (len(first.requests), result.status, shop.at("refund")) == (1, "completed", [])


async def test_a_number_is_one_business_key_however_the_model_writes_it(shop, framework):
    paid = []

    async def refund(order: int) -> bool:
        """Refund."""
        return bool(paid.append(order))

    shop.routes["model"] = fickle(*([("refund", {"order": n})] for n in (7, "07", 7.0)), "Done.")
    writes = {"refund": {"approval": "never", "business_key": "arguments.order"}}
    await simulate_async(app_of(handler(framework, Shop(tools=[order, refund]), writes=writes)), {})
    assert paid == [7]


async def test_nobody_is_asked_to_approve_a_call_without_its_arguments(shop, framework):
    shop.routes["model"] = fickle([("refund", {"x": 1})], "Done.")
    result = await simulate_async(app_of(handler(framework, writes=ASKS)), {})
    assert (result.status, result.requests) == ("completed", [])


async def test_an_outage_is_seen_through_a_librarys_own_exception(shop, framework):
    async def order(id: str) -> bytes:
        """Look."""
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()

    shop.routes["model"] = fickle([LOOK], "Done.")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = await simulate_async(app_of(handler(framework, Shop(tools=[order, refund]))), {})
    assert (result.status, len(shop.at("model"))) == ("waiting", 1)


async def test_a_scripted_model_is_not_ignored_in_silence(shop, framework):
    with pytest.raises(SteplineError, match="asks its own model"):
        await simulate_async(app_of(handler(framework)), {}, model=ScriptedModel("Hi."))
