"""Where a group begins to read: its committed offsets, or the agent's `start` on a new topic."""

import asyncio
from collections.abc import Collection
from datetime import datetime

from aiokafka import AIOKafkaConsumer, TopicPartition

from stepline.producers.kafka.unsupported import commit_for_all

Offsets = dict[TopicPartition, int]


async def committed(consumer: AIOKafkaConsumer, partitions: Collection[TopicPartition]) -> Offsets:
    offsets = await asyncio.gather(*map(consumer.committed, partitions))
    return {tp: at for tp, at in zip(partitions, offsets, strict=True) if at is not None}


async def committed_after_start(
    consumer: AIOKafkaConsumer, assigned: Collection[TopicPartition], start: str | datetime | None
) -> Offsets:
    """A partition that is still missing was added later, and is read from its beginning."""
    found = await committed(consumer, assigned)
    new_topics = {tp.topic for tp in assigned if tp not in found}
    # Topics whose first partition is ours come first, since other members wait for those.
    for topic in sorted(new_topics, key=lambda name: TopicPartition(name, 0) not in assigned):
        partitions = [TopicPartition(topic, n) for n in consumer.partitions_for_topic(topic)]
        while not await committed(consumer, partitions):
            if TopicPartition(topic, 0) in assigned:
                # One request settles every partition. Were each member to commit its own, a late
                # one could not tell a new topic from a new partition.
                await commit_for_all(consumer, await _start_offsets(consumer, partitions, start))
            else:
                await asyncio.sleep(0.1)
    return await committed(consumer, assigned) if new_topics else found


async def _start_offsets(
    consumer: AIOKafkaConsumer, partitions: list[TopicPartition], start: str | datetime | None
) -> Offsets:
    if start in (None, "earliest"):
        return dict(await consumer.beginning_offsets(partitions))
    offsets = dict(await consumer.end_offsets(partitions))
    if isinstance(start, datetime):
        times = dict.fromkeys(partitions, max(0, int(start.timestamp() * 1000)))
        found = await consumer.offsets_for_times(times)
        offsets |= {tp: first.offset for tp, first in found.items() if first}
    return offsets
