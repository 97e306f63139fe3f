import asyncio
import contextlib
import signal
import socket
import time
from collections import Counter
from unittest import mock

import jwt
import pytest
from redis.asyncio import Redis
from redis.exceptions import ResponseError

from stepline.operators.local import programs
from stepline.operators.local.processes import Child, free_ports
from stepline.operators.local.servers import RedisServer
from stepline.producers.kafka import topics
from stepline.state.redis import replicas as replication
from stepline.state.redis.batching import Batcher, Script
from stepline.state.redis.connection import connect
from stepline.state.redis.sentinels import Sentinels
from tests.deployment.conftest import PASSWORD, REDIS_RIGHTS
from tests.manual.pages import text_of
from tests.support.apps import app, read_tool, write_tool
from tests.support.servers import three_brokers
from tests.support.waiting import until

# Each process would otherwise start a secured broker of its own.
pytestmark = pytest.mark.xdist_group("secured")


def desk(world, **execution):
    async def slowly(_):
        await asyncio.sleep(0.05)
        return {"id": "x"}

    world.routes |= {"crm": slowly, "mail": slowly}
    tools = {"crm": read_tool(world, "crm"), "mail": write_tool(world, "mail")}
    return app(
        tools, execution, handler="tests.support.handlers:obey", event_id="/id", max_in_flight=10
    )


async def send(stage, numbers):
    events = ({"id": n, "do": [["crm", {"id": n}], ["mail", {"id": n}]]} for n in numbers)
    await stage.publish(*events, key=lambda event: str(event["id"] % 40))


async def each_was_done_once(stage, world, count):
    assert {o["status"] for o in (await stage.outcomes(count, seconds=90)).values()} == {
        "completed"
    }
    assert Counter(request.json["id"] for request in world.at("mail")) == Counter(range(count))


