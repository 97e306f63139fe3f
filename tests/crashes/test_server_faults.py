"""Kafka and Redis go away under load. These tests have servers of their own."""

import asyncio
import signal
from collections import Counter

import pytest
from structlog.testing import capture_logs

from stepline.operators.local.servers import RedisServer
from tests.support.apps import app, read_tool, write_tool
from tests.support.handlers import echo, obey
from tests.support.waiting import until

OBEY = "tests.support.handlers:obey"
TASKS = 200

# In one process, so that their servers start once.
pytestmark = pytest.mark.xdist_group("own servers")


@pytest.fixture
def servers(own_servers):
    return own_servers


@pytest.fixture
async def stage(servers, world, new_stage):
    return await new_stage(servers.environment)


async def start_load(stage, world):
    """Two workers, with many calls in flight whose replies wait for `world.released`."""
    world.routes["work"] = lambda request: world.held({}) if len(world.received) > 100 else {}
    definition = app(
        {"work": read_tool(world, "work", timeout_seconds=60)}, handler=OBEY, max_in_flight=20
    )
    await stage.create_topic(partitions=4)
    workers = [await stage.spawn(definition) for _ in range(2)]
    await workers[0].logs("assigned", 2)
    events = [{"do": [["work", {"n": n, "step": s}] for s in range(3)]} for n in range(TASKS)]
    await stage.publish(*events, key=lambda event: str(event["do"][0][1]["n"] % 50))
    await until(lambda: len(world.received) > 110)
    return workers


async def assert_nothing_lost_or_repeated(stage, world):
    outcomes = await stage.outcomes(TASKS, seconds=90)
    await stage.lag_is_zero()
    assert {outcome["status"] for outcome in outcomes.values()} == {"completed"}
    assert Counter((r.query["n"], r.query["step"]) for r in world.received) == {
        (str(n), str(step)): 1 for n in range(TASKS) for step in range(3)
    }
    assert await stage.records("dead-letters") == []


async def leases_have_lapsed():
    await asyncio.sleep(4)  # The outage itself: it must outlast the lease of 3 s.


async def test_redis_is_killed_and_restarted(servers, stage, world):
    workers = await start_load(stage, world)
    servers.redis.child.stop(0)
    world.released.set()
    assert (await workers[0].logs("paused"))[0]["service"] == "redis"
    await leases_have_lapsed()
    await asyncio.to_thread(servers.redis.start)
    await assert_nothing_lost_or_repeated(stage, world)


async def test_redis_freezes_so_that_replies_are_lost(servers, stage, world):
    workers = await start_load(stage, world)
    servers.redis.child.process.send_signal(signal.SIGSTOP)
    world.released.set()
    try:
        await workers[0].logs("paused")
    finally:
        servers.redis.child.process.send_signal(signal.SIGCONT)
    await assert_nothing_lost_or_repeated(stage, world)


async def test_redis_runs_out_of_memory(stage, world):
    workers = await start_load(stage, world)
    await stage.redis.config_set("maxmemory", 1)
    world.released.set()
    try:
        assert "maxmemory" in (await workers[0].logs("paused"))[0]["reason"]
        await leases_have_lapsed()
    finally:
        await stage.redis.config_set("maxmemory", 0)
    await assert_nothing_lost_or_repeated(stage, world)


async def test_kafka_is_killed_and_restarted(servers, stage, world):
    workers = await start_load(stage, world)
    servers.kafka.child.stop(0)
    world.released.set()
    await until(lambda: any(line["service"] == "kafka" for line in workers[0].lines("paused")))
    await asyncio.to_thread(servers.kafka.start)
    await assert_nothing_lost_or_repeated(stage, world)


async def test_a_worker_warns_if_redis_could_lose_or_evict_journals(stage):
    careless = {"appendfsync": "everysec", "maxmemory-policy": "volatile-lru"}
    for name, value in careless.items():
        await stage.redis.config_set(name, value)
    try:
        with capture_logs() as lines:
            await stage.run(app(handler=echo))
            await until(lambda: any(line["event"] == "started" for line in lines))
    finally:
        await stage.redis.config_set("appendfsync", "always", "maxmemory-policy", "noeviction")
    fixes = [
        line["reason"].partition("Set ")[2] for line in lines if line["log_level"] == "warning"
    ]
    assert fixes == ["appendfsync always.", "maxmemory-policy noeviction."]


async def test_a_write_is_not_sent_until_a_replica_has_its_intent(servers, stage, world, tmp_path):
    world.routes["mail"] = {"id": "m"}
    tools = {"mail": write_tool(world, "mail", business_key="arguments.to")}
    await stage.redis.config_set("repl-diskless-sync-delay", 0)
    await stage.publish({"do": [["mail", {"to": "x"}]]})
    with capture_logs() as lines:
        await stage.run(app(tools, {"wait_for_replicas": 1}, handler=obey))
        await until(lambda: any("0 of 1 replicas" in line.get("reason", "") for line in lines))
    assert not world.received
    primary = ["--replicaof", "127.0.0.1", str(servers.redis.port)]
    replica = RedisServer(tmp_path / "replica", options=primary)
    await asyncio.to_thread(replica.start)
    try:
        assert (await stage.outcome())["status"] == "completed"
    finally:
        replica.child.stop(0)
    assert len(world.received) == 1
