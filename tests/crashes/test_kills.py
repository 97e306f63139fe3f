"""Real worker processes, and real signals."""

import asyncio
import signal
from collections import Counter, defaultdict

import pytest

from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.waiting import until
from tests.support.world import calls, says

OBEY = "tests.support.handlers:obey"
STEPS = ["turn1", "turn1/call1", "turn2", "turn2/call1", "turn3"]
POINTS = [*STEPS, "turn2/call1/intent1", "/outcome", "delivery"]


def support_agent(world, **agent):
    """Reads, writes with a key that the server honours, and answers."""
    world.script(
        lambda request: calls(("stock", request.event)),
        lambda request: calls(("reply", request.event)),
        says("done"),
    )
    world.routes |= {"stock": {"available": 1}, "reply": {"id": "r"}}
    tools = {
        "stock": read_tool(world, "stock"),
        "reply": write_tool(world, "reply", idempotent=True),
    }
    return model_app(world, tools, event_id="/id", **agent)


def requests_by_step(world):
    made = Counter((r.event["id"], f"turn{r.round}") for r in world.at("model"))
    made += Counter((r.query["id"], "turn1/call1") for r in world.at("stock"))
    return made + Counter((r.json["id"], "turn2/call1") for r in world.at("reply"))


async def test_sigkill_at_every_step_boundary_repeats_only_what_was_in_flight(stage, world):
    ids = [f"{when} {point}" for point in POINTS for when in ("before", "after")]
    await stage.publish(*({"id": name} for name in ids))
    definition = support_agent(world)
    victim = await stage.spawn(definition, holding=True)
    await victim.logs("halted", len(ids))
    victim.signal(signal.SIGKILL)
    assert await stage.committed() == {0: 0}

    await stage.spawn(definition)
    outcomes = await stage.outcomes(len(ids))
    await stage.lag_is_zero()
    assert {outcome["status"] for outcome in outcomes.values()} == {"completed"}
    # "before STEP" is after the reply came and before it was journaled.
    assert requests_by_step(world) == {
        (name, step): 2 if name == f"before {step}" else 1 for name in ids for step in STEPS
    }
    keys = {(r.json["id"], r.headers["X-Idempotency-Key"]) for r in world.at("reply")}
    assert len(keys) == len({key for _, key in keys}) == len(ids)
    deliveries = Counter(record.value for record in await stage.records("outcomes"))
    assert sorted(deliveries.values()) == [1] * (len(ids) - 1) + [2]


async def test_a_finished_task_above_the_committed_offset_does_not_run_again(stage, world):
    await stage.publish({"id": "after turn1"}, {"id": "quick"})
    await stage.publish({"id": "after turn2#"}, {"id": "second of its key"}, key="k")
    definition = support_agent(world)
    victim = await stage.spawn(definition, holding=True)
    await victim.logs("halted", 2)
    assert list(await stage.outcomes(1)) == ["quick"]
    victim.signal(signal.SIGKILL)
    await stage.spawn(definition)
    await stage.lag_is_zero()
    order = list(await stage.outcomes(4))
    assert order.index("after turn2#") < order.index("second of its key")
    assert set(requests_by_step(world).values()) == {1}


async def test_a_frozen_worker_that_returns_can_journal_and_send_nothing(stage, world):
    points = ["turn1", "turn1/call1", "turn2/call1/intent1", "turn3", "/outcome"]
    await stage.publish(*({"id": f"before {point}"} for point in points))
    definition = support_agent(world)
    frozen = await stage.spawn(definition, holding=True)
    await frozen.logs("halted", len(points))
    frozen.signal(signal.SIGSTOP)
    await stage.spawn(definition)
    await stage.lag_is_zero()
    journals = [(await stage.task(f"before {point}"))["journal"] for point in points]
    requests = len(world.received)

    frozen.signal(signal.SIGUSR1)
    frozen.signal(signal.SIGCONT)
    await frozen.logs("no longer the owner", len(points))
    await frozen.logs("assigned", 2)
    assert [(await stage.task(f"before {point}"))["journal"] for point in points] == journals
    assert len(world.received) == requests
    assert len(await stage.records("outcomes")) == len(points)


async def test_a_call_that_outlasts_the_lease_and_the_session_is_made_once(stage, world):
    async def slow(_):
        await asyncio.sleep(7)  # Over twice the lease and the session timeout of 3 s.
        return {}

    world.routes["slow"] = slow
    definition = app({"slow": read_tool(world, "slow", timeout_seconds=30)}, handler=OBEY)
    workers = [await stage.spawn(definition) for _ in range(2)]
    await workers[0].logs("assigned", 2)
    await stage.publish({"do": [["slow", {}]]})
    assert (await stage.outcome())["status"] == "completed"
    assert len(world.received) == 1
    assert [len(worker.lines("assigned")) for worker in workers] == [2, 1]


