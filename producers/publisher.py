"""The client with which an upstream system publishes events and awaits their outcomes."""

import asyncio
import contextlib
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from aiokafka.partitioner import DefaultPartitioner

from stepline.schemas import formats, settings
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import Shape, clock, exact_json
from stepline.schemas.wire.events import TRACEPARENT
from stepline.schemas.wire.records import bytes_to_json
from stepline.state.vault.master import MasterKeys
from stepline.tools.formats.encoding import Encoder

from . import outgoing
from .kafka import Reader, Sender, reading, topics
from .kafka.reader import Ranges
from .unsealer import Unsealer

# Allows for clocks that differ. Earlier records are searched only if nothing comes soon.
_SKEW_MS = 5000
_POLL_SECONDS = 0.05
_POLLS_BEFORE_SEARCH = 20


@dataclass(frozen=True)
class Receipt:
    """Says where Kafka stored a published event."""

    topic: str
    """The topic that has the event."""
    partition: int
    """Its partition."""
    offset: int
    """Its offset in that partition."""
    key: bytes | None
    """The event's key, if it has one."""
    event_id: str
    """The event ID that you gave, or the one that was made up."""
    sent_at: int
    """When the event was sent, in milliseconds since 1970."""


class Publisher:
    """Publishes events, and waits for their outcomes. It needs Kafka, but not Redis.

    Use it as `async with Publisher() as publisher`. The arguments default to `STEPLINE_KAFKA` and
    `STEPLINE_NAMESPACE`.
    """

    def __init__(self, kafka: str | None = None, *, namespace: str | None = None) -> None:
        self._servers = kafka or settings.kafka_servers()
        self._namespace = settings.namespace() if namespace is None else namespace
        self._sender = Sender(self._servers)
        self._known_topics: set[str] = set()
        self._encoders: dict[object, Encoder] = {}
        self._checking = asyncio.Lock()
        self._unsealer: Unsealer | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._sender.aclose()
        if self._unsealer:
            await self._unsealer.__aexit__()

    async def publish(
        self,
        topic: str,
        event: Any,
        *,
        key: str | int | bytes | None = None,
        event_id: str | int | None = None,
        user: str | None = None,
        tenant: str | None = None,
        traceparent: str | None = None,
        schema: Any = None,
        subject: str | None = None,
        cloudevent: Mapping[str, str] | None = None,
    ) -> Receipt:
        """Publish one event, and return once every in-sync replica has it.

        Events with the same `key` are handled in order. After `Unavailable` the event may still
        arrive, so give an `event_id` and send it again: both copies then make one task. `user` and
        `tenant` say for whom the task acts. `traceparent` defaults to the current OpenTelemetry
        span.

        The event is checked against `schema` before it is sent. If that is the path of an `.avsc`,
        `.proto` or `.json` file, the event is written in that format, and `subject` names its
        subject in the registry. `cloudevent` gives the `source`, the `type` and any other
        attributes, and makes it a CloudEvent.
        """
        event_id, sent_at = str(uuid.uuid4() if event_id is None else event_id), clock.now_ms()
        if traceparent and not TRACEPARENT.fullmatch(traceparent.encode()):
            raise SteplineError("traceparent must be a W3C header, as in 00-TRACE-SPAN-01.")
        value, content_type = await self._encoded(topic, event, schema, subject)
        headers = {}
        if cloudevent is not None:
            headers = outgoing.cloudevent_headers(cloudevent, event_id, sent_at)
            headers["content-type"] = content_type
        record = outgoing.event_record(
            topic,
            value,
            key=key,
            event_id=event_id,
            user=user,
            tenant=tenant,
            traceparent=traceparent or _current_trace(),
            headers=headers,
        )
        await self._require(topic)
        sent = await self._sender.send(record)
        return Receipt(topic, sent.partition, sent.offset, record.key, event_id, sent_at)

    async def _encoded(
        self, topic: str, event: Any, schema: Any, subject: str | None
    ) -> tuple[bytes, str]:
        """A schema's file gives the format. Any other schema only checks the event."""
        file = schema if isinstance(schema, str | Path) else None
        try:
            data = exact_json.loads(exact_json.dumps(event))
            if schema is not None and file is None:
                Shape(schema).parse(data)
            if (encoder := self._encoders.get((topic, file, subject))) is None:
                encoder = Encoder(topic, formats.from_file(file) if file else None, subject)
                self._encoders[topic, file, subject] = encoder
            if file or subject:
                await self._require(topic)  # A mistyped one must get no subject either.
            await encoder.prepare()
            return encoder.encode(data), encoder.content_type
        except ValueError as error:
            raise SteplineError(f"The event was not sent: {error}") from None

    async def _require(self, topic: str) -> None:
        """Sending to a mistyped topic could make the broker create it."""
        async with self._checking:
            if topic not in self._known_topics:
                async with topics.admin_client(self._servers) as admin:
                    await topics.require(admin, [topic])
                self._known_topics.add(topic)

    async def outcome(self, receipt: Receipt, agent: str, *, timeout: float = 60) -> dict[str, Any]:
        """Wait for an agent's outcome for a published event, and return it.

        If the agent skipped the event, that record is returned instead. Raises `SteplineError` for
        a bad event, and after `timeout` seconds.
        """
        names = settings.KafkaNames.of(self._namespace, agent, agent)
        watched = [names.outcomes, names.skipped, names.dead_letters]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout), reading(self._servers) as reader:
                answer = await _await_answer(reader, watched, receipt)
                if "sealed" in answer and MasterKeys():
                    self._unsealer = self._unsealer or Unsealer(
                        self._servers, namespace=self._namespace
                    )
                    answer = await self._unsealer.unseal(answer)
                if "status" not in answer:
                    raise SteplineError(f"The event became a dead letter: {answer['reason']}")
                return answer
        raise SteplineError(
            f"'{agent}' has given no outcome for {receipt.event_id} in {timeout:g} s. The event is "
            "published; its task may be waiting, it may be filtered, or no worker may be running."
        )


