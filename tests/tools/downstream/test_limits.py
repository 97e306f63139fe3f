"""Quotas, Retry-After and budgets, which hold across workers."""

import asyncio
import contextlib
import time
import uuid
from collections import deque
from email.utils import formatdate

import pytest

from stepline.state.redis.batching import Script
from stepline.state.redis.meters import Meters, Window
from stepline.tools.downstream.statuses import retry_after
from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.handlers import obey
from tests.support.quota_clock import QuotaClock, clocked_script
from tests.support.waiting import until
from tests.support.world import calls, in_turn, says, status

OBEY = "tests.support.handlers:obey"


def reads(ids, **more):
    return ({"id": n, "do": [["crm", {"id": n}]]} | more for n in ids)


def twenty_a_second(world):
    tools = {"crm": read_tool(world, "crm", downstream="crm")}
    quotas = [{"downstream": "crm", "calls": 20, "seconds": 1}]
    return app(tools, handler=OBEY, event_id="/id") | {"quotas": quotas}


async def two_workers(stage, definition, **options):
    await stage.create_topic(partitions=6)
    workers = [await stage.spawn(definition, **options) for _ in range(2)]
    await workers[0].logs("assigned", 2)
    return workers


@pytest.fixture
async def clock(stage, monkeypatch):
    monkeypatch.setattr(Script, "of", staticmethod(clocked_script))
    clock = QuotaClock(stage.redis)
    await clock.set(0)
    return clock


@pytest.fixture
def meters(stage):
    return stage.client._store.meters


CALLS = Window("calls", limit=20, length_ms=1000, cost=1)


async def offer(meters, count, window=CALLS, *, settled=True):
    """Of so many calls at once: those that get in, and the waits that the others are told."""
    ids = [uuid.uuid4().hex for _ in range(count)]
    replies = await asyncio.gather(*(meters.admit("crm", call, [window]) for call in ids))
    admitted = [call for call, (wait, _) in zip(ids, replies, strict=True) if not wait]
    for call in admitted if settled else ():
        await meters.settle("crm", call, {window: window.cost})
    return admitted, {wait for wait, _ in replies if wait}


async def test_a_window_slides_and_gives_exactly_its_quota(clock, meters):
    for ms, offered, expected, waits in [
        (0, 12, 12, set()),
        (400, 50, 8, {601}),
        (1000, 50, 0, {1}),
        (1001, 50, 12, {400}),
        (1400, 50, 0, {1}),
        (1401, 50, 8, {601}),
        (60_000, 50, 20, {1001}),  # Unused room is not saved up.
    ]:
        await clock.set(ms)
        admitted, told = await offer(meters, offered)
        assert (ms, len(admitted), told) == (ms, expected, waits)


async def test_a_window_begins_when_its_call_is_settled_or_after_ten_seconds(clock, meters):
    admitted, _ = await offer(meters, 20, settled=False)
    for ms in (3000, 3500):  # The repeat must not move it.
        await clock.set(ms)
        for call in admitted[:5]:
            await meters.settle("crm", call, {CALLS: 1})
    for ms, expected in [(4000, 0), (4001, 5), (11_000, 5), (11_001, 15)]:
        await clock.set(ms)
        assert (ms, len((await offer(meters, 50))[0])) == (ms, expected)


async def test_a_true_cost_replaces_its_estimate(clock, meters):
    tokens = Window("tokens", limit=1000, length_ms=1000, cost=100)
    admitted, _ = await offer(meters, 50, tokens)
    assert len(admitted) == 10
    for call in admitted:
        await meters.settle("crm", call, {tokens: 30})
    assert len((await offer(meters, 50, tokens))[0]) == 7


async def test_two_workers_use_exactly_the_quota_of_each_window(stage, world, clock):
    world.routes["crm"] = {}
    workers = await two_workers(stage, twenty_a_second(world), module="tests.support.quota_clock")
    await stage.publish(*reads(range(100)))
    for full in range(1, 5):
        await stage.outcomes(20 * full)
        await clock.set(1001 * full - 1)  # The last millisecond of the window.
        await clock.asked_again(3)  # So one of the two has had its answer, and come back.
        assert len(world.received) == 20 * full
        await clock.set(1001 * full)
    outcomes = await stage.outcomes(100)
    assert {outcome["status"] for outcome in outcomes.values()} == {"completed"}
    assert len(world.received) == 100
    for worker in workers:
        await worker.logs("finished")