async def test_sigterm_journals_the_call_in_flight_and_hands_over(stage, world):
    world.routes |= {"first": lambda _: world.held({}), "second": {}}
    tools = {name: read_tool(world, name, timeout_seconds=30) for name in ("first", "second")}
    definition = app(tools, handler=OBEY, event_id="/id", max_in_flight=2)
    events = [{"id": n, "do": [["first", {"n": n}], ["second", {"n": n}]]} for n in range(4)]
    await stage.publish(*events)
    leaving = await stage.spawn(definition)
    await until(lambda: len(world.received) == 2)
    leaving.signal(signal.SIGTERM)
    await leaving.logs("draining")
    world.released.set()
    assert await asyncio.to_thread(leaving.process.wait, 30) == 0

    assert len(world.received) == 2
    assert await stage.committed() == {0: 0}
    assert [task["status"] for task in await stage.client.tasks()] == ["ready", "ready"]
    await stage.spawn(definition)
    await stage.outcomes(4)
    assert len(world.received) == 8
    assert {task["takeovers"] for task in await stage.client.tasks()} == {0}


@pytest.mark.long
async def test_rebalances_under_load_repeat_nothing_and_keep_order(stage, world):
    async def work(_):
        await asyncio.sleep(0.02)
        return {}

    world.routes["work"] = work
    definition = app({"work": read_tool(world, "work")}, handler=OBEY, max_in_flight=20)
    await stage.create_topic(partitions=6)
    sent, changing = 0, True

    async def feed():
        nonlocal sent
        while changing:
            steps = [
                [{"key": n % 30, "n": n, "step": s} for s in range(3)]
                for n in range(sent, sent + 30)
            ]
            events = [{"do": [["work", arguments] for arguments in task]} for task in steps]
            await stage.publish(*events, key=lambda event: str(event["do"][0][1]["key"]))
            sent += 30
            await until(lambda sent=sent: len(world.received) > 3 * (sent - 300))

    workers = [await stage.spawn(definition)]
    feeding = asyncio.create_task(feed())
    for _ in range(3):
        workers.append(await stage.spawn(definition))
        seen = len(world.received)
        await until(lambda seen=seen: len(world.received) > seen + 200)
        assert await workers.pop(0).terminate() == 0
    changing = False
    await feeding
    await stage.outcomes(sent)
    await stage.lag_is_zero()

    by_key = defaultdict(list)
    for request in world.received:
        by_key[int(request.query["key"])].append(
            (int(request.query["n"]), int(request.query["step"]))
        )
    assert by_key == {
        key: [(n, step) for n in range(key, sent, 30) for step in range(3)] for key in range(30)
    }


@pytest.mark.long
async def test_an_event_that_kills_its_worker_is_dead_lettered_and_its_neighbours_are_not(
    stage, world
):
    async def slow(_):
        await asyncio.sleep(0.3)  # Long enough to be in flight when the poison strikes.
        return {}

    world.routes |= {"work": {}, "slow": slow}
    tools = {name: read_tool(world, name) for name in ("work", "slow")}
    definition = app(tools, handler="tests.support.handlers:kills_its_worker", event_id="/id")
    definition["worker"] = {"session_timeout_seconds": 1.5}
    await stage.publish(*({"id": n, "poison": n == 2} for n in range(5)))
    file, workers = stage.app_file(definition), []

    async def restart_until_done():
        if not workers or workers[-1].process.poll() is not None:
            workers.append(stage.command("run", file))
        return len(await stage.outcomes()) == 5

    await until(restart_until_done, 120)
    assert [name for name, o in (await stage.outcomes()).items() if o["status"] != "completed"] == [
        "2"
    ]
    (letter,) = await stage.messages("dead-letters")
    assert (letter["cause"], letter["record"]["value"]) == (
        "kills_worker",
        '{"id": 2, "poison": true}',
    )
    assert len(workers) == 5


@pytest.mark.long
async def test_healthy_tasks_that_saw_two_crashes_run_side_by_side(stage, world):
    world.routes["slow"] = lambda _: world.held({})
    tools = {"slow": read_tool(world, "slow", timeout_seconds=100)}
    definition = app(tools, handler=OBEY, event_id="/id", filter="has(event.do)")
    other = {"handler": "tests.support.handlers:echo", "filter": "!has(event.do)"}
    definition["agents"]["b"] = definition["agents"]["a"] | other
    await stage.publish(*({"id": n, "do": [["slow", {"n": n}]]} for n in range(40)))
    for lives in (1, 2, 3):
        worker = await stage.spawn(definition)
        await until(lambda lives=lives: len(world.received) == 40 * lives)
        if lives < 3:
            worker.stop(0)
    await stage.publish({"id": "other"})
    await stage.outcomes(1, agent="b")
    world.released.set()
    assert {outcome["status"] for outcome in (await stage.outcomes(40)).values()} == {"completed"}


@pytest.mark.long
async def test_a_task_that_kills_its_worker_only_after_a_while_is_found_too(stage):
    definition = app(handler="tests.support.handlers:kills_later", event_id="/id")
    definition["worker"] = {"session_timeout_seconds": 1.5}
    await stage.publish(*({"id": n, "poison": n == 1} for n in range(3)))
    file, workers = stage.app_file(definition), []

    async def restart_until_done():
        if not workers or workers[-1].process.poll() is not None:
            workers.append(stage.command("run", file))
        return len(outcomes := await stage.outcomes()) == 3 and outcomes

    causes = {name: o["cause"] for name, o in (await until(restart_until_done, 120)).items()}
    assert causes == {"0": None, "1": "kills_worker", "2": None}
