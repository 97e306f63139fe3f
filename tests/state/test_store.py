"""One suite for the store on Redis and on Redis Cluster."""

import asyncio
import contextlib
import itertools

import pytest

from stepline.schemas.errors import OwnershipLost
from stepline.schemas.wire import task_ids
from stepline.state.redis.store import Marker, RedisStore
from stepline.state.store import (
    CANCEL,
    Append,
    Claim,
    Denied,
    Ending,
    MemoryWrite,
    NewTask,
    StoredTask,
    Wake,
)
from stepline.state.vault.subject_records import Erasure
from tests.support.waiting import until

LONG = 60_000
ENDING = Ending("completed", "", LONG, LONG)
tokens = itertools.count()


def claim_of(event="e", key=b"k", worker="one", lease_ms=LONG):
    return Claim(task_ids.make("a", key, "", event), worker, f"t{next(tokens)}", lease_ms)


async def admit(store, event="e", key=b"k", content="5a", max_queue=10, **owner):
    held = claim_of(event, key, **owner)
    return held, await store.claim(held, LONG, NewTask(event, key, content, b"event", max_queue))


async def due(store, lapsed_before=0):
    return (await store.sweep("a", "sweeper", LONG, lapsed_before=lapsed_before, limit=100)).due


async def reap(store):
    async def freed():
        now = (await store.sweep("a", "sweeper", LONG, lapsed_before=0, limit=1)).now
        return await due(store, now)

    return await until(freed)


async def test_appends_are_read_back_in_order_under_a_timestamped_snapshot(store):
    held, claimed = await admit(store)
    await store.append(held, Append(1, b"\x00\xff opaque", "turn1", '{"model_calls":1}'))
    await store.append(held, Append(2, b"a note", "", '{"model_calls":1}'))
    stored = await store.read(held.task_id)
    assert stored.entries == [b"event", b"\x00\xff opaque", b"a note"]
    snapshot = stored.snapshot
    assert (snapshot.status, snapshot.step, snapshot.owner) == ("running", "turn1", "one")
    assert snapshot.usage == '{"model_calls":1}'
    assert snapshot.updated >= claimed.snapshot.created > 0


async def test_every_operation_can_be_repeated_after_a_lost_reply(store):
    held, _ = await admit(store)
    await admit(store, "second")
    await admit(store, "third")
    again = await store.claim(held, LONG, NewTask("e", b"k", "5a", b"event", 10))
    assert again.entries == [b"event"]
    for _ in range(2):
        await store.append(held, Append(1, b"step", "s", ""))
    for _ in range(2):
        await store.close(held, Ending("failed", "", LONG, LONG))
    assert await due(store) == [claim_of("second").task_id]


async def test_a_task_with_a_live_owner_cannot_be_claimed(store):
    await admit(store)
    now = (await store.sweep("a", "two", LONG, lapsed_before=0, limit=1)).now
    assert await due(store, now) == []
    assert (await admit(store, worker="two"))[1] is Denied.BUSY


async def test_an_old_owner_can_store_nothing_after_a_takeover(store):
    old, _ = await admit(store, lease_ms=1)
    await store.append(old, Append(1, b"first", "s1", ""))
    await reap(store)
    new, claimed = await admit(store, worker="two")
    assert claimed.entries == [b"event", b"first"]
    with pytest.raises(OwnershipLost):
        await store.append(old, Append(2, b"late", "s2", ""))
    with pytest.raises(OwnershipLost):
        await store.explain(old, "late")
    await store.release(old, Wake(0, "late", 0))
    await store.close(old, ENDING)
    stored = await store.read(new.task_id)
    assert (stored.entries, stored.snapshot.owner) == ([b"event", b"first"], "two")


async def test_a_journal_that_was_rolled_back_refuses_the_next_entry(store):
    held, _ = await admit(store)
    with pytest.raises(OwnershipLost):
        await store.append(held, Append(2, b"after a gap", "s", ""))


async def test_only_crashes_without_progress_count_and_only_those_alone_blame(store):
    held, _ = await admit(store, lease_ms=1)
    seen = []
    for alone, progress in [(False, False), (True, False), (False, True)]:
        await store.explain(held, "", alone=alone)
        if progress:
            await store.append(held, Append(1, b"step", "s", ""))
        await reap(store)
        held, claimed = await admit(store, lease_ms=1)
        seen.append((claimed.snapshot.crashes, claimed.snapshot.strikes))
    assert seen == [(1, 0), (2, 1), (1, 0)]


async def test_a_key_runs_its_tasks_one_at_a_time_in_order(store):
    held, _ = await admit(store, "1")
    assert [(await admit(store, event))[1] for event in "23"] == [Denied.PARKED] * 2
    assert (await admit(store, "other", key=b"other"))[1].entries
    for event in "23":
        assert await store.claim(claim_of(event), LONG) is Denied.PARKED
        assert await store.close(held, ENDING) == claim_of(event).task_id
        held = claim_of(event)
        assert (await store.claim(held, LONG)).snapshot.event_id == event
    assert await store.close(held, ENDING) is None


