"""Hands out the seals of subjects, and knows who has been erased."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any

from stepline.schemas.errors import Erased, Locked
from stepline.schemas.support import exact_json
from stepline.schemas.wire import Record
from stepline.schemas.wire.subjects import NOBODY
from stepline.state.redis.batching import Batcher

from . import seals
from .master import VARIABLE, MasterKeys
from .seals import Seal
from .subject_records import SubjectRecord, SubjectRecords

# No process acts on what it knew of erasures for longer than this.
TRUSTED_SECONDS = 0.5
# The bell that rings when keys or erasures change. No agent has this ID.
BELL = ":keys"
_SEALS_KEPT = 10_000
_UNWRAPPED_AT_ONCE = 100
_NOT_ON = (
    f"This process has {VARIABLE}, but Redis has no data keys. A worker that has the setting "
    "creates or restores them."
)
_MISSING = "A data key is missing from Redis. Workers restore it from Kafka."

# Stores wrapped data keys on Kafka, by label. None removes one.
SaveKeys = Callable[[dict[str, str | None]], Awaitable[None]]


async def _cannot_save(_: object) -> None:
    raise Locked("This process cannot store a new data key.")


class Vault:
    def __init__(self, batcher: Batcher, namespace: str) -> None:
        self.namespace = namespace
        self.master = MasterKeys()
        self.records = SubjectRecords(batcher, namespace)
        self.save_keys: SaveKeys = _cannot_save
        # Once encryption has been seen on, a lost Redis does not turn it off.
        self.is_on = self.is_on_in_redis = False
        self.misses_a_key = False
        # By subject, when it was last erased.
        self.erased: dict[str, int] = {}
        self.erasures_seen = 0
        self._batcher = batcher
        self._position, self._disruptions, self._trusted_until = 0, 0, 0.0
        # Seals by label, and the current one by subject.
        self._seals: dict[str, Seal] = {}
        self._under_way: dict[str, asyncio.Task[Any]] = {}

    async def _once(self, name: str, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """Tasks that need the same thing at the same time share the work."""
        if (task := self._under_way.get(name)) is None or task.done():
            task = self._under_way[name] = asyncio.create_task(work())

            def forget(_: object) -> None:
                if self._under_way.get(name) is task:
                    del self._under_way[name]
                task.cancelled() or task.exception()  # Its callers may all have been cancelled.

            task.add_done_callback(forget)
        return await asyncio.shield(task)

    async def refresh(self, *, now: bool = False) -> None:
        if now:
            await self._read_erasures()
        elif time.monotonic() > self._trusted_until:
            await self._once("", self._read_erasures)

    async def _read_erasures(self) -> None:
        asked_at, disruptions = time.monotonic(), self._batcher.disruptions
        if self._disruptions != disruptions:  # Another Redis may have another clock.
            self._disruptions, self._position = disruptions, 0
        self.is_on_in_redis, times, self._position = await self.records.erasures_since(
            self._position
        )
        self.is_on |= self.is_on_in_redis
        self._note_erasures(times)
        self._trusted_until = asked_at + TRUSTED_SECONDS

    def _note_erasures(self, times: dict[str, int]) -> None:
        if news := {s: at for s, at in times.items() if at > self.erased.get(s, 0)}:
            self.erased |= news
            self.erasures_seen += len(news)
            kept = self._seals.items()
            self._seals = {name: seal for name, seal in kept if not self.is_erased(seal.label)}

    def forget_seals(self) -> None:
        self._seals.clear()

    def is_erased(self, label: str) -> bool:
        """As of the last refresh."""
        if not self.erased:
            return False
        subject, life = seals.parse(label)
        return life < self.erased.get(subject, 0)

    async def covers(self, subject: str, record: Record) -> bool:
        """Whether the record came before an erasure of its subject."""
        await self.refresh()
        if subject not in self.erased:
            return False
        erasure = (await self.records.get(subject)).erasure
        return erasure.covers(record) if erasure else record.timestamp <= self.erased[subject]

    async def seal_for(self, subject: str, record: Record | None = None) -> Seal:
        """The seal for new data. Raises Erased if that stems from a record that is erased."""
        await self.refresh()
        while True:
            life = self.erased.get(subject, 0)
            if life and record and await self.covers(subject, record):
                raise Erased
            if self.is_on or self.master:
                seal = self._seals.get(subject) or await self._once(
                    subject, lambda: self._current_seal(subject)
                )
            else:
                seal = Seal(f"{subject}:{life}")
            if life == self.erased.get(subject, 0) and not self.is_erased(seal.label):
                return seal

    async def _current_seal(self, subject: str) -> Seal:
        while True:
            known = self.erased.get(subject, 0)
            if (record := await self.records.get_if_on(subject)) is None:
                raise Locked(_NOT_ON if self.master else _MISSING)
            if record.life < known:
                self.misses_a_key = True
                raise Locked(_MISSING)
            self._note_erasures({subject: record.life})
            if label := record.current_key:
                seal = self._seals.get(label) or await self._unwrapped(label, record)
                return self._keep(subject, seal)
            if subject == NOBODY:
                raise Locked(_NOT_ON)
            if NOBODY not in self._seals:  # A wrong master key must not wrap anything.
                await self.seal_for(NOBODY)
            if created := await self._create_key(subject, record.life):
                return self._keep(subject, created)

    async def turn_on(self) -> None:
        if not (await self.records.get(NOBODY)).keys:
            await self._create_key(NOBODY, 0)
        await self.refresh(now=True)

    async def _create_key(self, subject: str, life: int) -> Seal | None:
        """None if another process was first. No key is used before Kafka has it."""
        label, data_key = (
            f"{subject}:{life}:{os.urandom(4).hex()}",
            os.urandom(seals.DATA_KEY_BYTES),
        )
        wrapped = await self.master.wrap(data_key, label)
        await self.save_keys({label: wrapped})

        def add(record: SubjectRecord) -> None:
            if record.life == life and not record.current_key:
                record.keys[label] = wrapped

        if label in (await self.records.update(subject, add)).keys:
            return self._keep(label, Seal(label, data_key))
        await self.save_keys({label: None})
        return None

    async def _unwrapped(self, label: str, record: SubjectRecord) -> Seal:
        try:
            data_key = await self.master.unwrap(record.keys[label], label)
        except Locked:
            # A restore may have put back the wrapping from before a rotation.
            self.misses_a_key |= not label.startswith(NOBODY)
            raise
        return self._keep(label, Seal(label, data_key))

    def _keep(self, name: str, seal: Seal) -> Seal:
        if not self.is_erased(seal.label):
            self._seals[name] = seal
            if len(self._seals) > 2 * _SEALS_KEPT:
                self._seals = dict(list(self._seals.items())[_SEALS_KEPT:])
        return seal

    async def seal_of(self, label: str, *, even_erased: bool = False) -> Seal:
        """The seal of stored data. `even_erased` gives it until its key has been destroyed."""
        await self.refresh()
        if self.is_erased(label) and not even_erased:
            raise Erased
        if not seals.names_key(label):
            return Seal(label)
        seal: Seal = self._seals.get(label) or await self._once(label, lambda: self._load(label))
        return seal

    async def load_ahead(self, labels: Iterable[str]) -> None:
        """Saves a reader of many records a round trip each. `seal_of` raises any fault later."""
        missing = [label for label in set(labels) if label not in self._seals]
        subjects = {label: label.partition(":")[0] for label in missing if seals.names_key(label)}
        records = await self.records.get_all(list(subjects.values()))
        found = (pair for pair in zip(subjects, records, strict=True) if pair[0] in pair[1].keys)

        async def unwrap_some() -> None:
            for label, record in found:
                await self._unwrapped(label, record)

        unwrappers = (unwrap_some() for _ in range(min(len(subjects), _UNWRAPPED_AT_ONCE)))
        await asyncio.gather(*unwrappers, return_exceptions=True)

    async def _load(self, label: str) -> Seal:
        subject, life = seals.parse(label)
        record = await self.records.get(subject)
        if label in record.keys:
            return await self._unwrapped(label, record)
        if life < record.life:
            raise Erased
        self.misses_a_key = True
        raise Locked(_MISSING)

    async def open(self, data: bytes, place: str, *, even_erased: bool = False) -> bytes:
        """Data that is not sealed is returned as it is. Raises Erased, Locked or Altered."""
        if not seals.is_sealed(data):
            return data
        if data == seals.ERASED:
            raise Erased
        return (await self.seal_of(seals.label_of(data), even_erased=even_erased)).open(data, place)

    async def open_message(self, message: bytes, place: str = "") -> bytes:
        if b'"sealed":' not in message or "sealed" not in (
            outer := exact_json.load_stored(message)
        ):
            return message
        sealed, bound_to = seals.parts_of(outer)
        return (await self.seal_of(seals.label_of(sealed))).open(sealed, place + bound_to)
