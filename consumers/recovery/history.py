"""What an agent's own topics say of its tasks, indexed on disk."""

from collections.abc import Callable
from typing import NamedTuple

import orjson

from stepline.producers.kafka import Reader
from stepline.producers.kafka.archive import ORDERS_KEY, Piece
from stepline.schemas.settings import KafkaNames
from stepline.schemas.support import clock, scratch
from stepline.schemas.wire import Record

TABLES = (
    "endings (task PRIMARY KEY, generation, status, at, key, usage, archive, fingerprint) "
    "WITHOUT ROWID",
)
# The latest ending of a task stands.
_NOTE = (
    "INSERT INTO endings VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) ON CONFLICT DO UPDATE SET "
    "(generation, status, at, key, usage, archive, fingerprint) = (?2, ?3, ?4, ?5, ?6, ?7, ?8) "
    "WHERE at <= ?4"
)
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
        self._database.execute(_NOTE, (task_id, *ended))

    def note_journal(
        self, task_id: str, generation: int, ended_in: range, archive: str, fingerprint: str
    ) -> bool:
        """Add to an outcome what only its journal says. False if none at such a time lacks one."""
        update = (
            "UPDATE endings SET archive = ?, fingerprint = ? "
            "WHERE task = ? AND generation = ? AND at >= ? AND at < ? "
            "AND archive = '' AND status != 'skipped'"
        )
        values = (archive, fingerprint, task_id, generation, ended_in.start, ended_in.stop)
        return self._database.execute(update, values).rowcount > 0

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
            self._database.executemany(_NOTE, map(self._ending_in, batch))
            self._progress("outcomes", len(batch))

    def _ending_in(self, record: Record) -> tuple[object, ...]:
        message = orjson.loads(record.value or b"")
        at, usage = clock.from_text(message["finished_at"]), orjson.dumps(message.get("usage", {}))
        is_skip = record.topic == self._names.skipped
        archive = f"{record.partition}:{record.offset}" if is_skip else ""
        about = (message["task_id"], message["generation"], message["status"])
        return *about, at, record.key, usage, archive, ""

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
