"""What Redis holds on each subject: its wrapped data keys, and its last erasure."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import orjson

from stepline.schemas.support.iterables import batched
from stepline.schemas.wire import Record
from stepline.schemas.wire.subjects import NOBODY
from stepline.state.redis.batching import Argument, Batcher, Script, pairs

from . import seals

# A producer's clock may run ahead. A record that is later still is of a topic that was made anew.
_SKEW_MS = 3_600_000
_AT_ONCE = 500


@dataclass
class Erasure:
    at: int
    # By `TOPIC:PARTITION`, the first offset that came after it.
    ends: dict[str, int]
    is_done: bool = False
    # Kept until it is done, so that an erasure that was cut off still reports them.
    writes_in_doubt: list[dict[str, Any]] = field(default_factory=list)

    def covers(self, record: Record) -> bool:
        end = self.ends.get(f"{record.topic}:{record.partition}")
        if end is None:
            return record.timestamp <= self.at
        return record.offset < end and record.timestamp < self.at + _SKEW_MS


@dataclass
class SubjectRecord:
    # By label.
    keys: dict[str, str] = field(default_factory=dict)
    erasure: Erasure | None = None

    @property
    def life(self) -> int:
        return self.erasure.at if self.erasure else 0

    @property
    def current_key(self) -> str | None:
        """A loss of Redis can leave a subject with two. The one that came first goes on."""
        return next((label for label in self.keys if seals.parse(label)[1] == self.life), None)

    @property
    def retired_keys(self) -> list[str]:
        return [label for label in self.keys if seals.parse(label)[1] < self.life]

    def drop_destroyed_keys(self) -> None:
        if self.erasure and self.erasure.is_done:
            for label in self.retired_keys:
                del self.keys[label]


def _decoded(raw: bytes | None) -> SubjectRecord:
    stored = orjson.loads(raw or b"{}")
    erasure = Erasure(**stored["erasure"]) if stored.get("erasure") else None
    return SubjectRecord(stored.get("keys", {}), erasure)


class SubjectRecords:
    """Encryption is on if NOBODY has a record, so that one is restored last."""

    def __init__(self, batcher: Batcher, namespace: str) -> None:
        self._batcher = batcher
        self._keys = [f"stepline:{{{namespace}:subjects}}:{name}" for name in ("all", "erasures")]

    async def _raw(self, subject: str) -> bytes | None:
        raw: bytes | None = await self._batcher.command("HGET", self._keys[0], subject)
        return raw

    async def get(self, subject: str) -> SubjectRecord:
        return _decoded(await self._raw(subject))

    async def get_all(self, subjects: list[str]) -> list[SubjectRecord]:
        parts = batched(subjects, _AT_ONCE)
        found = [await self._batcher.command("HMGET", self._keys[0], *part) for part in parts]
        return [_decoded(raw) for part in found for raw in part]

    async def get_if_on(self, subject: str) -> SubjectRecord | None:
        raw, nobody = await self._batcher.command("HMGET", self._keys[0], subject, NOBODY)
        return _decoded(raw) if nobody or subject == NOBODY else None

    async def update(self, subject: str, change: Callable[[SubjectRecord], None]) -> SubjectRecord:
        """`change` is called again if another process was quicker."""
        raw: bytes | None = None
        while True:
            change(record := _decoded(raw))
            new = orjson.dumps(record) if record.keys or record.erasure else b""
            arguments = (subject, raw or b"", new, record.life)
            raw = await self._batcher.run(Script.of("now", "subject"), self._keys, arguments)
            if raw == new:
                return record

    async def add_keys(self, wrapped: Mapping[str, str]) -> None:
        """Takes keys by label, and leaves out those that an erasure has destroyed."""
        by_subject: dict[str, dict[str, str]] = defaultdict(dict)
        for label, key in wrapped.items():
            by_subject[seals.parse(label)[0]][label] = key

        def add(keys: dict[str, str], record: SubjectRecord) -> None:
            record.keys |= keys
            record.drop_destroyed_keys()

        new: list[Argument] = []
        for subject, keys in by_subject.items():
            new += (subject, orjson.dumps(SubjectRecord(keys)))
        known = await self._batcher.run(Script.of("new_subjects"), self._keys, new)
        await asyncio.gather(
            *(self.update(own, partial(add, by_subject[own])) for own in map(bytes.decode, known))
        )

    async def note_erasure(self, subject: str, erasure: Erasure) -> None:
        """One that is done takes the subject's earlier data keys with it."""

        def note(record: SubjectRecord) -> None:
            before = record.erasure
            if before is None or (erasure.at, erasure.is_done) >= (before.at, before.is_done):
                record.erasure = erasure
                record.drop_destroyed_keys()

        await self.update(subject, note)

    async def erasures_since(self, position: int) -> tuple[bool, dict[str, int], int]:
        """Whether encryption is on, when subjects were erased, and the position to go on from."""
        is_on, news = await self._batcher.run(Script.of("erasures"), self._keys, (position, NOBODY))
        found = pairs(news)
        times = dict(sorted(map(seals.parse, found)))
        return bool(is_on), times, max(map(int, found.values()), default=position)

    async def with_keys(self) -> AsyncIterator[dict[str, SubjectRecord]]:
        cursor = b"0"
        while True:
            cursor, flat = await self._batcher.command(
                "HSCAN", self._keys[0], cursor, "COUNT", _AT_ONCE
            )
            records = {subject: _decoded(raw) for subject, raw in pairs(flat).items()}
            yield {subject: record for subject, record in records.items() if record.keys}
            if cursor == b"0":
                return
