"""Where a group starts, what it commits, and how much it holds in memory."""

import asyncio
from datetime import UTC, datetime

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import NewPartitions, RecordsToDelete
from structlog.testing import capture_logs

from stepline import SteplineError
from stepline.consumers.dispatch import scheduler
from stepline.consumers.group import assignment
from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.handlers import echo
from tests.support.waiting import until
from tests.support.world import says


async def test_the_commit_waits_for_the_lowest_unfinished_record(stage):
    release = asyncio.Event()

    async def handle(task):
        if task.event["id"] == 2:
            await task.step("slow", release.wait)

    await stage.publish(*({"id": n} for n in range(6)))
    await stage.run(app(handler=handle, event_id="/id"))
    await stage.outcomes(5)

    async def moved():
        return (await stage.committed())[0] >= 2

    await until(moved)
    assert await stage.committed() == {0: 2}
    release.set()
    await stage.lag_is_zero()


async def test_keys_run_side_by_side_beyond_the_partition_count_and_each_in_order(stage):
    barrier, order = asyncio.Barrier(50), {}

    async def handle(task):
        await task.step("meet", barrier.wait)
        order.setdefault(task.key, []).append(task.event["n"])

    events = [{"key": key, "n": n} for key in range(50) for n in range(4)]
    await stage.publish(*events, key=lambda event: str(event["key"]))
    await stage.run(app(handler=handle))
    await stage.outcomes(200)
    assert list(order.values()) == [[0, 1, 2, 3]] * 50


async def test_gaps_from_transactions_are_committed_past_and_aborted_events_never_run(stage):
    await stage.create_topic()
    producer = await stage.new_producer(transactional_id=stage.namespace)
    for name, end in [("kept", "commit"), ("aborted", "abort"), ("last", "commit")]:
        await producer.begin_transaction()
        await stage.publish({"id": name}, producer=producer)
        await getattr(producer, f"{end}_transaction")()
    await stage.run(app(handler=echo, event_id="/id"))
    await stage.lag_is_zero()
    assert sorted(await stage.outcomes()) == ["kept", "last"]


async def test_records_deleted_before_they_were_read_are_reported_with_their_range(stage):
    await stage.publish({"id": 0})
    worker = await stage.run(app(handler=echo, event_id="/id"))
    await stage.lag_is_zero()
    await worker.stop()
    await stage.publish(*({"id": n} for n in range(1, 6)))
    await stage.admin.delete_records({TopicPartition(stage.topic, 0): RecordsToDelete(4)})
    with capture_logs() as lines:
        await stage.run(app(handler=echo, event_id="/id"))
        await stage.lag_is_zero()
    assert sorted(await stage.outcomes()) == ["0", "4", "5"]
    (letter,) = await stage.messages("dead-letters")
    assert letter["reason"].startswith("Offsets 1 to 3 of")
    assert [line["log_level"] for line in lines if line["event"] == "records lost"] == ["error"]


@pytest.mark.parametrize("cut", [0, 1])
async def test_deleted_records_of_one_partition_cost_the_other_none(stage, monkeypatch, cut):
    monkeypatch.setattr(assignment, "_FIRST_FETCH_SECONDS", 30)
    await stage.create_topic(2)
    worker = await stage.run(app(handler=echo, event_id="/id"))
    for partition in (0, 1):
        await stage.publish({"id": f"first{partition}"}, partition=partition)
    await stage.outcomes(2)
    await stage.lag_is_zero()
    await worker.stop()
    await stage.publish({"id": "deleted"}, {"id": "left"}, partition=cut)
    await stage.publish({"id": "a"}, {"id": "b"}, partition=1 - cut)
    await stage.admin.delete_records({TopicPartition(stage.topic, cut): RecordsToDelete(2)})
    await stage.run(app(handler=echo, event_id="/id"))
    await stage.lag_is_zero()
    assert sorted(await stage.outcomes()) == ["a", "b", "first0", "first1", "left"]


async def test_a_new_writing_agent_refuses_a_backlog_unless_told_where_to_start(stage, world):
    world.script(says("done"))
    await stage.publish({"id": "old"})
    worker = await stage.run(model_app(world, {"mail": write_tool(world, "mail")}, start=None))
    with pytest.raises(SteplineError, match=r"already holds 1 events.*start: latest"):
        await worker.task
    assert not world.received
    await stage.run(model_app(world, {"stock": read_tool(world, "stock")}, start=None))
    await stage.outcome()


async def test_latest_skips_the_past_once_even_with_workers_starting_together(stage):
    await stage.create_topic(partitions=4)
    for partition in range(4):
        await stage.publish({"id": f"old{partition}"}, partition=partition)
    definition = app(handler=echo, event_id="/id", start="latest")
    workers = [await stage.run(definition) for _ in range(3)]
    await stage.lag_is_zero()
    await asyncio.gather(*(worker.stop() for worker in workers))

    await stage.admin.create_partitions({stage.topic: NewPartitions(5)})
    producer = await stage.new_producer()

    async def grown():
        await producer.client.force_metadata_update()
        return len(await producer.partitions_for(stage.topic)) == 5

    await until(grown)
    await stage.publish({"id": "while down"}, partition=3)
    await stage.publish({"id": "new partition"}, partition=4, producer=producer)
    await stage.run(definition)
    await stage.lag_is_zero()
    assert sorted(await stage.outcomes()) == ["new partition", "while down"]


