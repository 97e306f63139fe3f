"""A service's trouble stops only the work that needs it, and only for those whom it concerns."""

import asyncio
import time
from collections import Counter

import psutil
import pytest

from stepline import App, StepFailed, Unavailable
from stepline.testing import FakeTool, simulate_async
from stepline.tools.kinds.functions import MOST_HUNG_THREADS
from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.waiting import until
from tests.support.world import DROP, says, status

OBEY = "tests.support.handlers:obey"


def calling(tool, ids):
    return ({"id": n, "do": [[tool, {"id": n}]]} for n in ids)


def named(prefix, count):
    return [f"{prefix}{n}" for n in range(count)]


def of_tenant(name):
    return {"headers": [("stepline-tenant", name.encode())]}


def statuses(outcomes):
    return Counter((name.rstrip("0123456789"), o["status"]) for name, o in outcomes.items())


def most_in_a_second(requests):
    times = [request.at for request in requests]
    return max(sum(at <= other < at + 1 for other in times) for at in times)


def good_if_named_so(request):
    return {} if request.query["id"].startswith("good") else status(500)


@pytest.mark.parametrize("slots", [4, 100])
async def test_good_events_get_past_a_run_of_bad_ones_which_then_fail(stage, world, slots):
    world.routes["crm"] = good_if_named_so
    tools = {"crm": read_tool(world, "crm")}
    await stage.publish(*calling("crm", named("bad", 130) + named("good", 50)))
    await stage.spawn(app(tools, handler=OBEY, event_id="/id", max_in_flight=slots))
    outcomes = await stage.outcomes(180)
    assert statuses(outcomes) == {("bad", "failed"): 130, ("good", "completed"): 50}


async def test_a_500_for_one_tenant_is_its_outage_whatever_the_others_get(stage, world):
    world.routes["crm"] = good_if_named_so
    tools = {"crm": read_tool(world, "crm")}
    await stage.publish(*calling("crm", named("down", 40)), **of_tenant("a"))
    await stage.spawn(app(tools, handler=OBEY, event_id="/id", max_in_flight=10))
    await stage.held_up("(for a)")
    for count, name in enumerate(named("good", 8), 1):
        calls_before = len(world.received)
        await stage.publish(*calling("crm", [name]), **of_tenant("b"))
        assert statuses(await stage.outcomes(count)) == {("good", "completed"): count}
        await until(lambda calls_before=calls_before: len(world.received) > calls_before + 1)
    world.routes["crm"] = {}
    outcomes = await stage.outcomes(48)
    assert statuses(outcomes) == {("down", "completed"): 40, ("good", "completed"): 8}


async def test_and_so_after_a_restart(stage, world):
    world.routes["crm"] = status(500)
    definition = app({"crm": read_tool(world, "crm")}, handler=OBEY, event_id="/id")
    await stage.publish(*calling("crm", named("bad", 130) + named("good", 50)))
    worker = await stage.spawn(definition)
    await stage.lag_is_zero()
    worker.stop(0)
    world.routes["crm"] = good_if_named_so
    await stage.spawn(definition)
    outcomes = await stage.outcomes(180)
    assert statuses(outcomes) == {("bad", "failed"): 130, ("good", "completed"): 50}


async def test_and_so_for_a_model_that_rejects_them_and_its_canary_too(stage, world):
    rejection = status(400, {"error": {"message": "Not that."}})
    world.routes["model"] = lambda r: says("fine") if b"good" in r.body else rejection
    await stage.publish(*({"id": n} for n in named("bad", 130) + named("good", 50)))
    await stage.spawn(model_app(world, event_id="/id", max_in_flight=10))
    outcomes = await stage.outcomes(180)
    assert statuses(outcomes) == {("bad", "failed"): 130, ("good", "completed"): 50}


async def test_a_service_that_recovers_and_relapses_makes_no_dead_letters(stage, world):
    answers = 0

    def answer(_):
        nonlocal answers
        answers -= 1
        return {} if answers >= 0 else status(500)

    world.routes["crm"] = answer
    await stage.publish(*calling("crm", named("e", 300)))
    tools = {"crm": read_tool(world, "crm")}
    await stage.spawn(app(tools, {"retry_backoff": [0.3]}, handler=OBEY, event_id="/id"))
    await stage.lag_is_zero()
    answers = 60
    await until(lambda: answers < -30)
    answers = 1000
    assert statuses(await stage.outcomes(300)) == {("e", "completed"): 300}


