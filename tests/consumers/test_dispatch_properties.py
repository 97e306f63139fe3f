"""The scheduler and the offset rule, under any order of arrivals, endings and rebalances."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepline.agents.driver import Place
from stepline.consumers.dispatch import lanes
from stepline.consumers.dispatch.scheduler import Scheduler
from stepline.consumers.group.progress import Progress
from stepline.schemas.wire.records import Record
from tests.support.waiting import until

SLOTS = 3
keys = st.sampled_from([b"a", b"a", b"a", b"b", b"c", None])
actions = st.one_of(
    st.tuples(st.just("fetch"), st.integers(1, 6)),
    st.tuples(st.sampled_from(["place", "place", "end", "end", "refuse"]), st.integers(0, SLOTS)),
    st.tuples(st.just("crowd"), st.booleans()),
    st.tuples(st.just("rebalance"), st.none()),
)


class Simulation:
    """Plays Kafka, and the executor whose calls the test ends one by one."""

    def __init__(self, log):
        self.log, offset = [], 0
        for key, gap in log:
            self.log.append(Record("t", 0, offset + gap, key=key, value=b"{}"))
            offset += gap + 1
        self.scheduler = Scheduler(self, SLOTS)
        self.progress = Progress(0, 4, 1000)
        self.active, self.placed, self.done = [], set(), set()
        self.crowded = self.ever_crowded = False
        self.violations = []

    def tenant_of(self, record):
        return record.offset % 3

    async def handle(self, record, placed):
        earlier = {r.offset for r in self.log if r.key == record.key and r.offset < record.offset}
        if record.key and not earlier <= (self.placed if self.ever_crowded else self.done):
            self.violations.append(record)
        self.active.append((record, placed, ending := asyncio.Future()))
        return await ending

    async def act(self, action, argument):
        if action == "fetch":
            # One record too early, as when an offset in flight arrives again.
            unread = [r for r in self.log if r.offset >= self.progress.next_offset - 1]
            for record in unread[: argument + 1]:
                if self.progress.receive(record.offset):
                    self.scheduler.offer(record, self.progress)
        elif action == "crowd":
            self.crowded = argument
            self.ever_crowded |= argument
        elif action == "rebalance":
            self.progress.revoked = True
            self.scheduler.drop_waiting()
            self.progress = Progress(self.progress.safe_offset, 4, 1000)
        elif self.active:
            self._touch(action, argument % len(self.active))
        self.scheduler.start_offered(crowded=self.crowded)
        for _ in range(6):
            await asyncio.sleep(0)
        unfinished = [r.offset for r in self.log if r.offset not in self.done]
        assert self.progress.safe_offset <= min(unfinished, default=10**9)
        assert len(self.active) <= SLOTS
        assert not self.violations

    def _touch(self, action, index):
        record, placed, ending = self.active[index]
        if action != "refuse":
            self.placed.add(record.offset)
            placed((Place.RUNNING, Place.WAITING, Place.NOT_NEEDED)[record.offset % 3])
        if action == "end":
            self.done.add(record.offset)
        if action != "place":
            self.active.pop(index)
            ending.set_result(action == "end")


async def play(log, script):
    # Retries come at once, so that the test never waits.
    loop = asyncio.get_running_loop()
    loop.call_later = lambda _, *call: loop.call_soon(*call)
    simulation = Simulation(log)
    for action in script:
        await simulation.act(*action)
    for _ in range(2 * len(log) + SLOTS):
        await simulation.act("fetch", 6)
        await simulation.act("end", 0)
    assert simulation.progress.safe_offset == simulation.log[-1].offset + 1
    assert simulation.progress.held_records == 0


@settings(max_examples=300)
@given(
    st.lists(st.tuples(keys, st.sampled_from([0, 0, 3])), min_size=1, max_size=20),
    st.lists(actions, min_size=10, max_size=60),
)
def test_keys_stay_in_order_and_no_unfinished_record_is_committed(log, script):
    with mock.patch.object(lanes, "HOT_RECORDS", 3):
        asyncio.run(play(log, script))


async def test_a_hot_key_takes_one_slot_and_leaves_the_rest_to_others():
    simulation = Simulation([(b"hot", 0)] * 5 + [(b"b", 0), (b"c", 0)])
    await simulation.act("fetch", 7)
    await simulation.act("place", 0)
    assert [record.key for record, *_ in simulation.active] == [b"hot", b"b", b"c"]
    simulation.scheduler.close()
    simulation.scheduler.abort()


def test_a_key_that_fills_its_partitions_buffer_is_moved_out_ahead_of_any_backlog():
    waiting = lanes.Lanes()
    for key in [*["hot"] * (lanes.HOT_RECORDS + 1), "b", "c"]:
        waiting.add(key, key)
    waiting.placed(waiting.take(overflow=False), queued=False)
    assert [waiting.take(overflow=False), waiting.take(overflow=True)] == ["b", "hot"]
    waiting.placed("hot", queued=True)
    assert waiting.take(overflow=True) == "c"


def test_a_hot_key_whose_records_run_takes_turns_with_the_others():
    waiting, taken = lanes.Lanes(), []
    for key in [*["hot"] * (2 * lanes.HOT_RECORDS), "b", "c"]:
        waiting.add(key, key)
    for _ in range(4):
        taken.append(key := waiting.take(overflow=True))
        waiting.placed(key, queued=False)
        waiting.ended(key)
    assert taken == ["hot", "b", "c", "hot"]


async def order_of_starts(keys, place_of):
    """The offsets of one partition's records, as a worker with one slot starts them."""
    started, progress = [], Progress(0, 100, 1000)

    async def handle(record, placed):
        started.append(record.offset)
        placed(place_of(record.offset))
        return True

    scheduler = Scheduler(SimpleNamespace(handle=handle, tenant_of=lambda _: None), 1)
    for offset, key in enumerate(keys):
        progress.receive(offset)
        scheduler.offer(Record("t", 0, offset, key=key.encode()), progress)
    scheduler.start_offered(crowded=False)
    await until(lambda: progress.safe_offset == len(keys))
    return started


@pytest.mark.parametrize("place", [Place.NOT_NEEDED, Place.WAITING])
async def test_a_record_that_does_not_run_leaves_the_next_of_its_key_its_place_in_line(place):
    order = await order_of_starts("aabacd", lambda at: place if at < 2 else Place.RUNNING)
    assert order == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("place", [Place.RUNNING, Place.AWAITED])
async def test_a_record_that_runs_sends_its_key_to_the_end_of_the_line(place):
    assert await order_of_starts("aabacd", lambda _: place) == [0, 2, 4, 5, 1, 3]


async def test_a_run_from_before_a_rebalance_does_not_use_its_keys_turn_up():
    # Offsets that divide by three are of one tenant, and run.
    simulation = Simulation([(b"a", 0), *((key, 2) for key in (b"b", b"c", b"d", b"e"))])
    for action in [("fetch", 5), ("place", 0), ("rebalance", None), ("fetch", 5), ("end", 0)]:
        await simulation.act(*action)
    assert [record.key for record, *_ in simulation.active] == [b"b", b"c", b"a"]
    simulation.scheduler.close()
    simulation.scheduler.abort()
