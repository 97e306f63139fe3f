"""What holds part of an agent up holds no more than that, and says why."""

import asyncio
import json
import re
import signal
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from stepline.producers.kafka import topics
from tests.support.apps import app, read_tool
from tests.support.waiting import until

OBEY, ECHO = "tests.support.handlers:obey", "tests.support.handlers:echo"


async def is_shown(stage, worker, url, why, words):
    """In `stepline agents`, the log and a metric. Returns the reason."""
    reason = next(reason for reason in await stage.held_up(words) if words in reason)
    await until(lambda: reason in [line["reason"] for line in worker.lines("paused")])
    families = text_string_to_metric_families((await stage.http.get(f"{url}/metrics")).text)
    (paused,) = (family for family in families if family.name == "stepline_paused")
    assert why in {sample.labels["why"] for sample in paused.samples if sample.value}
    return reason


@pytest.mark.parametrize("labelled_by", ["header", "rule"])
async def test_tenants_take_turns(stage, world, labelled_by):
    world.routes["crm"] = lambda _: asyncio.sleep(0.02, {})
    for tenant, count in (("flood", 1500), ("other", 10)):
        events = ({"id": f"{tenant} {n}", "of": tenant, "do": [["crm", {}]]} for n in range(count))
        headers = [("stepline-tenant", tenant.encode())] if labelled_by == "header" else []
        await stage.publish(*events, key=lambda event: event["id"], headers=headers)
    identity = {"tenant": "event.of"} if labelled_by == "rule" else {}
    agent = {"event_id": "/id", "identity": identity, "max_in_flight": 5}
    await stage.spawn(app({"crm": read_tool(world, "crm")}, handler=OBEY, **agent))
    first = list(await stage.outcomes(150))[:150]
    assert sum(name.startswith("other") for name in first) == 10


async def test_a_full_key_queue_is_named(stage):
    await stage.publish(*({"do": [3600]} for _ in range(5)), key="busy")
    worker, url = await stage.serve("run", app(handler=OBEY, max_key_queue=2))
    assert "'busy'" in await is_shown(stage, worker, url, "key_queue_full", "max_key_queue")


async def test_a_deleted_topic_of_ours_is_named_and_work_goes_on_when_it_is_back(stage):
    worker, url = await stage.serve("run", app(handler=ECHO, event_id="/id"))
    await stage.publish({"id": 1})
    await stage.lag_is_zero()
    await stage.admin.delete_topics([topic := f"{stage.namespace}.a.outcomes"])
    await stage.publish({"id": 2})
    await is_shown(stage, worker, url, "missing_topic", f"{topic} has been deleted")
    await topics.create_missing(stage.admin, [topic], 1)
    await stage.task("2", status="completed")

    async def is_clear():
        return not (await stage.client.agents())[0]["held_up"]

    await until(is_clear)


async def test_a_task_that_waits_often_copies_each_entry_to_kafka_once(stage):
    definition = app(handler="tests.support.handlers:waits_often", event_id="/id")
    definition["tool_execution"]["send_within_seconds"] = 0.1
    await stage.publish({"id": "e", "waits": 30, "then": 3600})
    worker = await stage.spawn(definition)
    task = await stage.task("e", lambda task: "sleep@31/timer" in str(task), status="waiting")
    await worker.terminate()
    stored = await stage.client._store.read(task["task_id"])
    copied = sum(len(record.value) for record in await stage.records("journals"))
    assert copied < 2.2 * len(b"\n".join(stored.entries))  # Midnight adds one whole copy.

    await stage.redis.delete(*await stage.redis.keys(f"stepline:{{{stage.namespace}*"))
    await stage.replay(definition, "--mode", "recover")
    assert (await stage.client._store.read(task["task_id"])).entries == stored.entries[:-1]


async def test_idle_agents_hardly_ask_redis_and_still_wake_at_once(addresses, own_redis, new_stage):
    stage = await new_stage(addresses | {"STEPLINE_REDIS": own_redis.url})
    definition = app(handler=OBEY, event_id="/id")
    definition["agents"] |= {f"b{n}": definition["agents"]["a"] for n in range(4)}
    await stage.publish({"id": "e", "do": [3600]})
    await stage.spawn(definition)
    await stage.lag_is_zero()

    async def scripts():
        return (await stage.redis.info("commandstats"))["cmdstat_evalsha"]["calls"]

    async def is_quiet():
        before = await scripts()
        await asyncio.sleep(2)  # The period that is measured.
        return await scripts() - before < 2 * 6 * len(definition["agents"])

    await until(is_quiet, 15)
    task_id = next(task_id for task_id in await stage.client.find("e") if task_id.startswith("a-"))
    await stage.client.cancel(task_id, by="ops")
    assert (await stage.outcomes(1, seconds=10))["e"]["status"] == "cancelled"


@pytest.mark.xdist_group("own servers")
@pytest.mark.parametrize("codec", [None, "gzip"])
async def test_a_damaged_batch_holds_only_its_partition_until_it_is_skipped(
    own_servers, new_stage, codec
):
    stage = await new_stage(own_servers.environment)
    await stage.create_topic(partitions=2)
    producer = await stage.new_producer(compression_type=codec)
    ends = []
    for ids in (range(3), range(3, 10), range(10, 12)):
        batch = producer.create_batch()
        for number in ids:
            batch.append(key=b"k", value=json.dumps({"id": number}).encode(), timestamp=None)
        await (await producer.send_batch(batch, stage.topic, partition=0))
        # The broker lists a new topic a moment before it has the partition's folder.
        (segment,) = own_servers.folder.rglob(f"{stage.topic}-0/*.log")
        ends.append(segment.stat().st_size)
    with segment.open("r+b") as file:
        file.seek(ends[1] - 5)
        file.write(b"XX")
    definition = app(handler=ECHO, event_id="/id")
    worker, url = await stage.serve("run", definition)
    reason = await is_shown(stage, worker, url, "damaged_batch", f"{stage.topic}:0:3")
    await stage.publish({"id": "other"}, partition=1)
    assert set(await stage.outcomes(4)) == {"0", "1", "2", "other"}

    code, _, errors = await stage.cli("agents", "skip", "a", f"{stage.topic}:0:10")
    assert (code, "nothing was skipped" in errors) == (1, True)
    assert (await stage.cli(*re.search("`stepline (.*)`", reason)[1].split()))[0] == 0
    assert set(await stage.outcomes(6)) == {"0", "1", "2", "other", "10", "11"}
    await stage.lag_is_zero()
    (letter,) = await stage.messages("dead-letters")
    assert (letter["cause"], letter["reason"][:14]) == ("damaged_batch", "Offsets 3 to 9")
    assert len(worker.lines("assigned")) == 1
    plan = (await stage.replay(definition, "--mode", "recover", "--from", "earliest"))["plan"]
    assert Counter({e["kind"]: e["count"] for e in plan["events"]}) == {"finished": 6}


@pytest.mark.xdist_group("own servers")
async def test_a_worker_waits_for_a_broker_that_is_slow_at_its_start(own_servers, new_stage):
    stage = await new_stage(own_servers.environment)
    await stage.publish({"id": "e"})
    own_servers.kafka.child.process.send_signal(signal.SIGSTOP)
    try:
        worker = stage.command("run", stage.app_file(app(handler=ECHO)))
        assert "Kafka did not answer" in (await worker.logs("paused"))[0]["reason"]
    finally:
        own_servers.kafka.child.process.send_signal(signal.SIGCONT)
    await worker.logs("finished")
