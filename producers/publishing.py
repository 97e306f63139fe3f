"""Publishes many events quickly, in order."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError

from stepline.producers import files
from stepline.producers.sender import stop_producer
from stepline.schemas import exact_json
from stepline.schemas.errors import SteplineError
from stepline.schemas.secrets import describe

_UNACKNOWLEDGED = 2000
_ACKNOWLEDGE_SECONDS = 30

Keyed = tuple[bytes | None, bytes]


def keyed_events(path: Path, key_field: str | None) -> Iterator[Keyed]:
    for number, event in files.read_events(path):
        key = files.field(event, key_field) if key_field else None
        if key_field and (key in (None, "") or isinstance(key, dict | list)):
            raise SteplineError(f"{path}:{number}: there is no text or number in '{key_field}'.")
        yield (None if key is None else str(key).encode()), exact_json.dumps(event)


async def publish_all(
    servers: str, topic: str, events: Iterable[Keyed], on_sent: Callable[[], None] = lambda: None
) -> int:
    """Returns how many were published."""
    pending: deque[asyncio.Future[object]] = deque()
    sent = 0

    async def await_oldest() -> None:
        nonlocal sent
        await asyncio.wait_for(asyncio.shield(pending.popleft()), _ACKNOWLEDGE_SECONDS)
        sent += 1
        on_sent()

    producer = AIOKafkaProducer(bootstrap_servers=servers, enable_idempotence=True, linger_ms=5)
    try:
        await producer.start()
        for key, value in events:
            pending.append(await producer.send(topic, value, key))
            if len(pending) >= _UNACKNOWLEDGED:
                await await_oldest()
        while pending:
            await await_oldest()
    except (KafkaError, TimeoutError) as error:
        raise SteplineError(
            f"Publishing stopped: {describe(error)}. The first {sent} events are on {topic}, "
            f"and up to {len(pending) + 1} after them may be."
        ) from None
    finally:
        await stop_producer(producer)
    return sent
