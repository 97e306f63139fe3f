"""What an agent's own topics say of its tasks, indexed on disk."""

from collections.abc import Callable
from typing import NamedTuple

import orjson

from stepline.producers.kafka import Reader
from stepline.producers.kafka.archive import ORDERS_KEY, Piece
from stepline.schemas.settings import KafkaNames
from stepline.schemas.support import clock, scratch

TABLES = ("endings (task PRIMARY KEY, generation, status, at, key, usage, archive, fingerprint)",)
Progress = Callable[[str, int], None]


class PastEnding(NamedTuple):
    generation: int
    status: str
    at: int
    key: bytes | None
    usage: bytes
    archive: str
    fingerprint: str


class History:
    def __init__(
        self, database: scratch.Database, reader: Reader, names: KafkaNames, progress: Progress
    ) -> None:
        self._database = database
        self._reader = reader
        self._names = names
        self._progress = progress

    def note(self, task_id: str, ended: PastEnding) -> None:
        """The latest ending of a task stands."""
        self._database.execute(
            "INSERT OR REPLACE INTO endings SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8 "
            "WHERE NOT EXISTS (SELECT 1 FROM endings WHERE task = ?1 AND at > ?4)",
            (task_id, *ended),
        )

    def forget(self, task_id: str) -> None:
        self._database.execute("DELETE FROM endings WHERE task = ?", (task_id,))

    def of(self, task_id: str) -> PastEnding | None:
        row = self._database.execute("SELECT * FROM endings WHERE task = ?", (task_id,)).fetchone()
        return PastEnding(*row[1:]) if row else None

    async def read_endings(self, since_ms: int | None = None) -> None:
        reader, names = self._reader, self._names
        async for batch in reader.scan(
            await reader.bounds([names.outcomes, names.skipped], since_ms)
        ):
            for record in batch:
                message = orjson.loads(record.value or b"")
                at, usage = (
                    clock.from_text(message["finished_at"]),
                    orjson.dumps(message.get("usage", {})),
                )
                archive = (
                    f"{record.partition}:{record.offset}" if record.topic == names.skipped else ""
                )
                ended = PastEnding(
                    message["generation"], message["status"], at, record.key, usage, archive, ""
                )
                self.note(message["task_id"], ended)
            self._progress("outcomes", len(batch))

    async def read_archive_places(self, since_ms: int) -> None:
        async for batch in self._reader.scan(
            await self._reader.bounds([self._names.journals], since_ms)
        ):
            for record in batch:
                if record.key != ORDERS_KEY:
                    place = f"{record.partition}:{record.offset}"
                    self.note_archive((record.key or b"").decode(), Piece.of(record), place)
            self._progress("journals", len(batch))

    def note_archive(self, task_id: str, piece: Piece, place: str) -> None:
        if piece.is_final and piece.start == 0:
            update = "UPDATE endings SET archive = ? WHERE task = ? AND generation = ?"
            self._database.execute(update, (place, task_id, piece.generation))