@pytest.mark.parametrize("fault", ["503", "hang"])
async def test_tasks_that_do_not_need_a_broken_tool_go_on(stage, world, fault):
    world.routes |= {"crm": {}, "erp": status(503) if fault == "503" else lambda _: world.held({})}
    tools = {name: read_tool(world, name, timeout_seconds=100) for name in world.routes}
    await stage.publish(
        *({"id": n, "do": [["crm" if n % 10 else "erp", {"id": n}]]} for n in range(1500))
    )
    await stage.spawn(app(tools, handler=OBEY, event_id="/id"))
    assert all(int(name) % 10 for name in await stage.outcomes(1350))
    await stage.held_up("tool erp is unavailable")
    assert len(world.at("erp")) < 75

    before, world.routes["erp"] = len(world.at("erp")), {}
    world.released.set()
    assert {outcome["status"] for outcome in (await stage.outcomes(1500)).values()} == {"completed"}
    if fault == "503":
        first, *rest = world.at("erp")[before:]
        assert sum(request.at < first.at + 1 for request in rest) < 50  # They return gradually.
    assert (await stage.client.agents())[0]["held_up"] == []


@pytest.mark.parametrize("tenants_down", [1, 40])
async def test_a_tool_that_is_down_for_some_tenants_serves_another(stage, world, tenants_down):
    world.routes["crm"] = lambda r: {} if r.query["id"].startswith("good") else status(503)
    for number, event in enumerate(calling("crm", named("bad", 200))):
        await stage.publish(event, **of_tenant(f"down{number % tenants_down}"))
    await stage.spawn(app({"crm": read_tool(world, "crm")}, handler=OBEY, event_id="/id"))
    await stage.lag_is_zero()
    parked_at = time.time()
    await until(lambda: sum(request.at > parked_at for request in world.received) > 5)
    await stage.publish(*calling("crm", named("good", 40)), **of_tenant("well"))
    assert statuses(await stage.outcomes(40)) == {("good", "completed"): 40}
    probes = [r for r in world.received if r.at > parked_at and r.query["id"].startswith("bad")]
    if tenants_down > 1:  # After a success, a tenant is known to be down only by its own faults.
        first_good = next(r.at for r in world.received if r.query["id"].startswith("good"))
        probes = [request for request in probes if request.at < first_good]
    assert most_in_a_second(probes) <= 2


@pytest.mark.parametrize("code", [429, 503])
async def test_retry_after_on_a_tenants_own_credential_holds_only_that_tenant(stage, world, code):
    world.routes["crm"] = lambda request: (
        status(code, retry_after="600") if request.headers["x-key"] == "limited" else {}
    )
    own_key = {"headers": {"x-key": "{tenant}"}, "bind": {"tenant": "identity.tenant"}}
    await stage.publish(*calling("crm", named("held", 1)), **of_tenant("limited"))
    await stage.spawn(
        app({"crm": read_tool(world, "crm", **own_key)}, handler=OBEY, event_id="/id")
    )
    await stage.lag_is_zero()
    await stage.publish(*calling("crm", named("held", 20)[1:]), **of_tenant("limited"))
    await stage.publish(*calling("crm", named("free", 20)), **of_tenant("other"))
    assert statuses(await stage.outcomes(20)) == {("free", "completed"): 20}
    assert len(world.received) == 21


async def test_events_behind_parked_keys_count_towards_the_bound_and_keep_their_order(stage, world):
    world.routes["crm"] = status(503)
    agent = {"max_in_flight": 5, "max_parked_in_outage": 40, "hold_key_while_waiting": False}
    await stage.publish(*calling("crm", range(300)), key=lambda event: str(event["id"] % 3))
    await stage.spawn(app({"crm": read_tool(world, "crm")}, handler=OBEY, event_id="/id", **agent))
    await stage.held_up("max_parked_in_outage")
    await until(lambda: len(world.received) > 5)
    assert (await stage.client.agents())[0]["unfinished"] <= 40 + 5
    world.routes["crm"] = {}
    ended = list(map(int, await stage.outcomes(300)))
    assert [[n for n in ended if n % 3 == key] for key in range(3)] == [
        list(range(key, 300, 3)) for key in range(3)
    ]


async def test_a_branch_that_waits_for_a_service_goes_on_while_its_sibling_works(stage, world):
    async def handle(task):
        async def then_release():
            await task.call("crm")
            world.released.set()

        await asyncio.gather(then_release(), task.call("slow"))

    world.routes["slow"] = lambda _: world.held({})
    world.routes["crm"] = lambda _: status(503) if len(world.at("crm")) == 1 else {}
    tools = {name: read_tool(world, name, timeout_seconds=100) for name in world.routes}
    await stage.publish({})
    await stage.run(app(tools, handler=handle))
    assert (await stage.outcome())["status"] == "completed"


