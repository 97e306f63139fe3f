"""Reads parts of topics, outside any consumer group."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Mapping

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import (
    CorruptRecordException,
    KafkaError,
    OffsetOutOfRangeError,
    UnsupportedCodecError,
)

from stepline.schemas.errors import Damaged, Unavailable
from stepline.schemas.support import describe, log
from stepline.schemas.wire import Record

from . import topics, unsupported
from .connection import client_options

Ranges = dict[TopicPartition, range]
_SILENT_SECONDS = 30
_BATCH_RECORDS = 1000


def record_of(m: ConsumerRecord) -> Record:
    return Record(m.topic, m.partition, m.offset, m.timestamp or 0, m.key, m.value, m.headers)


async def poll(
    consumer: AIOKafkaConsumer, partitions: Iterable[TopicPartition], ms: int, limit: int
) -> dict[TopicPartition, list[ConsumerRecord]]:
    """Raises Damaged, after which the consumer's positions may be past what it has returned."""
    try:
        return dict(await consumer.getmany(*partitions, timeout_ms=ms, max_records=limit))
    except Exception as error:  # Each codec has exceptions of its own.
        is_in_batch = isinstance(error, CorruptRecordException | UnsupportedCodecError)
        if isinstance(error, KafkaError) and not is_in_batch:
            raise
        raise Damaged(describe(error)) from error


@contextlib.asynccontextmanager
async def reading(servers: str) -> AsyncIterator["Reader"]:
    async with (
        topics.admin_client(servers) as admin,
        AIOKafkaConsumer(
            **client_options(servers, "consumer"),
            auto_offset_reset="none",
            isolation_level="read_committed",
            fetch_max_wait_ms=20,
        ) as consumer,
    ):
        await asyncio.sleep(0)  # Stopped before its tasks have begun, it raises CancelledError.
        yield Reader(admin, consumer)


class Reader:
    def __init__(self, admin: AIOKafkaAdminClient, consumer: AIOKafkaConsumer) -> None:
        self.admin = admin
        self._consumer = consumer
        self._turn = asyncio.Lock()
        self._nearby: dict[TopicPartition, dict[int, Record]] = {}

    async def bounds(self, names: Iterable[str], since_ms: int | None = None) -> Ranges:
        """What each partition holds now. A topic that does not exist has none."""
        counts = await topics.partition_counts(self.admin)
        partitions = [TopicPartition(t, n) for t in names for n in range(counts.get(t, 0))]
        if not partitions:
            return {}
        first = await self._consumer.beginning_offsets(partitions)
        ends = await self._consumer.end_offsets(partitions)
        if since_ms is not None:
            times = dict.fromkeys(partitions, max(since_ms, 0))
            found = await self._consumer.offsets_for_times(times)
            first = {tp: at.offset if at else ends[tp] for tp, at in found.items()}
        return {tp: range(first[tp], ends[tp]) for tp in partitions}

    async def scan(
        self, ranges: Mapping[TopicPartition, range], *, skip_damaged: bool = False
    ) -> AsyncIterator[list[Record]]:
        """Each partition in turn, in batches."""
        try:
            for tp, offsets in sorted(ranges.items()):
                at = offsets.start
                while at < offsets.stop:
                    try:
                        async with self._turn:
                            batch, at = await self._fetch(tp, at)
                    except Damaged as error:
                        if not skip_damaged:
                            raise
                        log.warning("passed over", reason=str(error))
                        batch, at = [], await unsupported.offset_after_batch(self.admin, tp, at)
                    yield [record for record in batch if record.offset < offsets.stop]
        finally:
            if not self._turn.locked():
                self._rest()

    async def at(self, topic: str, partition: int, offset: int) -> Record | None:
        """One record, or None if retention has deleted it. Its neighbours are kept at hand."""
        tp = TopicPartition(topic, partition)
        if offset not in self._nearby.get(tp, ()):
            if offset not in (await self.bounds([topic])).get(tp, ()):
                return None
            async with self._turn:
                batch, _ = await self._fetch(tp, offset)
                self._rest()
            if len(self._nearby) > 16:
                self._nearby.clear()
            self._nearby[tp] = {record.offset: record for record in batch}
        return self._nearby[tp].get(offset)

    async def lag(self, group: str, names: Iterable[str]) -> int:
        committed, bounds = await topics.group_offsets(self.admin, group), await self.bounds(names)
        return sum(
            len(range(max(at.start, committed[tp].offset), at.stop) if tp in committed else at)
            for tp, at in bounds.items()
        )

    def _rest(self) -> None:
        # Not unsubscribe(): stopping the consumer just after that can hang.
        self._consumer.pause(*self._consumer.assignment())

    async def _fetch(self, tp: TopicPartition, offset: int) -> tuple[list[Record], int]:
        """Some records from an offset below the partition's end, and the offset after them."""
        consumer, deadline = self._consumer, time.monotonic() + _SILENT_SECONDS
        if consumer.assignment() != {tp}:
            consumer.assign([tp])
            consumer.seek(tp, offset)
        elif await consumer.position(tp) != offset:
            consumer.seek(tp, offset)
        consumer.resume(tp)
        limit = _BATCH_RECORDS
        while time.monotonic() < deadline:
            try:
                batch = (await poll(consumer, (), 200, limit)).get(tp, ())
            except Damaged as error:
                consumer.seek(tp, offset)
                if limit == 1:
                    self._rest()
                    where = f"{tp.topic}:{tp.partition}:{offset}"
                    raise Damaged(f"The batch at {where} cannot be read: {error}") from None
                limit //= 10  # What comes before the damage is still of use.
                continue
            except OffsetOutOfRangeError:
                consumer.seek(tp, offset)
                self._rest()
                raise Unavailable(f"retention deleted part of {tp.topic} as it was read") from None
            if (position := await consumer.position(tp)) > offset:
                return list(map(record_of, batch)), position
        raise Unavailable(f"Kafka sent nothing of {tp.topic}:{tp.partition} in time")
