"""Redis reaches its maxmemory, under each kind of policy."""

import re

import pytest

from stepline.operators.local.servers import RedisServer
from tests.support.apps import app, write_tool
from tests.support.waiting import until
from tests.support.world import DROP

OBEY = "tests.support.handlers:obey"
MIB = 2**20


@pytest.fixture
async def managed(addresses, world, new_stage, tmp_path):
    """Starts a Redis of 16 MiB that forbids CONFIG, as managed ones do."""
    servers = []

    async def start(policy):
        options = ["--maxmemory", str(16 * MIB), "--maxmemory-policy", policy]
        servers.append(
            RedisServer(tmp_path / "redis", None, [*options, "--rename-command", "CONFIG", "OURS"])
        )
        servers[0].start()
        return await new_stage(addresses | {"STEPLINE_REDIS": servers[0].url})

    yield start
    servers[0].child.stop(0)


def refunds(world, **options):
    world.routes["refund"] = {"id": "r"}
    tools = {"refund": write_tool(world, "refund", business_key="arguments.order", **options)}
    return app(tools, {"send_within_seconds": 1}, handler=OBEY, event_id="/id")


def refund(event_id, order):
    return {"id": event_id, "do": [["refund", {"order": order}]]}


async def crowd(stage):
    """Another program caches several times what Redis can hold."""
    for number in range(600):
        await stage.redis.set(f"cache:{number}", bytes(100_000), ex=10**9)
    assert (await stage.redis.info("stats"))["evicted_keys"] > 300


@pytest.mark.parametrize("policy", ["volatile-lru", "volatile-ttl", "volatile-random"])
async def test_what_guards_a_write_is_not_evicted(managed, world, policy):
    stage, definition = await managed(policy), refunds(world)
    worker = await stage.spawn(definition)
    await stage.publish(refund("first", 1))
    await stage.outcome()
    await crowd(stage)
    await stage.publish(refund("first", 1), refund("second", 1), refund("third", 2))
    await stage.lag_is_zero()
    assert [request.json["order"] for request in world.received] == [1, 2]
    assert len(await stage.messages("outcomes")) == 3
    assert (await stage.task("first"))["outcome"]["status"] == "completed"
    assert policy in str(worker.lines("redis may lose journals"))
    assert policy in (await stage.cli("doctor", stage.app_file(definition)))[1]


async def test_guards_from_before_the_policy_are_protected_and_still_end(managed, world):
    stage = await managed("noeviction")
    definition = refunds(world, business_key_seconds=4)
    worker = await stage.spawn(definition)
    await stage.publish(refund("first", 1))
    await stage.outcome()
    (key,) = await stage.redis.keys("*:write:*")
    await stage.redis.execute_command("OURS", "SET", "maxmemory-policy", "volatile-lru")
    await worker.logs("guards tended")
    guards = [key, *await stage.redis.keys("*}:d:*[0-9]"), *await stage.redis.keys("*}:slices")]
    assert [await stage.redis.ttl(key) for key in guards] == [-1, -1, -1]

    async def has_ended():
        return await stage.client._store.get(re.search(r"write:\w+", key.decode())[0]) is None

    await until(has_ended, 10)
    assert await stage.redis.keys("*:write:*") == []


async def test_an_eviction_of_any_key_pauses_writes_until_a_person_recovers(managed, world):
    stage, definition = await managed("allkeys-lru"), refunds(world)
    worker = await stage.spawn(definition)
    await stage.publish(refund("first", 1))
    await stage.lag_is_zero()
    await crowd(stage)
    await stage.redis.delete(
        *await stage.redis.keys("cache:*"), *await stage.redis.keys("*:write:*")
    )
    await stage.publish(refund("first", 1), refund("second", 1), refund("third", 2))
    await stage.held_up("evicted keys")
    assert "allkeys-lru" in str(worker.lines("paused"))
    assert (len(world.received), worker.lines("rebuilt redis")) == (1, [])

    await stage.redis.execute_command("OURS", "SET", "maxmemory-policy", "noeviction")
    assert (await stage.replay(definition, "--mode", "recover"))["rebuilt"]["finished"] == 1
    await stage.outcomes(3)
    assert [request.json["order"] for request in world.received] == [1, 2]


async def test_an_evicted_key_goes_back_to_the_write_in_doubt_that_held_it(managed, world):
    stage, definition = await managed("allkeys-lru"), refunds(world)
    world.routes["refund"] = DROP
    await stage.spawn(definition)
    await stage.publish(refund("first", 1))
    await stage.requests()
    await crowd(stage)
    await stage.redis.delete(
        *await stage.redis.keys("cache:*"), *await stage.redis.keys("*:write:*")
    )
    await stage.publish(refund("second", 1))
    await stage.held_up("evicted keys")
    await stage.redis.execute_command("OURS", "SET", "maxmemory-policy", "noeviction")
    await stage.replay(definition, "--mode", "recover")

    async def waits_for_the_first():
        return "holds the business key" in str((await stage.task("second"))["why"])

    await until(waits_for_the_first, 60)
    assert len(world.received) == 1


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru"])
async def test_one_keys_queue_stops_before_redis_is_full_and_drains(managed, world, policy):
    stage = await managed(policy)
    world.routes["refund"] = {"id": "r"}
    tools = {"refund": write_tool(world, "refund", approval="always")}
    await stage.create_topic(partitions=2)
    await stage.publish(refund("head", 1), key="busy", partition=0)
    queue = ({"id": n, "text": "x" * 40_000} for n in range(600))
    await stage.publish(*queue, key="busy", partition=0)
    await stage.spawn(app(tools, handler=OBEY, event_id="/id"))
    await stage.held_up("close to its maxmemory")
    assert (await stage.redis.info("memory"))["used_memory"] < 16 * MIB
    await stage.publish({"id": "other"}, key="other", partition=1)
    assert list(await stage.outcomes(1)) == ["other"]

    await stage.client.approve((await stage.requests())[0]["task_id"], by="lead")
    assert [n for n in await stage.outcomes(602) if n != "other"] == ["head", *map(str, range(600))]
    assert (await stage.task("0"))["outcome"]["status"] == "completed"


async def test_the_doctor_says_if_scripts_may_not_use_undeclared_keys(managed, world):
    stage = await managed("noeviction")
    # This user's scripts get the refusal that some services give to any key that is not declared.
    await stage.redis.execute_command(
        "ACL", "SETUSER", "w", "on", ">pw", "+@all", "~*:agents", "~*:shared"
    )
    url = stage.client._url.replace("//", "//w:pw@")
    code, output, _ = await stage.cli("doctor", stage.app_file(refunds(world)), STEPLINE_REDIS=url)
    assert (code, "has not declared" in output) == (1, True)