async def test_hung_threads_are_bounded_per_tool(stage, world):
    world.routes["crm"] = {}
    hangs = {"effect": "read", "python": "tests.support.handlers:hangs", "timeout_seconds": 0.05}
    tools = {"hangs": hangs, "crm": read_tool(world, "crm")}
    definition = app(tools, handler=OBEY, event_id="/id", max_in_flight=10)
    worker = await stage.spawn(definition)
    before = psutil.Process(worker.process.pid).num_threads()

    async def hang_more():
        # Each success of the other half shows that the tool is up, so the breaker stays closed.
        await stage.publish(
            *({"id": time.time_ns(), "do": [["hangs", {"n": n}]]} for n in [0, 1] * 5)
        )
        return "still hold their threads" in str(await stage.client.agents())

    await until(hang_more)
    assert psutil.Process(worker.process.pid).num_threads() - before <= MOST_HUNG_THREADS + 2 * 10
    await stage.publish(*calling("crm", ["other"]))
    await stage.task("other", status="completed")


async def gives_up(task):
    soon = task.options(max_outage_seconds=task.event["seconds"])
    try:
        return await (soon.call("crm") if task.event["is_call"] else soon.step("look", down))
    except StepFailed as error:
        return error.cause


def down():
    raise Unavailable("It is down.")


@pytest.mark.parametrize("is_call", [True, False])
async def test_an_outage_becomes_an_error_after_the_given_time(stage, world, is_call):
    world.routes["crm"] = status(503)
    definition = app({"crm": read_tool(world, "crm")}, handler=gives_up, event_id="/id")
    await stage.publish({"id": "e", "seconds": 1.5, "is_call": is_call})
    await stage.run(definition)
    assert (await stage.outcome())["output"] == "outage"
    journal = {entry["kind"]: entry for entry in (await stage.task("e"))["journal"]}
    assert journal["failure"]["at"] > journal["timer"]["at"]

    event = {"id": "e", "seconds": 86_400, "is_call": is_call}
    fakes = {"crm": FakeTool(Unavailable("It is down."))}
    result = await simulate_async(App.model_validate(definition), event, tools=fakes)
    assert result.output == "outage"


async def test_but_never_for_a_write_in_doubt(stage, world):
    world.routes["crm"] = lambda _: {"id": "x"} if len(world.received) > 3 else status(503)
    tools = {"crm": write_tool(world, "crm", idempotent=True)}
    await stage.publish({"seconds": 0.1, "is_call": True})
    await stage.run(app(tools, handler=gives_up))
    assert (await stage.outcome())["output"] == {"id": "x"}
    assert len({request.headers["X-Idempotency-Key"] for request in world.received}) == 1
    assert await stage.records("approvals") == []


def with_fallback(world, **second):
    definition = model_app(world, event_id="/id")
    first = definition["agents"]["a"]["model"]
    second = {"name": "openai:spare", "base_url": f"{world.url}/spare"} | second
    definition["agents"]["a"]["model"] = [first, second]
    return definition


async def answered_by(stage, event_id):
    task = await stage.task(event_id, status="completed")
    return [entry["value"]["model"] for entry in task["journal"] if entry["kind"] == "model"]


@pytest.mark.parametrize("fault", [status(503), status(500), status(429, retry_after="2"), DROP])
async def test_a_turn_goes_to_the_first_model_that_is_up(stage, world, fault):
    world.routes |= {"model": fault, "spare": says("spare", prompt_tokens=500)}
    await stage.publish(*({"id": n} for n in range(20)))
    await stage.spawn(with_fallback(world))
    assert {outcome["output"] for outcome in (await stage.outcomes(20)).values()} == {"spare"}
    assert await answered_by(stage, "7") == ["openai:spare"]
    used = {row["name"]: row for row in (await stage.client.costs())["by"]["model"]}
    assert used["openai:spare"]["input_tokens"] == 20 * 500

    world.routes["model"] = says("first")

    async def has_returned():
        await stage.publish({"id": (event_id := str(time.time_ns()))})
        return await answered_by(stage, event_id) == ["openai:test"]

    await until(has_returned)
    spared = len(world.at("spare"))
    assert await has_returned()
    assert len(world.at("spare")) == spared


@pytest.mark.parametrize("second", [{}, {"context_tokens": 10}], ids=["down", "too small"])
async def test_a_turn_that_no_fallback_takes_waits_for_the_first_model(stage, world, second):
    world.routes |= {"model": status(503), "spare": status(503)}
    await stage.publish({"id": "e"})
    await stage.spawn(with_fallback(world, **second))
    await stage.held_up("model openai:test is unavailable")
    world.routes["model"] = says("first")
    assert await answered_by(stage, "e") == ["openai:test"]
