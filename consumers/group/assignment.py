"""Reads and commits the partitions that this worker has between two rebalances."""

import asyncio
import contextlib
import heapq
import time
from collections.abc import Collection

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError, OffsetOutOfRangeError

from stepline.consumers.dispatch.executor import Executor
from stepline.consumers.dispatch.stalls import Stall
from stepline.consumers.dispatch.supervisor import Supervisor
from stepline.producers.kafka import unsupported
from stepline.producers.kafka.reader import poll, record_of
from stepline.schemas.errors import Damaged
from stepline.schemas.support import clock, describe
from stepline.schemas.wire import Record
from stepline.state.vault.seals import UNSEALED

from . import positions
from .progress import Progress
from .rewinds import flag
from .ticker import Ticker

# Records that wait for a slot or for their key, shared out among the partitions.
BUFFER_RECORDS = 2000
BUFFER_BYTES = 32 * 1024 * 1024
_FEWEST_RECORDS = 100
_POLL_RECORDS = 500
# One fetch is in flight per broker, so this is how long a resumed partition may wait.
POLL_MS = 100
# An idle agent has no partition to resume, and a new record ends the wait at once.
_IDLE_POLL_MS = 2000
_IDLE_AFTER_SECONDS = 3
_FIRST_FETCH_SECONDS = 0.2
_RETRY_DAMAGED_SECONDS = 2
_COMMIT_INTERVAL_SECONDS = 0.2
_COMMIT_SECONDS = 3


