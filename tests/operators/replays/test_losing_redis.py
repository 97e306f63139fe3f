"""Redis is flushed, or replaced by an older copy, under a model that never repeats its words."""

import asyncio
import itertools
import json
import shutil
import signal
from collections import Counter

import pytest

from stepline.producers.kafka.archive import Piece
from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.waiting import until
from tests.support.world import calls, says


@pytest.fixture
async def stage(addresses, own_redis, world, new_stage):
    return await new_stage(addresses | {"STEPLINE_REDIS": own_redis.url})


def desk(world):
    """Each ticket gets a mail, and then the refund or the hold-up that its ID names."""
    wording = itertools.count()

    def worded(name, request):
        return calls((name, {"id": request.event["id"], "text": f"Wording {next(wording)}"}))

    def write(request):
        return world.held({"id": "m"}) if request.json["id"] == "writing" else {"id": "m"}

    def second_turn(request):
        kind = request.event["id"].partition("-")[0]
        if kind == "thinking":
            return world.held(says("done"))
        return worded(kind, request) if kind in ("asking", "refund") else says("done")

    world.routes |= dict.fromkeys(["mail", "asking", "refund"], write)
    world.script(lambda request: worded("mail", request), second_turn, says("done"))
    tools = {
        "mail": write_tool(world, "mail"),
        "asking": write_tool(world, "asking", approval="always"),
        "refund": write_tool(world, "refund", business_key='"one order"'),
    }
    definition = model_app(world, tools, event_id="/id", memory={"each_task": {"last": "event.id"}})
    definition["tool_execution"] |= {"send_within_seconds": 2}
    return definition


async def send(stage, *pairs):
    for event_id, key in pairs:
        await stage.publish({"id": event_id}, key=key)


@pytest.mark.parametrize("workers_survive", [True, False], ids=["running", "restarted"])
@pytest.mark.parametrize(
    ("loss", "way"), [("flush", "manual"), ("flush", "automatic"), ("snapshot", "automatic")]
)
async def test_redis_is_rebuilt_and_no_write_is_sent_twice(
    stage, world, own_redis, loss, way, workers_survive
):
    redis = own_redis
    definition, data, copy = (
        desk(world),
        stage.folder / "redis/appendonlydir",
        stage.folder / "copy",
    )
    definition["worker"]["rebuild_redis"] = way
    worker = await stage.spawn(definition)
    await send(stage, ("early", "a"), ("asking-1", "b"))
    (first,) = await stage.requests()
    await stage.lag_is_zero()
    redis.child.process.send_signal(signal.SIGSTOP)
    shutil.copytree(data, copy)
    redis.child.process.send_signal(signal.SIGCONT)

    await stage.client.approve(first["task_id"], by="lead")
    await send(
        stage,
        ("late", "a"),
        ("refund-1", "c"),
        ("asking-2", "d"),
        ("behind-1", "d"),
        ("behind-2", "d"),
    )
    await stage.outcomes(4)
    await stage.task("behind-2", status="queued")
    await stage.lag_is_zero()
    await send(stage, ("writing", "e"), ("thinking", "f"))
    await until(
        lambda: (
            len(world.at("mail")) == 7
            and any(r.round == 2 and r.event["id"] == "thinking" for r in world.at("model"))
        )
    )

    if not workers_survive:
        worker.signal(signal.SIGKILL)
    if loss == "flush":
        await stage.redis.flushall()
    else:
        redis.child.stop(0)
        shutil.rmtree(data)
        shutil.copytree(copy, data)
        await asyncio.to_thread(redis.start)
    worker = worker if workers_survive else await stage.spawn(definition)
    assert "APP" not in " ".join(await stage.held_up(".json --mode recover"))
    world.released.set()
    await send(stage, ("refund-2", "a"), ("early", "a"))
    if way == "manual":
        code, plan, _ = await stage.cli(
            "replay", stage.app_file(definition), "--mode", "recover", "--yes"
        )
        assert (code, "4  finished" in plan, "5  unfinished" in plan) == (0, True, True)
    else:
        await worker.logs("rebuilt redis")

    asked = {request["event_id"]: request for request in await stage.requests(3)}
    assert {name: request["kind"] for name, request in asked.items()} == {
        "asking-2": "approval",
        "writing": "unknown_write",
        "thinking": "unknown_write",
    }
    await stage.client.approve(asked.pop("asking-2")["task_id"], by="lead")
    for request in asked.values():
        await stage.client.resolve(request["task_id"], by="ops", happened=True, result={"id": "m"})
    await stage.outcomes(10)
    await stage.lag_is_zero()
    ended = [outcome["event_id"] for outcome in await stage.messages("outcomes")]
    assert len(ended) == 10
    assert [name for name in ended if name in ("asking-2", "behind-1", "behind-2")] == [
        "asking-2",
        "behind-1",
        "behind-2",
    ]
    sent = Counter((r.path, r.json["id"]) for r in world.received if "model" not in r.path)
    assert (set(sent.values()), len(world.at("mail")), len(world.at("refund"))) == ({1}, 10, 1)
    last = next(r for r in world.at("model") if r.event["id"] == "refund-2")
    assert json.loads(last.json["messages"][1]["content"])["memory"] == {"last": "late"}


