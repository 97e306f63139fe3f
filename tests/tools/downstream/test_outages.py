"""A service that is down pauses work and says why. It makes no dead letters."""

import pytest

from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.handlers import obey
from tests.support.waiting import until
from tests.support.world import DROP, in_turn, says, status

MODEL_OUTAGES = {
    "refuses the API key": status(401, {"error": {"message": "Incorrect key: sk-test-123456"}}),
    "out of credit": status(429, {"error": {"code": "insufficient_quota", "message": "Quota."}}),
    "does not know this model": status(404, {"error": {"code": "model_not_found"}}),
    "lacks permission": status(403, {"error": {"message": "Not in your region."}}),
    "HTTP 500": status(500),
    "overloaded": {"error": {"type": "overloaded_error", "message": "Sent with status 200."}},
    "broke": DROP,
}


def is_paused(task):
    return "unavailable" in (task["why"] or "")


@pytest.mark.parametrize("reason", MODEL_OUTAGES)
async def test_a_model_outage_pauses_the_agent(stage, world, reason):
    world.routes["model"] = MODEL_OUTAGES[reason]
    await stage.publish(*({"id": n} for n in range(30)))
    model = {"api_key": "sk-test-123456"}
    bounds = {"max_in_flight": 2, "max_parked_in_outage": 8}
    await stage.run(model_app(world, model=model, event_id="/id", **bounds))
    task = await stage.task("0", is_paused)
    assert reason in task["why"]
    assert "sk-test" not in str(task)
    assert reason in " ".join(await stage.held_up("max_parked_in_outage"))
    assert 8 <= len(await stage.client.tasks()) <= 8 + 2
    assert (await stage.committed())[0] <= 8 + 2

    world.routes["model"] = says("back")
    assert {outcome["output"] for outcome in (await stage.outcomes(30)).values()} == {"back"}
    assert await stage.records("dead-letters") == []


async def test_a_setting_that_the_model_always_rejects_does_not_drain_the_topic(stage, world):
    world.routes["model"] = status(400, {"error": {"message": "Unsupported parameter."}})
    await stage.publish(*({"id": n} for n in range(30)))
    await stage.run(model_app(world, event_id="/id", max_in_flight=1))
    assert "Unsupported parameter" in (await stage.task("2", is_paused))["why"]
    assert len(await stage.messages("dead-letters", 2)) == 2


HOPELESS = {
    "beyond the rate limit": (429, {"message": "Request too large. Tokens: Limit 3, Requested 4."}),
    "beyond the limit in a header": (429, {"message": "Slow down."}),
    "flagged": (403, {"code": 403, "metadata": {"reasons": ["x"], "flagged_input": "…"}}),
    "blocked by a firewall": (403, {"message": "Forbidden."}),
    "rejected": (400, {"message": "Not that."}),
    "crashing the server": (500, {"message": "Oops."}),
}


@pytest.mark.parametrize("kind", HOPELESS)
async def test_hopeless_requests_fail_and_free_their_slots(stage, world, kind):
    code, error = HOPELESS[kind]
    refusal = status(code, {"error": error}, x_ratelimit_limit_tokens="300")
    world.routes["model"] = lambda request: (
        refusal if b"hopeless" in request.body else says("Fine.")
    )
    await stage.publish(*({"id": n, "text": "hopeless " * 500} for n in range(6)))
    await stage.publish(*({"id": n} for n in range(6, 16)))
    await stage.run(model_app(world, event_id="/id", max_in_flight=3))
    outcomes = await stage.outcomes(16)
    assert [outcomes[str(n)]["status"] for n in range(16)] == ["failed"] * 6 + ["completed"] * 10


async def test_one_request_that_always_fails_is_not_taken_for_an_outage(stage, world):
    world.routes["model"] = lambda r: status(500) if r.event["id"] == "bad" else says("fine")
    await stage.publish({"id": "bad"})
    await stage.run(model_app(world, event_id="/id"))
    await stage.task("bad", is_paused)
    await stage.publish({"id": "good"})
    outcomes = await stage.outcomes(2)
    assert (outcomes["bad"]["cause"], outcomes["good"]["status"]) == ("model_failed", "completed")


async def test_one_success_frees_every_request_that_looked_like_an_outage(stage, world):
    world.routes["crm"] = lambda request: {} if request.query["id"] == "good" else status(500)
    bad, good = (
        [{"id": n, "do": [["crm", {"id": n}]]} for n in ids] for ids in ("abcde", ["good"])
    )
    await stage.publish(*bad)
    await stage.run(app({"crm": read_tool(world, "crm")}, handler=obey, event_id="/id"))
    await stage.task("e", is_paused)
    await stage.publish(*good)
    await stage.outcomes(6)
    assert len(await stage.messages("dead-letters")) == 5


async def test_bugs_in_a_function_are_never_taken_for_an_outage(stage):
    async def handle(task):
        await task.step("look up", lambda: {}["missing"] if task.event else next(iter([])))

    await stage.publish(*[0, 1] * 5)
    await stage.run(app(handler=handle))
    assert {outcome["cause"] for outcome in (await stage.outcomes(10)).values()} == {"step_failed"}


@pytest.mark.parametrize("make_tool", [read_tool, write_tool])
async def test_a_tool_whose_server_is_down_waits_and_asks_nobody(stage, world, make_tool):
    world.routes["crm"] = {"id": "x"}
    await world.stop()
    await stage.publish(*({"id": n, "do": [["crm", {"n": n}]]} for n in range(10)))
    await stage.run(app({"crm": make_tool(world, "crm")}, handler=obey, event_id="/id"))
    assert "cannot connect" in (await stage.task("9", is_paused))["why"]
    await world.start()
    assert {outcome["status"] for outcome in (await stage.outcomes(10)).values()} == {"completed"}
    assert len(world.received) == 10
    assert await stage.records("approvals") == []


async def test_retry_after_is_honoured(stage, world):
    world.routes["model"] = in_turn(status(429, retry_after="1.503"), says("done"))
    await stage.publish({})
    await stage.run(model_app(world))
    await stage.outcome()
    first, second = world.received
    assert second.at - first.at >= 1.5


async def test_a_long_back_off_parks_the_task_and_frees_its_offset(stage, world):
    world.routes |= {"busy": status(429, retry_after="600"), "flaky": status(500)}
    tools = {name: read_tool(world, name, downstream=name) for name in world.routes}
    await stage.publish(*({"id": name, "do": [[name, {}]]} for name in tools))
    await stage.run(app(tools, {"retry_backoff": [600]}, handler=obey, event_id="/id"))
    await stage.lag_is_zero()
    assert [task["status"] for task in await stage.client.tasks()] == ["waiting", "waiting"]
    assert len(world.received) == 2


async def test_a_paused_task_can_be_cancelled(stage, world):
    world.routes["model"] = status(503)
    await stage.publish({"id": "e"})
    await stage.run(model_app(world, event_id="/id"))
    await until(lambda: world.received)
    await stage.client.cancel((await stage.task("e"))["task_id"], by="on-call")
    assert (await stage.outcome())["reason"] == "Cancelled by on-call."