@pytest.fixture
async def has_stalled():
    """Whether this process, and so the server in it, has just stood still for over 0.25 s."""
    beats = deque([time.monotonic()], maxlen=4)

    async def beat():
        while True:
            await asyncio.sleep(0.02)
            beats.append(time.monotonic())

    beating = asyncio.create_task(beat())
    yield lambda: time.monotonic() - beats[0] > 0.25
    beating.cancel()


async def test_two_workers_never_exceed_a_quota_in_real_time(stage, world, has_stalled):
    window, refused = deque(), []

    def limited(request):
        if has_stalled():
            return {}  # It came at some time during the stall, so `at` is too late.
        while window and window[0] <= request.at - 1:
            window.popleft()
        if len(window) >= 20:
            refused.append(request)
            return status(429)
        window.append(request.at)
        return {}

    world.routes["crm"] = limited
    workers = await two_workers(stage, twenty_a_second(world))
    await stage.publish(*reads(range(160)))
    outcomes = await stage.outcomes(160)
    assert {outcome["status"] for outcome in outcomes.values()} == {"completed"}
    assert (refused, len(world.received)) == ([], 160)
    assert all(worker.lines("finished") for worker in workers)


async def test_a_call_that_leaves_late_still_has_its_whole_window(stage, world, monkeypatch):
    admit, delays = Meters.admit, iter([1.2])

    async def first_reply_is_late(*arguments):
        reply = await admit(*arguments)
        await asyncio.sleep(next(delays, 0))  # As when Redis waits for its disk.
        return reply

    monkeypatch.setattr(Meters, "admit", first_reply_is_late)
    world.routes["crm"] = {}
    tools = {"crm": read_tool(world, "crm", downstream="crm")}
    definition = app(tools, handler=obey, event_id="/id")
    definition["quotas"] = [{"downstream": "crm", "calls": 1, "seconds": 1}]
    await stage.publish(*reads(range(2)))
    await stage.run(definition)
    await stage.outcomes(2)
    assert world.received[1].at - world.received[0].at >= 1


async def gives_up_at_once(task):
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(obey(task), 0.2)


async def test_a_call_that_is_given_up_does_not_keep_its_room(stage, world, monkeypatch):
    monkeypatch.setattr("stepline.state.redis.meters._UNSETTLED_MS", 600_000)
    world.routes["crm"] = lambda _: world.held({})
    tools = {"crm": read_tool(world, "crm", downstream="crm")}
    definition = app(tools, handler=gives_up_at_once)
    definition["quotas"] = [{"downstream": "crm", "calls": 1, "seconds": 0.1}]
    await stage.run(definition)

    async def called_twice():
        await stage.publish(*reads([0]))
        return len(world.received) > 1

    await until(called_twice)


async def test_a_slow_reply_does_not_keep_its_room(stage, world, monkeypatch):
    monkeypatch.setattr("stepline.state.redis.meters._UNSETTLED_MS", 600_000)
    world.routes["crm"] = lambda _: world.held({})
    patient = {"timeout_seconds": 600, "header_timeout_seconds": 600}
    tools = {"crm": read_tool(world, "crm", downstream="crm", **patient)}
    definition = app(tools, handler=obey, event_id="/id")
    definition["quotas"] = [{"downstream": "crm", "calls": 1, "seconds": 1}]
    await stage.publish(*reads(range(2)))
    await stage.run(definition)
    await until(lambda: len(world.received) == 2)
    assert await stage.outcomes() == {}


