"""Sends records to Kafka and returns only once every in-sync replica has them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, NamedTuple

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError, MessageSizeTooLargeError, RecordListTooLargeError
from aiokafka.partitioner import DefaultPartitioner
from aiokafka.structs import RecordMetadata

from stepline.schemas.errors import TooLarge, Unavailable
from stepline.schemas.support import clock, describe

from . import tuning, unsupported
from .connection import client_options

_SEND_SECONDS = 30
_STOP_SECONDS = 2
_STUCK_SECONDS = 3
# One batch per partition is under way at a time, and the default holds only three journals.
_BATCH_BYTES = 128 * 1024
# aiokafka counts only a record's key and value toward max_request_size.
_HEADER_BYTES = 16 * 1024
_LARGEST_IN_BULK = 8 * 1024
_TOO_LARGE = (MessageSizeTooLargeError, RecordListTooLargeError)

Headers = Sequence[tuple[str, bytes | None]]


class _BatchTooLarge(TooLarge):
    pass


class Outgoing(NamedTuple):
    topic: str
    key: bytes | None
    value: bytes | None
    headers: Headers = ()
    partition: int | None = None


class Sender:
    def __init__(self, servers: str) -> None:
        self._servers = servers
        self._producer: AIOKafkaProducer | None = None
        self._starting = asyncio.Lock()
        # Those of the sends that are under way on the present producer.
        self._deadlines: set[asyncio.Timeout] = set()
        # Of each send that is under way, when it began and the topic that it waits for.
        self._waits: dict[asyncio.Timeout, tuple[float, str]] = {}
        self._stopping: set[asyncio.Task[None]] = set()

    def stuck_topics(self) -> set[str]:
        before = time.monotonic() - _STUCK_SECONDS
        return {topic for began, topic in self._waits.values() if began < before}

    async def send(self, record: Outgoing, seconds: float = _SEND_SECONDS) -> RecordMetadata:
        """Raises TooLarge, or Unavailable, after which the record may still arrive."""
        try:
            return (await self.send_all([record], seconds))[0]
        except _BatchTooLarge:
            # The broker refuses a whole batch, so only a record sent alone is known to be at fault.
            async with contextlib.aclosing(Sender(self._servers)) as alone:
                return (await alone.send_all([record], seconds))[0]

    async def send_in_bulk(self, records: Sequence[Outgoing]) -> None:
        """As `send_all`, for many records of one topic. It fills Kafka's batches itself."""
        await self.send_all(records[:1], rest=records[1:])

    async def send_all(
        self,
        records: Iterable[Outgoing],
        seconds: float = _SEND_SECONDS,
        *,
        rest: Sequence[Outgoing] = (),
    ) -> list[RecordMetadata]:
        """In order. If this raises, any of them may have arrived."""
        producer, queued = None, False
        value: bytes | None = None
        topic, began = "", time.monotonic()
        deliveries, deadline = [], asyncio.timeout(seconds)
        try:
            async with deadline:
                for topic, key, value, headers, partition in records:
                    self._waits[deadline] = (began, topic)
                    if producer is None:
                        producer = self._producer or await self._start()
                        self._deadlines.add(deadline)
                    about = (key, partition, clock.now_ms(), list(headers))
                    sending = producer.send(topic, value, *about)
                    deliveries.append((topic, await sending))
                if rest and producer:
                    async for delivery in _in_batches(producer, rest):
                        deliveries.append((topic, delivery))
                queued, sent = True, []
                for topic, delivery in deliveries:
                    self._waits[deadline] = (began, topic)
                    sent.append(await delivery)
                return sent
        except TimeoutError:
            raise Unavailable(f"Kafka did not acknowledge {topic or 'a record'} in time") from None
        except KafkaError as error:
            size = max(len(each or b"") for each in (value, *(record.value for record in rest)))
            too_large = f"Kafka refuses a record of {size} bytes for {topic}"
            if isinstance(error, _TOO_LARGE) and not queued:
                raise TooLarge(too_large) from None
            self._deadlines.discard(deadline)
            # A failed batch leaves a gap in the sequence numbers that the producer never closes.
            if producer is self._producer:
                self._retire()
            if isinstance(error, _TOO_LARGE):
                raise _BatchTooLarge(too_large) from None
            raise Unavailable(f"Kafka refused a record for {topic}: {describe(error)}") from None
        finally:
            self._deadlines.discard(deadline)
            self._waits.pop(deadline, None)

    async def _start(self) -> AIOKafkaProducer:
        async with self._starting:
            if self._producer is None:
                producer = _new_producer(self._servers)
                try:
                    await producer.start()
                except BaseException:
                    await stop_producer(producer)
                    raise
                self._producer = producer
            return self._producer

    def _retire(self) -> None:
        if self._producer:
            stopping = asyncio.create_task(stop_producer(self._producer))
            self._stopping.add(stopping)
            stopping.add_done_callback(self._stopping.discard)
            self._producer = None
            # What it has not delivered by the time it is stopped, it never will.
            stopped_at = asyncio.get_running_loop().time() + _STOP_SECONDS
            for deadline in (d for d in self._deadlines if not d.expired()):
                deadline.reschedule(min(deadline.when() or stopped_at, stopped_at))
            self._deadlines.clear()

    async def aclose(self) -> None:
        self._retire()
        await asyncio.gather(*self._stopping)


async def _in_batches(
    producer: AIOKafkaProducer, records: Sequence[Outgoing]
) -> AsyncIterator[Any]:
    topic, now, choose = records[0].topic, clock.now_ms(), DefaultPartitioner()
    numbers = sorted(await producer.partitions_for(topic))
    batches = {number: producer.create_batch() for number in numbers}
    for _, key, value, headers, _ in records:
        number = choose(key, numbers, numbers)
        is_large = len(value or b"") > _LARGEST_IN_BULK
        if is_large or not batches[number].append(
            timestamp=now, key=key, value=value, headers=headers
        ):
            if batches[number].record_count():
                yield await producer.send_batch(batches[number], topic, partition=number)
                batches[number] = producer.create_batch()
            # Only `send` holds a record to the client's limit on size.
            yield await producer.send(topic, value, key, number, now, list(headers))
    for number, batch in batches.items():
        if batch.record_count():
            yield await producer.send_batch(batch, topic, partition=number)


def _new_producer(servers: str) -> AIOKafkaProducer:
    options = client_options(servers, "producer", max_batch_size=_BATCH_BYTES)
    most = options.get("max_request_size", tuning.REQUEST_BYTES)
    if "max_request_size" in options:
        options["max_request_size"] -= _HEADER_BYTES
        options["max_batch_size"] = min(options["max_batch_size"], most - _HEADER_BYTES)
    producer = AIOKafkaProducer(**options, enable_idempotence=True)
    unsupported.limit_requests(producer, most - _HEADER_BYTES)
    return producer


async def stop_producer(producer: AIOKafkaProducer) -> None:
    try:
        async with asyncio.timeout(_STOP_SECONDS):
            await producer.stop()
    except (TimeoutError, KafkaError):
        await producer.client.close()
