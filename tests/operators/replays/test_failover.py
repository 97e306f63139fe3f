"""Redis goes back by a moment, as in a failover, between two of a worker's commands."""

import asyncio
import contextlib
import uuid

import pytest

from stepline.agents.stored_tasks import new_task
from stepline.schemas.errors import OwnershipLost
from stepline.schemas.wire.events import Event
from stepline.schemas.wire.records import Record
from stepline.state.redis.store import RedisStore
from stepline.state.store import Append, Denied
from tests.state.test_store import ENDING, LONG, admit, claim_of
from tests.support.apps import app

OBEY = "tests.support.handlers:obey"


async def copy_of(redis, namespace):
    """Returns a function that puts the namespace's keys back as they are now."""
    pattern = f"stepline:{{{namespace}*"
    dumps = {key: await redis.dump(key) for key in await redis.keys(pattern)}

    async def go_back():
        together = redis.pipeline(transaction=True).delete(*await redis.keys(pattern))
        for key, dump in dumps.items():
            together.restore(key, 0, dump, replace=True)
        await together.execute()

    return go_back


@pytest.fixture
async def store(addresses):
    opening = RedisStore.open(addresses["STEPLINE_REDIS"], uuid.uuid4().hex)
    async with contextlib.aclosing(await opening) as opened:
        await opened.loss_detector("a", "one").watermark()
        yield opened


async def test_an_event_cannot_overtake_one_that_was_lost(store):
    await admit(store, "1")
    go_back = await copy_of(store._client, store._namespace)
    assert (await admit(store, "2"))[1] is Denied.PARKED
    await go_back()
    assert (await admit(store, "3"))[1] is Denied.LOST


async def test_no_offset_is_committed_past_a_lost_ending(store):
    held, _ = await admit(store, "1")
    go_back = await copy_of(store._client, store._namespace)
    await store.close(held, ENDING)
    await go_back()
    assert await store.loss_detector("a", "one").watermark() is None


async def test_a_claim_that_is_sent_again_does_not_hide_the_loss(store, monkeypatch):
    await admit(store, "1")
    go_back = await copy_of(store._client, store._namespace)
    store._batcher.patient, exchange = True, store._batcher._exchange

    async def fail_over(_):
        monkeypatch.setattr(store._batcher, "_exchange", exchange)
        await admit(store, "2")
        await go_back()
        raise OSError

    monkeypatch.setattr(store._batcher, "_exchange", fail_over)
    assert (await admit(store, "3"))[1] is Denied.LOST


async def test_a_late_reply_from_the_old_primary_is_not_believed(store, monkeypatch):
    held, _ = await admit(store, "1")
    go_back = await copy_of(store._client, store._namespace)
    await store.append(held, Append(1, b"intent", "", ""))
    exchange = store._batcher._exchange

    async def fail_over_behind(batch):
        monkeypatch.setattr(store._batcher, "_exchange", exchange)
        replies = await exchange(batch)
        await go_back()
        await admit(store, "2")
        return replies

    monkeypatch.setattr(store._batcher, "_exchange", fail_over_behind)
    with pytest.raises(OwnershipLost):
        await store.attest(held, 2)
    assert not await store.loss_detector("a", "one").is_intact()


async def test_replies_that_overtake_each_other_are_no_loss(store):
    claims = await asyncio.gather(*(admit(store, str(n), max_queue=1000) for n in range(500)))
    assert Denied.LOST not in [claimed for _, claimed in claims]
    assert await store.loss_detector("a", "one").watermark()


async def test_a_write_is_not_cleared_if_only_its_intent_is_lost(store):
    held, _ = await admit(store)
    go_back = await copy_of(store._client, store._namespace)
    await store.append(held, Append(1, b"intent", "", ""))
    await go_back()
    with pytest.raises(OwnershipLost):
        await store.attest(held, 2)


@pytest.mark.parametrize(
    ("queue", "rebuilt"),
    [("3 4", "2 3 4"), ("1 3", "1 2 3"), ("3*", "3 2"), ("0* 1*", "0 1 2"), ("3 0*", "2 3 0")],
)
async def test_a_rebuilt_task_passes_only_later_events_that_have_not_begun(store, queue, rebuilt):
    """Tasks are named by their offsets. A star marks a retry."""

    async def restore(name, **options):
        record = Record("in", 0, int(name[0]), key=b"k", value=b"{}")
        new = new_task(Event(claim_of(name[0]).task_id, name[0], record, {}, {}), "")
        entries = [new.first_entry] + [b"step"] * name.count("*")
        await store.restore(claim_of(name[0]).task_id, new, entries, len(entries), **options)

    for name in queue.split():
        await restore(name)
    await store.claim(claim_of(queue[0]), LONG)
    await restore("2", overrule=True)
    head, *rest = ids = [claim_of(name).task_id for name in rebuilt.split()]
    assert (await store.locate(head)).key_queue == ids
    assert (await store.read(head)).snapshot.status in ("ready", "running")
    assert {(await store.read(task_id)).snapshot.status for task_id in rest} == {"queued"}


async def test_recovery_puts_a_lost_event_back_between_its_neighbours(stage):
    definition = app(execution={"send_within_seconds": 1}, handler=OBEY, event_id="/id")
    worker = await stage.run(definition)
    await stage.publish(*({"id": n, "do": [3600]} for n in "123"), key="k")
    await stage.lag_is_zero()
    await worker.stop()
    ids = [(await stage.task(n))["task_id"] for n in "123"]
    (queue,) = await stage.redis.keys(f"stepline:{{{stage.namespace}*:q:*")
    await stage.redis.delete(
        *await stage.redis.keys(f"stepline:{{{stage.namespace}*:{ids[1][-32:]}")
    )
    await stage.redis.lrem(queue, 1, ids[1][-32:])

    await stage.replay(definition, "--mode", "recover", "--rebuild")
    assert (await stage.client._store.locate(ids[0])).key_queue == ids