async def test_events_without_a_key_do_not_queue(store):
    assert all([(await admit(store, event, key=None))[1].entries for event in "123"])


async def test_a_full_queue_stores_nothing(store):
    verdicts = [(await admit(store, event, max_queue=1))[1] for event in "123"]
    assert verdicts[1:] == [Denied.PARKED, Denied.FULL]
    assert await store.read(claim_of("3").task_id) is None


async def test_a_finished_task_is_a_duplicate_until_its_window_ends(store):
    held, _ = await admit(store)
    await store.close(held, ENDING)
    assert (await admit(store))[1] is Denied.FINISHED
    assert (await admit(store, content="07"))[1] is Denied.CONFLICT

    brief, _ = await admit(store, "brief")
    await store.close(brief, Ending("completed", "", 1, 1))

    async def forgotten():
        return await store.read(brief.task_id) is None

    await until(forgotten)
    assert await store.claim(claim_of("brief"), LONG) is Denied.GONE


async def test_the_owner_of_a_task_that_redis_has_lost_is_refused_and_gets_no_script_error(store):
    lost = claim_of("lost")
    await admit(store, "later")
    await admit(store, "last")
    assert await store.newcomers(lost.task_id, 10, []) == {}
    assert (await store.locate(lost.task_id)).key_queue == []
    assert await store.status_of(lost.task_id, lost.task_id) is None
    assert await store.signal(lost.task_id, "go", b"{}") is None
    assert await store.release(lost, Wake(0, "", 0, listens=True)) is None
    for attempt in (
        lambda: store.append(lost, Append(1, b"step", "s", "")),
        lambda: store.attest(lost, 1),
        lambda: store.explain(lost, "waiting"),
        lambda: store.reserve(lost, [], [claim_of("later").task_id]),
    ):
        with pytest.raises(OwnershipLost):
            await attempt()
    assert await store.read(lost.task_id) is None


async def test_a_waiting_task_wakes_at_its_time_and_not_before(store):
    late, _ = await admit(store, "late", key=b"late")
    soon, _ = await admit(store, "soon")
    await store.release(late, Wake(LONG, "sleeping", 0))
    await store.release(soon, Wake(20, "sleeping", 0))
    assert await until(lambda: due(store)) == [soon.task_id]
    assert await store.claim(claim_of("late", b"late"), LONG) is Denied.PARKED
    assert (await store.claim(claim_of("soon"), LONG)).snapshot.status == "running"
    assert await due(store) == []


@pytest.mark.parametrize("before_parking", [True, False])
async def test_a_signal_wakes_a_task_whenever_it_comes(store, before_parking):
    held, _ = await admit(store)
    steps = [store.signal(held.task_id, "s", b"1"), store.release(held, Wake(None, "waiting", 0))]
    for step in steps if before_parking else reversed(steps):
        await step
    assert await due(store) == [held.task_id]
    assert (await store.claim(claim_of(), LONG)).signals == {"s": b"1"}


async def test_of_signals_sent_at_once_one_wins(store):
    held, _ = await admit(store)
    answers = await asyncio.gather(*(store.signal(held.task_id, "s", b"%d" % n) for n in range(9)))
    assert len(set(answers)) == 1
    await store.close(held, ENDING)
    assert await store.signal(held.task_id, "s", b"late") is None


async def test_a_task_that_gives_up_its_key_rejoins_at_the_end(store):
    first, _ = await admit(store, "1")
    await admit(store, "2")
    assert await store.release(first, Wake(None, "", 0, hold_key=False)) == claim_of("2").task_id
    second = claim_of("2")
    await store.claim(second, LONG)
    await store.signal(first.task_id, "s", b"1")
    assert await store.claim(claim_of("1"), LONG) is Denied.PARKED
    assert await store.close(second, ENDING) == first.task_id


async def test_a_cancelled_task_leaves_its_queue_without_letting_others_jump(store):
    first, _ = await admit(store, "1")
    second, _ = await admit(store, "2")
    await admit(store, "3")
    await store.signal(second.task_id, CANCEL, b"{}")
    assert (await store.claim(second, LONG)).signals == {CANCEL: b"{}"}
    assert await store.close(second, ENDING) is None
    assert (await store.locate(first.task_id)).key_queue == [first.task_id, claim_of("3").task_id]


async def test_an_owner_learns_of_a_cancellation_with_its_next_step(store):
    held, _ = await admit(store)
    assert not await store.append(held, Append(1, b"step", "s", ""))
    await store.signal(held.task_id, CANCEL, b"{}")
    assert await store.append(held, Append(2, b"step", "t", ""))


