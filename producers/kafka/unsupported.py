"""All that we need of aiokafka beyond its public API. Check this file before raising its cap."""

import struct
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, OffsetAndMetadata, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import for_code
from aiokafka.protocol.admin import CreateTopicsRequest_v2, CreateTopicsRequest_v3
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.types import Array, Boolean, Int16, Int32, Schema, String

# A batch begins with its first offset and its length, which its checksum does not cover.
_BATCH_HEAD = struct.Struct(">qi")
_LAST_DELTA = struct.Struct(">23xi")
_PER_PARTITION_BYTES = 16
_BITS = {"Read": 1 << 3, "Write": 1 << 4}
_TEXT, _NODES = String("utf-8"), Array(Int32)
_PARTITION = [("error", Int16), ("id", Int32), ("leader", Int32), ("epoch", Int32)]
_PARTITION += [("replicas", _NODES), ("in_sync", _NODES), ("offline", _NODES)]
_TOPIC = [("error", Int16), ("name", _TEXT), ("internal", Boolean)]
_TOPIC += [("partitions", Array(*_PARTITION)), ("operations", Int32)]


# aiokafka lacks the version of Metadata that says what this client may do.
class _Answer(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 8
    SCHEMA = Schema(
        ("throttle_ms", Int32),
        ("brokers", Array(("id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT))),
        ("cluster", _TEXT),
        ("controller", Int32),
        ("topics", Array(*_TOPIC)),
        ("operations", Int32),
    )


class _Question(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 8, _Answer
    SCHEMA = Schema(
        ("topics", Array(_TEXT)),
        ("create", Boolean),
        ("of_cluster", Boolean),
        ("of_topics", Boolean),
    )


class _AllTopics(Request[_Question]):  # type: ignore[misc]
    API_KEY = 3

    def build(self, kind: Any) -> Any:
        return kind(None, False, False, True)


# Only from version 4 may a new topic leave its replication to the broker. Its form is version 3's.
class _CreateTopicsV4(CreateTopicsRequest_v3):  # type: ignore[misc]
    API_VERSION = 4


class _CreateTopics(Request[CreateTopicsRequest_v2 | CreateTopicsRequest_v3 | _CreateTopicsV4]):  # type: ignore[misc]
    API_KEY = 19

    def __init__(self, *fields: Any) -> None:
        self._fields = fields

    def build(self, kind: Any) -> Any:
        return kind(*self._fields)


async def create_topics(
    admin: AIOKafkaAdminClient,
    settings: Mapping[str, Mapping[str, str]],
    partitions: int,
    *,
    only_check: bool,
) -> list[Any]:
    """With the broker's own replication. Gives each topic's name, error code and message."""
    topics: list[Any] = [
        (name, partitions, -1, [], list(own.items())) for name, own in settings.items()
    ]
    request = _CreateTopics(topics, admin._request_timeout_ms, only_check)
    return list((await admin._send_to_controller(request)).topic_errors)


def limit_requests(producer: AIOKafkaProducer, most_bytes: int) -> None:
    """aiokafka puts a batch of every partition into one request, however large that gets."""
    queues = producer._message_accumulator
    drain = queues.drain_by_nodes

    def drain_what_fits(ignore_nodes: Any, muted_partitions: Collection[Any] = ()) -> Any:
        sizes, muted = Counter[int](), set(muted_partitions)
        heads = [(tp, batches[0]) for tp, batches in queues._batches.items() if tp not in muted]
        for tp, batch in sorted(heads, key=lambda head: head[1]._ctime):
            leader = queues._cluster.leader_for_partition(tp)
            size = batch._builder.size() + len(tp.topic) + _PER_PARTITION_BYTES
            if sizes[leader] and sizes[leader] + size > most_bytes:
                muted.add(tp)
            else:
                sizes[leader] += size
        return drain(ignore_nodes, muted)

    queues.drain_by_nodes = drain_what_fits


async def missing_rights(
    admin: AIOKafkaAdminClient, group: str, read: Collection[str], written: Collection[str]
) -> list[str]:
    allowed = {topic[1]: topic[-1] for topic in (await admin._send_request(_AllTopics())).topics}
    needed = [*((topic, "Read") for topic in (*read, *written)), *((t, "Write") for t in written)]
    found = [
        f"{right} on the topic {t}" for t, right in needed if not allowed.get(t, 0) & _BITS[right]
    ]
    (answer,) = await admin.describe_consumer_groups([group], include_authorized_operations=True)
    # Kafka states no operations for a group that does not exist yet.
    if (
        isinstance(stated := answer.groups[0][-1], int)
        and stated >= 0
        and not stated & _BITS["Read"]
    ):
        found.append(f"Read on the group {group}")
    return [f"This client lacks {right}. Add that ACL." for right in found]


async def commit_for_all(consumer: AIOKafkaConsumer, offsets: dict[TopicPartition, int]) -> None:
    """Commit partitions of other members too. The broker allows it, but `commit()` does not."""
    with_metadata = {tp: OffsetAndMetadata(offset, "") for tp, offset in offsets.items()}
    await consumer._coordinator.commit_offsets(None, with_metadata)


def member_id(consumer: AIOKafkaConsumer) -> str:
    return str(consumer._coordinator.member_id)


def set_fetch_wait(consumer: AIOKafkaConsumer, ms: int) -> None:
    consumer._fetcher._fetch_max_wait_ms = ms
    # Its loop would also wake five times a second, which was the largest cost of an idle agent.
    consumer._fetcher._fetcher_timeout = max(ms / 1000, 0.2)


async def offset_after_batch(admin: AIOKafkaAdminClient, tp: TopicPartition, offset: int) -> int:
    """Where the next batch begins, found without decoding the one that holds `offset`."""
    (topic,) = await admin.describe_topics([tp.topic])
    (leader,) = (p["leader"] for p in topic["partitions"] if p["partition"] == tp.partition)
    size = 1  # The broker sends the first batch whole, whatever the limit.
    while True:
        request = FetchRequest(0, 1, size, 0, [(tp.topic, [(tp.partition, offset, size)])])
        ((_, (answer,)),) = (await admin._send_request(request, leader)).topics
        error, end, data = answer[1], answer[2], answer[-1]
        if error:
            raise for_code(error)
        whole = _BATCH_HEAD.size + _BATCH_HEAD.unpack_from(data)[1]
        if len(data) >= whole + _BATCH_HEAD.size:
            return int(_BATCH_HEAD.unpack_from(data, whole)[0])
        if size > 1:
            # It is the last of its segment. A header that is damaged too must not reach further.
            first, last = _BATCH_HEAD.unpack_from(data)[0], _LAST_DELTA.unpack_from(data)[0]
            return int(min(max(first + last, offset) + 1, end))
        size = whole + _BATCH_HEAD.size
