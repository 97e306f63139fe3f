"""Redis is flushed, or replaced by an older copy, under a model that never repeats its words."""

import asyncio
import itertools
import json
import shutil
import signal
from collections import Counter

import pytest

from stepline.operators.local.servers import RedisServer
from tests.support.apps import model_app, write_tool
from tests.support.waiting import until
from tests.support.world import calls, says


@pytest.fixture
def redis(tmp_path):
    server = RedisServer(tmp_path / "redis")
    server.start()
    yield server
    server.child.stop(0)


@pytest.fixture
async def stage(addresses, redis, world, new_stage):
    return await new_stage(addresses | {"STEPLINE_REDIS": redis.url})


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
@pytest.mark.parametrize("loss", ["flush", "snapshot"])
async def test_one_command_recovers_and_no_write_is_sent_twice(
    stage, world, redis, loss, workers_survive
):
    definition, data, copy = (
        desk(world),
        stage.folder / "redis/appendonlydir",
        stage.folder / "copy",
    )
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
    await until(lambda: "--mode recover" in str(worker.lines("paused")))

    async def is_explained():
        return "--mode recover" in str(await stage.client.agents())

    await until(is_explained)
    world.released.set()
    await send(stage, ("refund-2", "a"), ("early", "a"))
    report = await stage.replay(definition, "--mode", "recover", "--from", "earliest")
    assert report["plan"]["rebuilds_redis"]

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