async def test_memory_is_written_with_its_step_and_only_by_the_owner(store):
    old, _ = await admit(store, lease_ms=1)
    await store.append(
        old, Append(1, b"step", "s", "", memory=MemoryWrite(b"k", 1, b"first", LONG))
    )
    await reap(store)
    with pytest.raises(OwnershipLost):
        await store.append(
            old, Append(2, b"late", "s", "", memory=MemoryWrite(b"k", 2, b"late", LONG))
        )
    assert [await store.recall("a", key) for key in (b"k", b"other")] == [b"first", None]


async def test_a_marker_outlasts_the_journal(store):
    held, _ = await admit(store, content="aaaaaaaa")
    await store.close(held, Ending("cancelled", "", 1, LONG))

    async def only_marked():
        return not (await store.read(held.task_id)).entries

    await until(only_marked)
    assert (await store.read(held.task_id)).snapshot.status == "cancelled"
    assert (await admit(store, content="aaaaaaaa"))[1] is Denied.FINISHED
    assert (await admit(store, content="bbbbbbbb"))[1] is Denied.CONFLICT


async def test_a_new_generation_joins_the_end_of_its_queue_once(store):
    first, _ = await admit(store, "1")
    again = (first.task_id, NewTask("1", b"k", "5a", b"", 0), [b"event", b"retry"], 2)
    assert not await store.restore(*again)
    await store.close(first, ENDING)
    second, _ = await admit(store, "2")
    assert [await store.restore(*again) for _ in range(2)] == [True, False]
    assert (await store.locate(first.task_id)).key_queue == [second.task_id, first.task_id]
    assert (await store.read(first.task_id)).entries == [b"event", b"retry"]


async def test_a_shared_value_changes_only_from_the_expected_one(store):
    assert await store.swap("name", None, b"one") == b"one"
    assert await store.swap("name", None, b"two") == b"one"
    assert await store.swap("name", b"one", b"two") == b"two"
    assert await store.swap("name", b"two", None) is None
    assert await store.get("name") is None


async def test_tasks_in_every_bucket_are_found(store):
    admitted = await asyncio.gather(*(admit(store, key=b"%d" % n, lease_ms=1) for n in range(99)))

    async def all_freed():
        return set(await reap(store)) == {held.task_id for held, _ in admitted}

    assert await until(all_freed)


async def test_those_due_longest_come_first(store):
    released = []
    for number in range(8):
        held, _ = await admit(store, key=b"%d" % number)
        await store.release(held, Wake(0, "", 0))
        released.append(held.task_id)
        due_at = (await store.locate(held.task_id)).wakes_at

        async def a_millisecond_later(held=held, due_at=due_at):
            return (await store.locate(held.task_id)).now > due_at

        await until(a_millisecond_later)
    assert await due(store) == released


async def test_a_worker_that_keeps_claiming_still_hears_what_it_holds(store):
    forgotten, _ = await admit(store, lease_ms=2000)

    async def reported():
        await store.claim(forgotten, LONG)
        return forgotten in (await store.sweep("a", "one", 2000, lapsed_before=0, limit=1)).held

    await until(reported, 10)


async def test_a_cluster_needs_no_namespace(cluster_url):
    async with contextlib.aclosing(await RedisStore.open(cluster_url, "")) as store:
        assert isinstance((await admit(store))[1], StoredTask)


async def test_many_endings_are_marked_at_once(store):
    keys = {f"e{n}": b"busy" if n < 250 else b"%d" % n for n in range(350)}
    now = store.now_ms()
    markers = [
        Marker(claim_of(event, key).task_id, key, "5a", "failed", 2, f"0:{n}", now)
        for n, (event, key) in enumerate(keys.items())
    ]
    await store.mark_ended(markers, LONG)
    found = await asyncio.gather(*(store.read(marker.task_id) for marker in markers))
    assert [(t.snapshot.status, t.snapshot.generation, t.snapshot.archive) for t in found] == [
        ("failed", 2, marker.archive) for marker in markers
    ]
    assert (await admit(store, "e0", b"busy"))[1] is Denied.FINISHED
    assert (await admit(store, "e1", b"busy", "6b"))[1] is Denied.CONFLICT


async def test_restored_keys_join_those_that_are_there_unless_an_erasure_destroyed_them(store):
    records = store.vault.records
    await records.add_keys({"kept:0:first": "1"})
    await records.note_erasure("erased", Erasure(5, {}, is_done=True))
    await records.note_erasure("erasing", Erasure(5, {}))
    wanted = {
        "new": ["new:0:b", "new:0:a"],
        "kept": ["kept:0:first", "kept:0:second"],
        "erased": ["erased:5:later"],
        "erasing": ["erasing:0:old"],
        "unknown": [],
    }
    labels = ["kept:0:second", "erased:0:old", *itertools.chain(*wanted.values())]
    for _ in range(2):
        await records.add_keys(dict.fromkeys(labels, "1"))
        found = await records.get_all(list(wanted))
        assert [list(record.keys) for record in found] == list(wanted.values())
