"""No write arrives twice at a server that ignores idempotency keys."""

import signal
from collections import Counter

from tests.support.apps import app, model_app, write_tool
from tests.support.waiting import until
from tests.support.world import DROP, calls, says

OBEY = "tests.support.handlers:obey"
METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


def arrivals(world):
    return Counter(r.query.get("id") or r.json["id"] for r in world.at("write"))


async def test_kills_and_dropped_connections_around_a_write_for_every_method(stage, world):
    # For each moment: how often the write arrives, and whether a person must be asked.
    moments = {
        "before intent1": (1, False),
        "after intent1": (0, True),
        "in flight": (1, True),
        "dropped connection": (1, True),
        "before turn1/call1": (1, True),
        "after turn1/call1": (1, False),
    }

    def server(request):
        name = request.query.get("id") or request.json["id"]
        if name.startswith("dropped"):
            return DROP
        return world.held({"id": name}) if name.startswith("in flight") else {"id": name}

    world.routes["write"] = server
    world.script(lambda r: calls((r.event["id"].partition("#")[2], r.event)), says("done"))
    tools = {method: write_tool(world, "write", method) for method in METHODS}
    definition = model_app(world, tools, event_id="/id")
    cases = {f"{moment}#{method}": moments[moment] for moment in moments for method in METHODS}
    # The drops come last, or they would count as an outage and hold the others back.
    await stage.publish(*({"id": name} for name in cases if not name.startswith("dropped")))
    victim = await stage.spawn(definition, holding=True)
    await victim.logs("halted", 4 * len(METHODS))
    await until(lambda: len(world.at("write")) == 3 * len(METHODS))
    victim.signal(signal.SIGKILL)
    await stage.spawn(definition)
    await stage.outcomes(2 * len(METHODS))
    await stage.publish(*({"id": name} for name in cases if name.startswith("dropped")))

    requests = await stage.requests(4 * len(METHODS))
    await stage.lag_is_zero()
    assert {r["event_id"] for r in requests} == {name for name, (_, asks) in cases.items() if asks}
    assert {r["kind"] for r in requests} == {"unknown_write"}
    assert arrivals(world) == {name: count for name, (count, _) in cases.items() if count}
    assert not [r for r in world.at("model") if r.round == 2 and cases[r.event["id"]][1]]


async def test_a_worker_frozen_between_intent_and_send_sends_nothing_when_it_returns(stage, world):
    world.routes["write"] = {"id": "w"}
    tools = {method: write_tool(world, "write", method) for method in METHODS}
    timing = {"send_within_seconds": 1, "settle_seconds": 0.1}
    definition = app(tools, timing, handler=OBEY, event_id="/id")
    await stage.publish(*({"id": f"after intent1#{m}", "do": [[m, {"id": m}]]} for m in METHODS))
    frozen = await stage.spawn(definition, holding=True)
    await frozen.logs("halted", len(METHODS))
    frozen.signal(signal.SIGSTOP)
    await stage.spawn(definition)
    requests = await stage.requests(len(METHODS))
    assert not world.received

    async def resolve(request):
        code, *_ = await stage.cli("tasks", "resolve", request["task_id"], "--did-not-happen")
        return code == 0

    for request in requests:
        await until(lambda request=request: resolve(request))
    await stage.outcomes(len(METHODS))
    frozen.signal(signal.SIGUSR1)
    frozen.signal(signal.SIGCONT)
    await frozen.logs("no longer the owner", len(METHODS))
    assert arrivals(world) == dict.fromkeys(METHODS, 1)


async def test_an_approval_given_while_no_worker_runs_is_honoured_a_week_later(stage, world):
    world.routes["write"] = {"id": "w"}
    tools = {
        "refund": write_tool(world, "write", approval="always"),
        "note": write_tool(world, "write"),
    }
    definition = app(tools, handler=OBEY, event_id="/id")
    names = {"first": "refund", "second": "note", "third": "note", "fourth": "note"}
    first, second, *later = [{"id": n, "do": [[tool, {"id": n}]]} for n, tool in names.items()]
    await stage.publish(first, second, key="ticket")
    worker = await stage.spawn(definition)
    await stage.lag_is_zero()
    assert await worker.terminate() == 0
    await stage.publish(*later, key="ticket")

    # Nothing in Redis would expire during the week, apart from the workers' leases.
    keys = await stage.redis.keys(f"stepline:{{{stage.namespace}:*")
    assert {await stage.redis.ttl(key) for key in keys} == {-1}
    (request,) = await stage.requests()
    approver = stage.command(
        "approvals",
        "approve",
        request["task_id"],
        module="tests.support.holding_worker",
        DAYS_AHEAD="7",
    )
    await until(lambda: approver.process.poll() == 0)
    await stage.spawn(definition, holding=True, DAYS_AHEAD="7")
    assert list(await stage.outcomes(4)) == list(names)
    assert [request.json["id"] for request in world.received] == list(names)
