"""What a task reads and writes beside its journal: shared values, and its key's memory."""

import contextlib
from collections.abc import Iterator

from stepline.schemas.errors import Altered, Locked, UnusableJournal
from stepline.schemas.wire import task_ids

from .journal import Journal


@contextlib.contextmanager
def _stopping_the_task() -> Iterator[None]:
    """What cannot be opened is no fault of the event's, so the task is kept and tried again."""
    try:
        yield
    except (Locked, Altered) as error:
        raise UnusableJournal(str(error)) from None


async def recall(journal: Journal, key: bytes) -> bytes | None:
    with _stopping_the_task():
        return await journal.store.recall(task_ids.split(journal.claim.task_id)[0], key)


async def get(journal: Journal, name: str) -> bytes | None:
    """Raises Erased."""
    with _stopping_the_task():
        return await journal.store.get(name)


async def claim(journal: Journal, name: str, keep_ms: int) -> None:
    """Have the value erased with the task's subject."""
    await journal.store.note_shared(journal.claim.task_id, journal.claim.seal, name, keep_ms)


async def swap(
    journal: Journal,
    name: str,
    old: bytes | None,
    new: bytes | None,
    keep_ms: int = 0,
    replicas: int | None = None,
) -> bytes | None:
    """Raises Erased."""
    if new and not keep_ms:
        await claim(journal, name, 0)
    with _stopping_the_task():
        found = await journal.store.swap(name, old, new, keep_ms, replicas, journal.claim.seal)
    if keep_ms or not new:
        await claim(journal, name, keep_ms or 1)
    return found
