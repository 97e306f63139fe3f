"""Gives Redis back the data keys and the erasures that Kafka has."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from stepline.producers.kafka import Reader, key_log
from stepline.schemas.support import clock
from stepline.schemas.support.iterables import batched
from stepline.schemas.wire.subjects import NOBODY
from stepline.state.redis.store import RedisStore
from stepline.state.vault import seals
from stepline.state.vault.subject_records import Erasure

Json = dict[str, Any]
_AT_ONCE = 500


async def restore(store: RedisStore, reader: Reader) -> None:
    """Needs no master key. It is safe beside workers, erasures and itself."""
    with contextlib.ExitStack() as stack:
        log = key_log.KeyLog(store.vault.namespace, stack)
        await log.catch_up(reader)
        await _each(log.all(key_log.WRITE), store, _restore_write)
        await _each(log.all(key_log.ERASURE), store, _restore_erasure)
        await _restore_keys(log.all(key_log.KEY), store)
    await store.vault.refresh(now=True)
    store.vault.forget_seals()


async def _each(
    found: Iterator[tuple[str, Json]],
    store: RedisStore,
    restore_one: Callable[[RedisStore, str, Json], Awaitable[None]],
) -> None:
    for batch in batched(found, _AT_ONCE):
        await asyncio.gather(*(restore_one(store, *item) for item in batch))


async def _restore_write(store: RedisStore, key: str, value: Json) -> None:
    left_ms = value["until"] and value["until"] - clock.now_ms()
    if left_ms > 0 or not value["until"]:
        name = key_log.WRITE + key
        stored, _ = await store.shared.as_stored(name)
        await store.shared.replace(name, stored, seals.ERASED, left_ms)


async def _restore_erasure(store: RedisStore, subject: str, value: Json) -> None:
    await store.vault.records.note_erasure(subject, Erasure(**value))


async def _restore_keys(found: Iterator[tuple[str, Json]], store: RedisStore) -> None:
    last: dict[str, str] = {}
    for batch in batched(found, _AT_ONCE):
        keys = {label: value["wrapped"] for label, value in batch}
        last |= {label: keys.pop(label) for label, _ in batch if label.startswith(f"{NOBODY}:")}
        await store.vault.records.add_keys(keys)
    await store.vault.records.add_keys(last)