@pytest.mark.parametrize("per", [None, "tenant"])
async def test_one_tenants_backlog_does_not_starve_another(stage, world, per):
    world.routes["crm"] = {}
    tools = {"crm": read_tool(world, "crm", downstream="crm")}
    identity = {"tenant": "event.tenant"}
    definition = app(tools, handler=obey, event_id="/id", identity=identity, max_in_flight=20)
    definition["quotas"] = [{"downstream": "crm", "per": per, "calls": 5, "seconds": 1}]
    await stage.publish(*reads(range(200), tenant="large"), *reads(["late"], tenant="small"))
    await stage.run(definition)
    await stage.task("late", status="completed")
    assert len(world.received) < 60


async def test_a_token_quota_defers_a_models_turn(stage, world):
    world.script(says("done", prompt_tokens=100, completion_tokens=900))
    definition = model_app(world, model={"max_output_tokens": 900}, event_id="/id")
    definition["quotas"] = [{"downstream": "openai:test", "tokens": 2500, "seconds": 3600}]
    await stage.publish(*({"id": n} for n in range(3)), key="in order")
    await stage.run(definition)
    task = await stage.task("2", status="waiting")
    assert ("quota of openai:test" in task["why"], len(world.received)) == (True, 2)


async def test_retry_after_holds_every_worker(stage, world):
    world.routes["crm"] = in_turn(status(429, retry_after="600"), {})
    definition = app({"crm": read_tool(world, "crm")}, handler=obey, event_id="/id")
    await stage.publish(*reads(["first"]))
    worker = await stage.run(definition)
    await stage.task("first", status="waiting")
    await worker.stop()
    await stage.publish(*reads(["second"]))
    await stage.run(definition)
    assert "Retry-After" in (await stage.task("second", status="waiting"))["why"]
    assert len(world.received) == 1


def test_retry_after_as_a_date_a_fraction_or_nonsense():
    assert 50 < retry_after(formatdate(time.time() + 60, usegmt=True)) <= 60
    given = ["0.503", "99999999", "-5", "soon", "nan"]
    assert list(map(retry_after, given)) == [0.503, 3600, 0, None, None]


async def test_a_spent_budget_moves_its_task_type_to_a_cheaper_model(stage, world):
    world.routes["model"] = lambda r: says(r.json["model"], prompt_tokens=10, completion_tokens=90)
    prices = {"prices": {"input": 10_000, "output": 10_000}}
    cheaper = {"name": "openai:cheap", "base_url": f"{world.url}/model"} | prices
    budget = {"task_type": "bulk", "money": 1.5, "then": "cheaper_model", "model": cheaper}
    types = ["bulk", "bulk", "urgent", "bulk"]
    await stage.publish(*({"id": n, "type": t} for n, t in enumerate(types)), key="in order")
    agent = {"event_id": "/id", "task_type": "event.type", "budgets": [budget]}
    await stage.run(model_app(world, model=prices, **agent))
    assert [o["output"] for o in (await stage.outcomes(4)).values()] == ["test"] * 3 + ["cheap"]


async def test_a_spent_budget_can_leave_only_reads(stage, world):
    world.routes |= {"crm": {}, "mail": {"id": "m"}}
    world.script(calls(("crm", {}), ("mail", {})), says("done"))
    tools = {"crm": read_tool(world, "crm"), "mail": write_tool(world, "mail")}
    await stage.publish({})
    await stage.run(model_app(world, tools, budgets=[{"calls": 1, "then": "read_only"}]))
    await stage.outcome()
    assert [r.get("cause") for r in world.at("model")[-1].results] == [None, "over_budget"]


async def test_a_spent_budget_can_ask_a_person(stage, world):
    world.script(says("done", prompt_tokens=60, completion_tokens=60))
    await stage.publish(*({"id": n} for n in range(3)), key="in order")
    await stage.run(model_app(world, event_id="/id", budgets=[{"tokens": 100}]))
    (request,) = await stage.requests()
    assert "120 of 100 tokens" in (await stage.cli("approvals", "list"))[1]
    await stage.client.approve(request["task_id"], by="lead")
    await until(lambda: len(world.received) == 2)
    await stage.client.reject((await stage.requests())[0]["task_id"], by="lead", reason="")
    assert [o["cause"] for o in (await stage.outcomes(3)).values()] == [None, None, "over_budget"]
