"""Redis goes back by a moment, as in a failover, between two of a worker's commands."""

import contextlib
import uuid

import pytest

from stepline.state.redis_store import RedisStore
from stepline.state.store import Denied, OwnershipLost
from tests.state.test_store import ENDING, admit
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
        await opened.witness("a", "one").testimony()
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
    assert await store.witness("a", "one").testimony() is None


async def test_a_claim_that_is_sent_again_does_not_hide_the_loss(store, monkeypatch):
    await admit(store, "1")
    go_back = await copy_of(store._client, store._namespace)
    store._batcher._patient, exchange = True, store._batcher._exchange

    async def fail_over(_):
        monkeypatch.setattr(store._batcher, "_exchange", exchange)
        await admit(store, "2")
        await go_back()
        raise OSError

    monkeypatch.setattr(store._batcher, "_exchange", fail_over)
    assert (await admit(store, "3"))[1] is Denied.LOST


async def test_a_write_is_not_cleared_if_only_its_intent_is_lost(store):
    held, _ = await admit(store)
    go_back = await copy_of(store._client, store._namespace)
    await store.append(held, 1, b"intent", "", "")
    await go_back()
    with pytest.raises(OwnershipLost):
        await store.attest(held, 2)


@pytest.mark.parametrize("lost", ["1", "2", "12"])
async def test_a_rebuild_puts_lost_events_ahead_of_later_ones(stage, lost):
    definition = app(execution={"send_within_seconds": 1}, handler=OBEY, event_id="/id")
    worker = await stage.run(definition)
    await stage.publish(*({"id": n, "do": [3600]} for n in "123"), key="k")
    await stage.lag_is_zero()
    await worker.stop()
    ids = {n: (await stage.task(n))["task_id"] for n in "123"}
    (queue,) = await stage.redis.keys(f"stepline:{{{stage.namespace}*:q:*")
    prefix = queue.decode().rpartition("q:")[0]
    for local_id in (ids[n][-32:] for n in lost):
        await stage.redis.delete(f"{prefix}t:{local_id}", f"{prefix}j:{local_id}")
        await stage.redis.lrem(queue, 1, local_id)
    if "1" in lost:
        head = (await stage.redis.lindex(queue, 0)).decode()
        await stage.redis.hset(f"{prefix}t:{head}", "status", "ready")

    await stage.replay(definition, "--mode", "recover", "--rebuild")
    assert (await stage.client._store.locate(ids["3"])).key_queue == list(ids.values())
    assert [(await stage.task(n))["status"] for n in "23"] == ["queued", "queued"]
