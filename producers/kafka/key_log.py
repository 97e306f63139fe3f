"""The topic on which wrapped data keys and erasures outlive Redis. It is compacted.

key:LABEL         a wrapped data key, or a tombstone once that is destroyed
erasure:SUBJECT   the subject's last erasure
write:HASH        a business key that an erased subject had used, and `until` when
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import orjson
from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient

from stepline.schemas import settings
from stepline.schemas.errors import Damaged, SteplineError
from stepline.schemas.support import scratch
from stepline.state.vault.seals import FORMAT_VERSION, LABEL
from stepline.state.vault.subject_records import Erasure

from . import topics
from .reader import Reader
from .sender import Outgoing, Sender

KEY, ERASURE, WRITE = "key:", "erasure:", "write:"
CONFIG = {"cleanup.policy": "compact", "max.compaction.lag.ms": str(86_400_000)}
Json = dict[str, Any]


async def create(admin: AIOKafkaAdminClient, namespace: str) -> None:
    await topics.create_missing(admin, {settings.keys_topic(namespace): CONFIG}, 1)


async def write(sender: Sender, namespace: str, values: Mapping[str, Json | None]) -> None:
    def encoded(value: Json | None) -> bytes | None:
        return None if value is None else orjson.dumps({"version": FORMAT_VERSION} | value)

    topic = settings.keys_topic(namespace)
    await sender.send_all(Outgoing(topic, name.encode(), encoded(v)) for name, v in values.items())


async def write_keys(sender: Sender, namespace: str, keys: dict[str, str | None]) -> None:
    values = {KEY + label: {"wrapped": key} if key else None for label, key in keys.items()}
    await write(sender, namespace, values)


class KeyLog:
    """The topic as compaction will leave it, indexed on disk."""

    def __init__(self, namespace: str, stack: contextlib.ExitStack) -> None:
        self._topic = settings.keys_topic(namespace)
        self._sql = stack.enter_context(
            scratch.database("latest (name PRIMARY KEY, value)")
        ).execute
        self._read_to: dict[TopicPartition, int] = {}

    async def catch_up(self, reader: Reader) -> None:
        for tp, offsets in (await reader.bounds([self._topic])).items():
            start = max(self._read_to.get(tp, 0), offsets.start)
            async for batch in reader.scan({tp: range(start, offsets.stop)}):
                for record in batch:
                    self._sql(
                        "INSERT INTO latest VALUES (?, ?) "
                        "ON CONFLICT DO UPDATE SET value = excluded.value",
                        ((record.key or b"").decode(errors="replace"), record.value),
                    )
            self._read_to[tp] = offsets.stop

    def get(self, name: str) -> Json | None:
        row = self._sql("SELECT value FROM latest WHERE name = ?", (name,)).fetchone()
        return self._decoded(name, row[0]) if row and row[0] else None

    def all(self, kind: str) -> Iterator[tuple[str, Json]]:
        """In the order in which they first came."""
        query = "SELECT name, value FROM latest WHERE name GLOB ? AND value NOT NULL ORDER BY rowid"
        for name, value in self._sql(query, (f"{kind}*",)):
            yield name.removeprefix(kind), self._decoded(name, value)

    def _decoded(self, name: str, raw: bytes) -> Json:
        """A damaged record is not passed over, since it may have been an erasure."""
        with contextlib.suppress(orjson.JSONDecodeError):
            value = orjson.loads(raw)
            version = value.pop("version", None) if isinstance(value, dict) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise SteplineError(f"{self._topic} has format {version}. Run a newer Stepline.")
            if isinstance(version, int) and _is_whole(name, value):
                return dict(value)
        raise Damaged(
            f"The record {name[:100]!r} of {self._topic} is damaged. Publish its earlier value "
            "again, or a tombstone if Stepline did not write it."
        )


def _is_whole(name: str, value: Json) -> bool:
    match value:
        case {"wrapped": str()} if name.startswith(KEY):
            return bool(LABEL.fullmatch(name.removeprefix(KEY)))
        case {"at": int(), "ends": dict(ends), **rest} if name.startswith(ERASURE):
            is_known = rest.keys() <= {field.name for field in dataclasses.fields(Erasure)}
            return is_known and all(isinstance(end, int) for end in ends.values())
        case {"until": int()}:
            return name.startswith(WRITE)
    return False