def publish(
    topic: str, event: Any, *, wait_for: str | None = None, timeout: float = 60, **options: Any
) -> Receipt | dict[str, Any]:
    """Publish one event from code that is not async, with the options of `Publisher.publish`.

    Returns the receipt. If `wait_for` names an agent, it waits up to `timeout` seconds, and returns
    that agent's outcome instead.
    """

    async def once() -> Receipt | dict[str, Any]:
        async with Publisher() as publisher:
            receipt = await publisher.publish(topic, event, **options)
            if wait_for is None:
                return receipt
            return await publisher.outcome(receipt, wait_for, timeout=timeout)

    return asyncio.run(once())


def _current_trace() -> str | None:
    if "opentelemetry.trace" not in sys.modules:
        return None
    span = sys.modules["opentelemetry.trace"].get_current_span().get_span_context()
    flags = int(span.trace_flags)
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{flags:02x}" if span.is_valid else None


async def _await_answer(reader: Reader, watched: list[str], receipt: Receipt) -> dict[str, Any]:
    since, polls = receipt.sent_at - _SKEW_MS, 0
    read_to = {tp: at.start for tp, at in (await reader.bounds(watched, since)).items()}
    recent = dict(read_to)
    while True:
        bounds, polls = await reader.bounds(watched), polls + 1
        news = {tp: range(read_to.get(tp, at.start), at.stop) for tp, at in bounds.items()}
        read_to = {tp: at.stop for tp, at in bounds.items()}
        answer = await _answer_in(reader, news, receipt)
        if answer is None and polls == _POLLS_BEFORE_SEARCH:
            # The event may be a duplicate, whose task ended long ago.
            earlier = {tp: range(at.start, recent.get(tp, 0)) for tp, at in bounds.items()}
            answer = await _answer_in(reader, earlier, receipt)
        if answer:
            return answer
        await asyncio.sleep(_POLL_SECONDS)


async def _answer_in(reader: Reader, ranges: Ranges, receipt: Receipt) -> dict[str, Any] | None:
    position = {name: getattr(receipt, name) for name in ("topic", "partition", "offset")}
    named, answer = (receipt.event_id, bytes_to_json(receipt.key)), None
    async for batch in reader.scan(_for_key(ranges, receipt.key)):
        for record in batch:
            if record.key != receipt.key:
                continue
            message = exact_json.load_stored(record.value or b"")
            if "status" not in message:
                if message["position"] == position and not message["task_id"]:
                    return dict(message)
            elif message["position"] == position or (message["event_id"], message["key"]) == named:
                answer = message
    return answer


def _for_key(ranges: Ranges, key: bytes | None) -> Ranges:
    def holds_key(topic: str, partition: int) -> bool:
        numbers = sorted(tp.partition for tp in ranges if tp.topic == topic)
        return key is None or bool(partition == DefaultPartitioner()(key, numbers, numbers))

    return {tp: offsets for tp, offsets in ranges.items() if holds_key(*tp)}