class Assignment:
    def __init__(
        self,
        consumer: AIOKafkaConsumer,
        partitions: Collection[TopicPartition],
        executor: Executor,
        supervisor: Supervisor,
    ) -> None:
        self._consumer = consumer
        self._partitions = partitions
        self._executor = executor
        self._scheduler, self._rewinds = executor.scheduler, executor.rewinds
        self._supervisor = supervisor
        self._log = executor.log
        self._runs_vouched_for = -1
        # When it last polled. None while it has no room for records.
        self.polled_at: float | None = time.monotonic()
        self._progress: dict[TopicPartition, Progress] = {}
        self._received_at = time.monotonic()
        # The partitions that stand at a damaged batch, and when to try that again.
        self._damaged: set[TopicPartition] = set()
        self._retry_damaged_at = 0.0

    async def run(self) -> None:
        # An idle worker's long fetch would keep the new partitions from being fetched.
        unsupported.set_fetch_wait(self._consumer, POLL_MS)
        # The last owner's commits are checked before ours replace them.
        await self._supervisor.check()
        self._executor.stir()  # A member may have died with tasks in hand.
        if not all(map(self._consumer.partitions_for_topic, self._executor.program.sources)):
            await self._supervisor.look_for_topics()
        await self._find_positions()
        self._log.info("assigned", partitions=sorted(f"{t}:{n}" for t, n in self._partitions))
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_committing())
            group.create_task(self._keep_reading())
            self._executor.peers.reads_since = self._executor.peers.reads_since or clock.now_ms()
            program = self._executor.program
            if program.agent.cron and TopicPartition(program.names.ticks, 0) in self._partitions:
                about = (program.agent.cron, self._executor, lambda: bool(self._supervisor.paused))
                group.create_task(Ticker(*about).run())

    async def revoke(self) -> None:
        """Call after `run` has ended. Tasks that are running go on, under this worker's lease."""
        for progress in self._progress.values():
            progress.revoked = True
        self._scheduler.drop_waiting()
        for tp in self._damaged:
            self._executor.stalls.set(Stall.DAMAGED_BATCH, None, tp)
        await self._commit()

    async def _find_positions(self) -> None:
        if not self._partitions:
            return
        consumer, count = self._consumer, len(self._partitions)
        committed = await positions.committed_after_start(
            consumer, self._partitions, self._executor.program.agent.start
        )
        added = [tp for tp in self._partitions if tp not in committed]
        starts = committed | (await consumer.beginning_offsets(added) if added else {})
        await self._rewinds.load(starts)
        for tp, offset in starts.items():
            max_records = max(BUFFER_RECORDS // count, _FEWEST_RECORDS)
            self._progress[tp] = Progress(
                offset, max_records, BUFFER_BYTES // count, committed.get(tp)
            )
        self._rewind()

    def _rewind(self) -> None:
        """A failed poll may have moved positions past records that it never returned."""
        for tp, progress in self._progress.items():
            self._consumer.seek(tp, progress.next_offset)

    async def _keep_reading(self) -> None:
        scheduler, is_first = self._scheduler, len(self._progress) > 1
        while True:
            # A full partition is paused by not asking for it. aiokafka then stops fetching it,
            # whereas pause() would also throw away what it has fetched.
            readable = [tp for tp in self._progress if tp not in self._damaged]
            wanted = [tp for tp in readable if not self._progress[tp].full]
            scheduler.start_offered(crowded=len(wanted) < len(readable))
            try:
                if is_first:
                    is_first = False
                    await self._poll_each()
                elif self._damaged and time.monotonic() > self._retry_damaged_at:
                    await self._retry_damaged()
                elif wanted or not self._progress:
                    self.polled_at = time.monotonic()
                    await self._poll(wanted, _POLL_RECORDS, self._wait_ms(wanted))
                else:
                    await self._wait_for_room()
            except OffsetOutOfRangeError:
                await self._return_to_range()
            except Damaged:
                await self._find_damage()
            await asyncio.sleep(0)  # A poll that is served from memory does not yield.

    async def _wait_for_room(self) -> None:
        self.polled_at = None
        self._scheduler.room.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RETRY_DAMAGED_SECONDS):
                await self._scheduler.room.wait()

    def _wait_ms(self, wanted: list[TopicPartition]) -> int:
        is_idle = time.monotonic() - self._received_at > _IDLE_AFTER_SECONDS
        ms = _IDLE_POLL_MS if is_idle and len(wanted) == len(self._progress) else POLL_MS
        unsupported.set_fetch_wait(self._consumer, ms)
        return ms

    async def _poll(self, wanted: list[TopicPartition], limit: int, ms: int = POLL_MS) -> int:
        return await self._offer(wanted, await poll(self._consumer, wanted, ms, limit))

    async def _poll_each(self) -> None:
        """Or the partition that is fetched last would start last after every rebalance."""
        deadline, batches = time.monotonic() + _FIRST_FETCH_SECONDS, {}
        for tp, progress in self._progress.items():
            ms = max(round((deadline - time.monotonic()) * 1000), 0)
            batches.update(await poll(self._consumer, [tp], ms, progress.max_records))
        await self._offer(list(self._progress), batches)

    async def _offer(
        self, wanted: list[TopicPartition], batches: dict[TopicPartition, list[ConsumerRecord]]
    ) -> int:
        if batches:
            self._received_at = time.monotonic()
            unsupported.set_fetch_wait(self._consumer, POLL_MS)
        # Each partition keeps its own order, whatever its timestamps are.
        for message in heapq.merge(*batches.values(), key=lambda m: m.timestamp or 0):
            progress = self._progress[message.topic, message.partition]
            if progress.receive(message.offset):
                self._scheduler.offer(record_of(message), progress)
        for tp in wanted:
            self._progress[tp].pass_gap(await self._consumer.position(tp))
        return sum(map(len, batches.values()))

    async def _return_to_range(self) -> None:
        first = await self._consumer.beginning_offsets(list(self._progress))
        ends = await self._consumer.end_offsets(list(self._progress))
        for tp, progress in list(self._progress.items()):
            at = progress.next_offset
            if at < first[tp]:
                reason = (
                    f"Offsets {at} to {first[tp] - 1} of {tp.topic}:{tp.partition} were deleted "
                    "before they were read. Raise the topic's retention, and publish them again."
                )
                await self._report(tp, at, "records_lost", reason)
                progress.pass_gap(first[tp])
            elif at > ends[tp]:
                reason = (
                    f"{tp.topic}:{tp.partition} ends at {ends[tp]}, before offset {at}: it was "
                    "truncated or recreated. It is read again from its beginning."
                )
                await self._report(tp, at, "partition_reset", reason)
                self._rewinds.forget(tp)
                self._progress[tp] = Progress(first[tp], progress.max_records, progress.max_bytes)
        self._rewind()

    async def _find_damage(self) -> None:
        """The error names no partition and no offset. Find them, one record at a time."""
        self._rewind()
        for tp in self._progress.keys() - self._damaged:
            for _ in range(_POLL_RECORDS):
                if self._progress[tp].full or not await self._read_one(tp):
                    break

    async def _read_one(self, tp: TopicPartition) -> bool:
        """Whether the partition has moved."""
        progress = self._progress[tp]
        try:
            return bool(await self._poll([tp], 1))
        except Damaged as error:
            self._consumer.seek(tp, at := progress.next_offset)
            if isinstance(error.__cause__, UnicodeDecodeError):
                reason = "A header name in this record's batch is not UTF-8. Publish it again."
                await self._skip(tp, at + 1, "unreadable_record", reason)
                return True
            self._damaged.add(tp)
            where, agent = f"{tp.topic}:{tp.partition}:{at}", self._executor.program.name
            reason = (
                f"The partition is held at {where}, a batch that cannot be read ({error}). Repair "
                "it from a replica, or give its events up with "
                f"`stepline agents skip {agent} {where}`."
            )
            self._executor.stalls.set(Stall.DAMAGED_BATCH, reason, tp)
            self._executor.stir()
            return False

    async def _retry_damaged(self) -> None:
        """Another replica may have a sound copy by now, or an operator may have given it up."""
        self._retry_damaged_at = time.monotonic() + _RETRY_DAMAGED_SECONDS
        for tp in list(self._damaged):
            at, order = self._progress[tp].next_offset, self._rewinds.flags.get(flag("skip", *tp))
            if order and order["from"] <= at <= order["to"]:
                reason = (
                    f"Offsets {at} to {order['to']} of {tp.topic}:{tp.partition} are a damaged "
                    f"batch, which {order['by']} skipped. Publish its events again."
                )
                await self._skip(tp, order["to"] + 1, "damaged_batch", reason)
            elif not await self._read_one(tp):
                continue
            self._damaged.remove(tp)
            self._executor.stalls.set(Stall.DAMAGED_BATCH, None, tp)

    async def _skip(self, tp: TopicPartition, to: int, cause: str, reason: str) -> None:
        progress = self._progress[tp]
        await self._report(tp, progress.next_offset, cause, reason)
        progress.pass_gap(to)
        self._consumer.seek(tp, to)

    async def _report(self, tp: TopicPartition, offset: int, cause: str, reason: str) -> None:
        self._log.error(cause.replace("_", " "), reason=reason)
        await self._executor.outbox.dead_letter(
            Record(tp.topic, tp.partition, offset), UNSEALED, cause, reason
        )

    async def _keep_committing(self) -> None:
        while True:
            is_busy = self._executor.runs or self._executor.runs_ended != self._runs_vouched_for
            is_busy = is_busy or time.monotonic() - self._received_at < _IDLE_AFTER_SECONDS
            longest = _COMMIT_INTERVAL_SECONDS if is_busy else _IDLE_POLL_MS / 1000
            await self._executor.commit_bell.rest(_COMMIT_INTERVAL_SECONDS, longest)
            await self._commit()

    async def _commit(self) -> None:
        runs_ended = self._executor.runs_ended
        # Work that moves no offset still needs a commit, whose watermark would show its loss.
        has_news = self._executor.runs or runs_ended != self._runs_vouched_for
        moved = [
            (tp, p, p.safe_offset)
            for tp, p in self._progress.items()
            if has_news or p.safe_offset != p.committed
        ]
        if not moved:
            return
        try:
            async with asyncio.timeout(_COMMIT_SECONDS):
                if (watermark := await self._supervisor.detector.watermark()) is None:
                    return
                await self._consumer.commit({tp: (at, watermark) for tp, _, at in moved})
                await self._rewinds.note({tp: at for tp, p, at in moved if at != p.committed})
        except TimeoutError:
            reason = f"Redis or Kafka did not answer in {_COMMIT_SECONDS} s"
            self._log.warning("commit failed", reason=reason)
            return
        except KafkaError as error:
            # Routine in a rebalance. Whoever reads these records again finds their tasks finished.
            self._log.info("commit failed", reason=describe(error))
            return
        self._runs_vouched_for = runs_ended
        for _, progress, offset in moved:
            progress.committed = offset