async def test_start_can_be_a_time(stage):
    now = datetime.now(UTC).timestamp()
    for name, age in [("before", 200), ("after", 50)]:
        await stage.publish({"id": name}, timestamp_ms=int((now - age) * 1000))
    await stage.run(app(handler=echo, event_id="/id", start=datetime.fromtimestamp(now - 99, UTC)))
    await stage.lag_is_zero()
    assert list(await stage.outcomes()) == ["after"]


async def test_a_missing_topic_is_named_and_never_created(stage):
    await stage.create_topic()
    stage.topic += "n"
    with pytest.raises(SteplineError, match=f"Did you mean '{stage.topic[:-1]}'"):
        await (await stage.run(app(handler=echo))).task
    assert stage.topic not in await stage.admin.list_topics()


@pytest.fixture
def small_buffer(monkeypatch):
    """Returns the most records that any one assignment has held in memory."""
    for name in ("BUFFER_RECORDS", "_FEWEST_RECORDS", "_POLL_RECORDS"):
        monkeypatch.setattr(assignment, name, 20)
    held, offer = [0], scheduler.Scheduler.offer

    def counting_offer(self, record, progress):
        offer(self, record, progress)
        held[0] = max(held[0], progress.held_records)

    monkeypatch.setattr(scheduler.Scheduler, "offer", counting_offer)
    return held


async def test_a_backlog_stays_on_kafka_even_across_a_rebalance(stage, small_buffer):
    release = asyncio.Event()

    async def handle(task):
        await task.step("slow", release.wait)

    await stage.create_topic(partitions=2)
    await stage.publish(*({"n": n} for n in range(600)))
    with capture_logs() as lines:
        await stage.run(app(handler=handle, max_in_flight=5))
        await until(lambda: small_buffer[0] >= 20)
        await stage.run(app(handler=handle, max_in_flight=5))
        await until(lambda: sum(len(line.get("partitions", ())) == 1 for line in lines) == 2)
    assert len(await stage.client.tasks()) <= 10
    release.set()
    await stage.outcomes(600)
    assert small_buffer[0] < 40


@pytest.mark.long
async def test_other_keys_move_past_a_hot_one_until_its_queue_is_full(stage, small_buffer):
    release, order = asyncio.Event(), []

    async def handle(task):
        if task.key == "hot":
            await task.step("slow", release.wait)
            order.append(task.event["id"])

    await stage.publish(*({"id": n} for n in range(100)), key="hot")
    await stage.publish({"id": "passes"}, key="other")
    await stage.publish(*({"id": n} for n in range(100, 300)), key="hot")
    await stage.publish({"id": "held up"}, key="other")
    await stage.run(app(handler=handle, event_id="/id", max_key_queue=150))

    await stage.messages("parked", 150)
    assert list(await stage.outcomes(1)) == ["passes"]
    assert len(await stage.client.tasks(status="queued", limit=999)) == 150
    release.set()
    await stage.outcomes(302)
    assert order == list(range(300))


async def test_the_oldest_unfinished_event_starts_first_when_finished_ones_are_read_again(stage):
    started = []

    async def handle(task):
        started.append(task.event_id)

    def publish(*names):
        return stage.publish(*({"id": name} for name in names), key=lambda event: event["id"][0])

    definition = app(handler=handle, event_id="/id", max_in_flight=1)
    await publish("a1", "a2")
    worker = await stage.run(definition)
    await stage.lag_is_zero()
    await worker.stop()
    await publish("a1", "a2", "a3", "b1", "c1")
    await stage.run(definition)
    await stage.lag_is_zero()
    assert started == ["a1", "a2", "a3", "b1", "c1"]


async def test_a_new_assignment_starts_with_the_oldest_records_of_its_partitions(
    stage, monkeypatch
):
    monkeypatch.setattr(assignment, "_FIRST_FETCH_SECONDS", 30)
    started = []

    async def handle(task):
        started.append(task.event["n"])

    await stage.create_topic(3)
    now = int(datetime.now(UTC).timestamp() * 1000)
    # The last has a clock that is behind, and must still follow the others of its partition.
    for n, (partition, at) in enumerate([(2, 1), (0, 2), (1, 3), (2, 4), (1, 5), (0, 6), (0, 0)]):
        await stage.publish({"n": n}, partition=partition, timestamp_ms=now + at)
    await stage.run(app(handler=handle, max_in_flight=1))
    await stage.outcomes(7)
    assert started == list(range(7))
