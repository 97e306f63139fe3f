"""Puts the pieces of journals on Kafka together again."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import NamedTuple

from stepline.producers.kafka import archive
from stepline.producers.kafka.archive import Piece
from stepline.schemas.errors import Altered, Erased
from stepline.schemas.support import scratch
from stepline.schemas.wire import Record
from stepline.state.vault.vault import Vault

TABLES = ("pieces (task, begun_at, generation, start, data, place, PRIMARY KEY (task, start))",)
# Takes a piece that does not open: its task, its header, its place, and why.
Refused = Callable[[str, Piece, str, Erased | Altered], None]


class Copy(NamedTuple):
    task_id: str
    generation: int
    data: bytes
    # Given for a journal that ends with its outcome.
    place: str


class Copies:
    def __init__(self, database: scratch.Database, vault: Vault, refused: Refused) -> None:
        self._sql = database.execute
        self._vault = vault
        self._refused = refused

    async def finished_in(self, batch: Sequence[Record]) -> AsyncIterator[Copy]:
        """Takes a partition's next records, and gives the journals that those complete."""
        pieces = list(map(Piece.of, batch))
        wholes = await self._wholes(batch, pieces)
        outdated = _outdated(batch, pieces, wholes)
        wanted = [index for index in range(len(batch)) if index not in outdated]
        others = (batch[index] for index in wanted if index not in wholes)
        await self._vault.load_ahead(map(archive.stated_label, others))
        had_pieces = set(outdated.values())
        for index in wanted:
            task_id, piece = (batch[index].key or b"").decode(), pieces[index]
            if copy := await self._take(task_id, piece, batch[index], wholes.get(index)):
                self._sql(
                    "DELETE FROM pieces WHERE task = ? AND (generation <= ? OR ? AND begun_at < ?)",
                    (task_id, piece.generation, index in had_pieces, piece.begun_at),
                )
                yield copy

    def unfinished(self) -> Iterator[Copy]:
        """What is left once all records are in. A copy whose beginning is missing is empty."""
        for task_id, generation in self._sql(
            "SELECT task, max(generation) FROM pieces GROUP BY task"
        ):
            yield Copy(task_id, generation, self._assembled(task_id), "")

    def has_pieces(self, task_id: str) -> bool:
        return bool(self._sql("SELECT 1 FROM pieces WHERE task = ?", (task_id,)).fetchone())

    async def _wholes(self, batch: Sequence[Record], pieces: list[Piece]) -> dict[int, bytes]:
        """By index, the records that hold all of a finished journal, opened."""
        firsts = [index for index, piece in enumerate(pieces) if piece.is_final and not piece.start]
        await self._vault.load_ahead(archive.stated_label(batch[index]) for index in firsts)
        wholes = {}
        for index in firsts:
            with contextlib.suppress(Erased, Altered):
                data = await archive.content(self._vault, batch[index])
                if len(data) >= pieces[index].total:
                    wholes[index] = data
        return wholes

    async def _take(
        self, task_id: str, piece: Piece, record: Record, whole: bytes | None
    ) -> Copy | None:
        place = f"{record.partition}:{record.offset}"
        if whole is not None:
            return Copy(task_id, piece.generation, whole, place)
        try:
            data = await archive.content(self._vault, record)
        except (Erased, Altered) as error:
            self._refused(task_id, piece, place, error)
            return None
        # The same event can make a new task once the old one has been forgotten.
        self._sql("DELETE FROM pieces WHERE task = ? AND begun_at != ?", (task_id, piece.begun_at))
        self._sql(
            "INSERT INTO pieces VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
            # The later piece stands, unless it is only a late and shorter copy.
            "data = iif(substr(data, 1, length(excluded.data)) = excluded.data, data, "
            "excluded.data), "
            "generation = max(generation, excluded.generation), "
            "place = coalesce(excluded.place, place)",
            (task_id, *piece[:3], data, place if piece.is_final else None),
        )
        if not piece.is_final or piece.start + len(data) < piece.total:
            return None
        if len(data := self._assembled(task_id)[: piece.total]) < piece.total:
            return None
        (first_place,) = self._sql(
            "SELECT place FROM pieces WHERE task = ? ORDER BY start", (task_id,)
        ).fetchone()
        return Copy(task_id, piece.generation, data, first_place or "")

    def _assembled(self, task_id: str) -> bytes:
        whole = bytearray()
        for start, data in self._sql(
            "SELECT start, data FROM pieces WHERE task = ? ORDER BY start", (task_id,)
        ):
            if start <= len(whole):
                whole += data[len(whole) - start :]
        return bytes(whole)


def _outdated(
    batch: Sequence[Record], pieces: list[Piece], wholes: dict[int, bytes]
) -> dict[int, int]:
    """Most pieces need no opening, as the whole journal follows. By index, where that is."""
    last = {(batch[index].key, pieces[index][:2]): index for index in wholes}
    return {
        index: whole
        for index, (record, piece) in enumerate(zip(batch, pieces, strict=True))
        if not piece.is_final and index < (whole := last.get((record.key, piece[:2]), 0))
    }
