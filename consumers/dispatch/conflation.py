"""Tells whether a later event of a key is sure to get a task."""

import contextlib
import itertools
from collections.abc import Iterable

from stepline.agents.program import Program
from stepline.schemas.errors import BadEvent, Unavailable
from stepline.schemas.wire import Event, Record
from stepline.state.redis.store import RedisStore

_LOOKED_AT = 20


async def has_newer(
    program: Program, store: RedisStore, event: Event, waiting: Iterable[Record]
) -> bool:
    """A record that is bad, filtered, a duplicate or a replay supersedes nothing."""
    if not event.record.key:
        return False
    for record in list(itertools.islice(waiting, _LOOKED_AT)):
        with contextlib.suppress(BadEvent, Unavailable):
            later = await program.intake.load(record)
            is_same_key = later and later.record.key == event.record.key
            if (
                later
                and is_same_key
                and not await store.status(later.task_id)
                and not await store.vault.covers(later.subject, record)
            ):
                return True
    for task_id in (await store.locate(event.task_id)).key_queue[1:][-_LOOKED_AT:]:
        # A task that an operator queued has an entry beside its event.
        if (queued := await store.read_sealed(task_id, 1)) and len(queued.entries) == 1:
            return True
    return False