def sleepers(**agent):
    execution = {"send_within_seconds": 1}
    return app(execution=execution, handler="tests.support.handlers:obey", event_id="/id", **agent)


async def test_one_worker_rebuilds_and_a_manual_recover_joins_it(stage):
    definition = sleepers(start="latest")
    await stage.create_topic(partitions=2)
    await stage.publish({"id": "passed over"})
    workers = [await stage.spawn(definition) for _ in range(2)]
    await stage.publish({"id": "before"})
    await stage.outcome()
    await stage.lag_is_zero()
    await stage.redis.flushall()
    await until(lambda: stage.redis.keys("*lease:rebuild*"))
    assert not (await stage.replay(definition, "--mode", "recover"))["rebuilt"]
    await stage.publish({"id": "before"}, {"id": "after"})
    await stage.lag_is_zero()
    assert [outcome["event_id"] for outcome in await stage.messages("outcomes")] == [
        "before",
        "after",
    ]
    assert sum(len(worker.lines("rebuilt redis")) for worker in workers) == 1


@pytest.mark.parametrize("workers_survive", [True, False], ids=["running", "stopped"])
async def test_a_pause_and_cancellations_survive(stage, world, workers_survive):
    world.routes["crm"] = lambda _: world.held({})
    definition = sleepers(tools={"crm": read_tool(world, "crm", timeout_seconds=100)})
    worker = await stage.spawn(definition)
    await stage.publish({"id": "parked", "do": [3600]})
    await stage.lag_is_zero()
    await stage.publish({"id": "running", "do": [["crm", {}], 3600]})
    ids = [(await stage.task("parked", status="waiting"))["task_id"]]
    await until(lambda: world.received)
    ids += await stage.client.find("running")
    if not workers_survive:
        worker.stop(0)
    await stage.client.pause("a", by="ops", reason="Bad deploy.")
    await (worker.logs("paused") if workers_survive else asyncio.sleep(0))
    for task_id in ids:
        await stage.client.cancel(task_id, by="ops")
    await stage.redis.flushall()
    worker = worker if workers_survive else await stage.spawn(definition)
    await worker.logs("rebuilt redis")
    await stage.publish({"id": "new"})
    await stage.held_up("ops paused it. Bad deploy.")
    assert await stage.outcomes() == {}

    await stage.client.resume("a", by="ops")
    statuses = {name: outcome["status"] for name, outcome in (await stage.outcomes(3)).items()}
    assert statuses == {"parked": "cancelled", "running": "cancelled", "new": "completed"}


async def test_a_worker_with_a_mistyped_url_rebuilds_nothing_and_leaves_the_group(stage, own_redis):
    await stage.create_topic(partitions=2)
    await stage.spawn(sleepers())
    await stage.publish({"id": "before"})
    await stage.outcome()
    await stage.lag_is_zero()
    astray = await stage.spawn(sleepers(), STEPLINE_REDIS=f"{own_redis.url}/1")
    for partition in (0, 1):
        await stage.publish({"id": partition}, partition=partition)
    await stage.outcomes(3)
    await until(lambda: "Check STEPLINE_REDIS" in str(astray.lines("paused")))
    assert (astray.lines("rebuilt redis"), astray.lines("finished")) == ([], [])


async def test_a_rebuilt_task_keeps_its_history_and_tells_a_duplicate_from_a_conflict(stage, world):
    worker = await stage.spawn(desk(world))
    await send(stage, ("refund", "a"))
    await stage.outcome()
    await stage.lag_is_zero()
    before = await stage.task("refund", status="completed")
    late = [piece for piece in await stage.records("journals") if Piece.of(piece).start][-1]
    # As a worker sends it that was frozen while another finished the task.
    await stage.producer.send_and_wait(late.topic, late.value, late.key, headers=list(late.headers))

    await stage.redis.flushall()
    (counts,) = await worker.logs("rebuilt redis")
    assert (counts["finished"], counts["unfinished"], counts["unreadable"]) == (1, 0, 0)
    assert (await stage.task("refund", status="completed"))["journal"] == before["journal"]
    await stage.publish({"id": "refund"}, {"id": "refund", "other": "content"}, key="a")
    await stage.lag_is_zero()
    (letter,) = await stage.messages("dead-letters", 1)
    assert (letter["cause"], letter["position"]["offset"]) == ("id_conflict", 2)
    assert len(world.at("mail")) == 1