@pytest.mark.parametrize(
    "way", ["mutual TLS", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"]
)
async def test_each_way_to_log_in_to_kafka(
    secured_kafka, secured_redis, world, new_stage, tmp_path, way
):
    environment = (
        secured_kafka.mutual
        if way == "mutual TLS"
        else secured_kafka.sasl | {"STEPLINE_KAFKA_MECHANISM": way}
    )
    claims = {"sub": "worker", "iat": int(time.time()), "exp": int(time.time()) + 600}
    world.routes["token"] = {"access_token": jwt.encode(claims, None, "none", {"typ": None})}
    (tmp_path / "redis-url").write_text(secured_redis()[1] + "\n")
    environment |= {
        "STEPLINE_KAFKA_TOKEN_URL": f"{world.url}/token",
        "STEPLINE_REDIS_FILE": str(tmp_path / "redis-url"),
    }
    stage = await new_stage(environment)
    await send(stage, range(3))
    await stage.run(desk(world))
    await each_was_done_once(stage, world, 3)


async def test_the_doctor_names_a_missing_right_and_a_wrong_password(
    secured_kafka, secured_redis, world, new_stage
):
    stage = await new_stage(secured_kafka.sasl | {"STEPLINE_REDIS": secured_redis()[1]})
    await send(stage, [0])
    await stage.run(desk(world))
    await stage.outcome()
    file = stage.app_file(desk(world))
    code, output, _ = await stage.cli("doctor", file)
    assert (code, {line.split()[0] for line in output.splitlines()}) == (0, {"ok"})
    code, output, _ = await stage.cli("doctor", file, STEPLINE_KAFKA_USER="reader")
    assert (code, f"lacks Write on the topic {stage.namespace}.a.outcomes" in output) == (1, True)
    code, output, errors = await stage.cli("doctor", file, STEPLINE_KAFKA_PASSWORD="wrong-password")
    assert (code, "protocol and login" in output, "wrong-password" in output + errors) == (
        1,
        True,
        False,
    )
    assert REDIS_RIGHTS in text_of("set-up-redis")


async def test_a_rolling_restart_on_secured_kafka_and_redis_cluster_repeats_no_step(
    secured_kafka, secured_cluster, world, new_stage
):
    stage = await new_stage(
        secured_kafka.sasl
        | {"STEPLINE_KAFKA_MECHANISM": "SCRAM-SHA-512", "STEPLINE_REDIS": secured_cluster}
    )
    await stage.create_topic(partitions=6)
    workers, sent = [await stage.spawn(desk(world)) for _ in range(3)], 0
    for worker in workers:
        finished = len(worker.lines("finished"))
        await send(stage, range(sent, sent := sent + 300))
        await worker.logs("finished", finished + 5)
        assert await worker.terminate() == 0
        await stage.spawn(desk(world))
    await each_was_done_once(stage, world, sent)
    assert len(world.at("crm")) == sent
    assert PASSWORD not in "".join(worker.log.read_text() for worker in workers)


@pytest.fixture
def valkey():
    return programs.conda_prefix("valkey", ["valkey-server"]) / "bin/valkey-server"


async def test_valkey(addresses, valkey, secured_redis, world, new_stage):
    stage = await new_stage(addresses | {"STEPLINE_REDIS": secured_redis(program=valkey)[1]})
    await send(stage, range(20))
    await stage.run(desk(world))
    await each_was_done_once(stage, world, 20)


@pytest.fixture
def watched(tmp_path):
    primary = RedisServer(tmp_path / "0", options=["--repl-diskless-sync-delay", "0"])
    following = ["--repl-diskless-sync-delay", "0", "--replicaof", "127.0.0.1", str(primary.port)]
    servers = [primary, *(RedisServer(tmp_path / name, options=following) for name in "12")]
    (port,), config = free_ports(1), tmp_path / "sentinel.conf"
    # Sentinel pings once a second. With no more patience than that, it deposes healthy primaries.
    config.write_text(
        f"port {port}\nbind 127.0.0.1\nsentinel monitor main 127.0.0.1 {primary.port} 1\n"
        "sentinel down-after-milliseconds main 4000\n"
    )
    with contextlib.ExitStack() as stack:
        for server in servers:
            server.start()
            stack.callback(server.child.stop, 0)
        sentinel = Child(
            "Sentinel", [programs.redis_server(), config, "--sentinel"], tmp_path / "sentinel.log"
        )
        stack.callback(sentinel.stop, 0)
        sentinel.wait_until(lambda: sentinel.log.read_text().count("+slave") == 2)
        yield servers, port


async def test_work_follows_a_failover_by_sentinel(addresses, watched, world, new_stage):
    (primary, *_), port = watched
    stage = await new_stage(
        addresses | {"STEPLINE_REDIS": f"redis+sentinel://127.0.0.1:1,127.0.0.1:{port}/main"}
    )
    await send(stage, range(20))
    await stage.run(desk(world, wait_for_replicas=1))
    await stage.lag_is_zero()
    async with Redis.from_url(primary.url) as redis:
        await redis.set("fence", 1)
        await redis.wait(2, 5000)
    primary.child.stop(0)
    await send(stage, range(20, 40))
    await each_was_done_once(stage, world, 40)


async def test_a_planned_failover_under_load_loses_nothing(addresses, watched, world, new_stage):
    port = watched[1]
    stage = await new_stage(
        addresses | {"STEPLINE_REDIS": f"redis+sentinel://127.0.0.1:{port}/main"}
    )
    await stage.create_topic(partitions=4)
    workers = [await stage.spawn(desk(world)) for _ in range(2)]
    await send(stage, range(600))
    await until(lambda: len(world.received) > 100)
    async with Redis(port=port) as sentinel:
        await sentinel.execute_command("SENTINEL", "FAILOVER", "main")
    await each_was_done_once(stage, world, 600)
    assert (len(world.at("crm")), await stage.records("approvals")) == (600, [])
    assert "Redis is empty" not in "".join(worker.log.read_text() for worker in workers)
    assert len(await stage.client.tasks(limit=1000)) == 600  # On the new primary.


async def test_a_sentinel_whose_host_drops_packets_holds_nothing_up(watched):
    # Once its backlog is full, the kernel leaves further connections unanswered.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as deaf,
        socket.create_connection(deaf.getsockname()),
    ):
        hosts = f"127.0.0.1:{deaf.getsockname()[1]},127.0.0.1:{watched[1]}"
        batcher = Batcher(await connect(f"redis+sentinel://{hosts}/main"), patient=False)
        async with contextlib.aclosing(batcher):
            assert await batcher.command("INCR", "count") == 1


