"""Finds a task's journal wherever it is, and queues the task's next generation."""

from typing import Any

from stepline.agents import stored_tasks
from stepline.producers.kafka import archive
from stepline.producers.kafka.reader import Reader
from stepline.schemas.support import clock
from stepline.schemas.wire.events import Event
from stepline.state.journal.entries import Entry
from stepline.state.redis.store import RedisStore
from stepline.state.store import StoredTask


async def journal_of(
    reader: Reader, topic: str, task_id: str, stored: StoredTask | None, pointer: str = ""
) -> list[bytes]:
    """From Redis, or else from Kafka. Empty if neither has it."""
    if stored and (stored.entries or stored.snapshot.status == "skipped"):
        return stored.entries
    pointer = (stored and stored.snapshot.archive) or pointer
    return await archive.read(reader, topic, task_id, pointer) if pointer else []


def opening(kind: str, generation: int, terms: dict[str, Any]) -> bytes:
    """The entry with which a retry or a replay begins."""
    return Entry(f"/generation{generation}", kind, terms, clock.now_ms()).encode()


async def queue(
    store: RedisStore,
    event: Event,
    version: str,
    generation: int,
    entries: list[bytes],
    opened_by: bytes,
) -> bool:
    """False if that generation has begun already."""
    new = stored_tasks.new_task(event, version)
    return await store.restore(
        event.task_id, new, [*(entries or [new.first_entry]), opened_by], generation
    )
