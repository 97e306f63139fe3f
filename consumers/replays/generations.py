"""Finds a task's journal wherever it is, and queues the task's next generation."""

from stepline.agents import stored_tasks
from stepline.producers.kafka import Reader, archive
from stepline.schemas.errors import Erased
from stepline.schemas.support import clock
from stepline.schemas.wire import Event
from stepline.state.journal import codec
from stepline.state.journal.entries import Replayed, Retried
from stepline.state.redis.store import RedisStore
from stepline.state.store import StoredTask
from stepline.state.vault.vault import Vault


async def journal_of(
    reader: Reader,
    vault: Vault,
    topic: str,
    task_id: str,
    stored: StoredTask | None,
    pointer: str = "",
) -> list[bytes]:
    """From Redis, or else from Kafka. Empty if neither has it. Raises Erased, Locked or Altered."""
    if stored and stored.is_erased:
        raise Erased
    if stored and (stored.entries or stored.snapshot.status == "skipped"):
        return stored.entries
    pointer = (stored and stored.snapshot.archive) or pointer
    return await archive.read(reader, vault, topic, task_id, pointer) if pointer else []


def opening(entry: Retried | Replayed, generation: int) -> bytes:
    """The entry with which a retry or a replay begins."""
    entry.path, entry.at = f"/generation{generation}", clock.now_ms()
    return codec.encode(entry)


async def queue(
    store: RedisStore,
    event: Event,
    version: str,
    generation: int,
    entries: list[bytes],
    opened_by: Retried | Replayed,
) -> bool:
    """False if that generation has begun already."""
    new = stored_tasks.new_task(event, version)
    journal = [*(entries or [new.first_entry]), opening(opened_by, generation)]
    return await store.restore(event.task_id, new, journal, generation)