@pytest.mark.parametrize(
    ("look_every_seconds", "hears_late"), [(0, False), (3600, False), (0, True), (3600, True)]
)
async def test_a_replica_that_joins_and_is_promoted_between_two_batches_is_followed(
    watched, monkeypatch, look_every_seconds, hears_late
):
    monkeypatch.setattr(replication, "_LOOK_EVERY_SECONDS", look_every_seconds)
    (primary, newcomer, other), port = watched
    for replica in (newcomer, other):
        replica.child.stop(0)
    async with contextlib.AsyncExitStack() as stack:
        old, new, sentinel = [
            await stack.enter_async_context(Redis(port=at))
            for at in (primary.port, newcomer.port, port)
        ]

        async def is_alone():
            return not (await old.info())["connected_slaves"]

        async def is_in_step():
            return (await new.info())["master_link_status"] == "up"

        async def is_accepted():
            with contextlib.suppress(ResponseError):  # It may not know that the replica is back.
                return await sentinel.execute_command("SENTINEL", "FAILOVER", "main")

        async def is_promoted():
            return (await new.info())["role"] == "master" and await is_alone()

        await until(is_alone)
        batcher = Batcher(await connect(f"redis+sentinel://127.0.0.1:{port}/main"), patient=True)
        stack.push_async_callback(batcher.aclose)
        await batcher.command("SET", "before", 1)
        await asyncio.to_thread(newcomer.start)
        for condition in (is_in_step, is_accepted, is_promoted):
            await until(condition)
        if hears_late:
            with monkeypatch.context() as patch:
                as_before = mock.AsyncMock(return_value=("127.0.0.1", primary.port))
                patch.setattr(Sentinels, "discover_master", as_before)
                write = batcher.write(Script.of("command"), ["after"], ["SET", 1], fewest=0)
                write = asyncio.ensure_future(write)
                await until(lambda: write.done() or batcher.short_of_replicas[0])
            await write
        else:
            await batcher.command("SET", "after", 1)
        assert await new.mget("before", "after") == [b"1", b"1"]


async def test_by_default_a_write_waits_for_a_replica_that_has_just_gone(
    addresses, watched, world, new_stage
):
    (primary, *replicas), _ = watched
    stage = await new_stage(addresses | {"STEPLINE_REDIS": primary.url})
    await stage.spawn(desk(world))
    await send(stage, [0])
    await stage.outcome()
    for replica in replicas:
        replica.child.process.send_signal(signal.SIGSTOP)
    await send(stage, [1])
    await stage.held_up("0 of 1 replicas")
    assert (len(world.at("crm")), len(world.at("mail"))) == (2, 1)
    replicas[0].child.process.send_signal(signal.SIGCONT)
    await each_was_done_once(stage, world, 2)


@pytest.fixture
async def brokers(tmp_path):
    servers = three_brokers(tmp_path)
    try:
        await asyncio.gather(*(asyncio.to_thread(server.start) for server in servers.values()))
        yield servers
    finally:
        for server in servers.values():
            server.child.stop(0)


async def test_three_brokers_lose_the_leader(addresses, brokers, world, new_stage):
    stage = await new_stage(
        addresses | {"STEPLINE_KAFKA": ",".join(b.address for b in brokers.values())}
    )
    await stage.create_topic(partitions=3)
    await send(stage, range(400))
    await stage.spawn(desk(world))
    await until(lambda: len(world.received) > 100)
    # It leads a partition of each topic, and coordinates the group.
    brokers[await stage.admin.find_coordinator(f"{stage.namespace}.a")].child.stop(0)
    await until(lambda: len(world.at("mail")) >= 400, 90)

    async with topics.admin_client(stage.kafka) as stage.admin:
        await each_was_done_once(stage, world, 400)
        await stage.lag_is_zero()
