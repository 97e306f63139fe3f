"""Journals on Kafka: JSON Lines, cut into pieces of bytes that fit a record."""

from collections.abc import Iterator
from typing import NamedTuple

from aiokafka import TopicPartition

from stepline.schemas.errors import SteplineError
from stepline.schemas.wire import Record
from stepline.schemas.wire.messages import FORMAT_VERSION

from .reader import Reader
from .sender import Outgoing

_HEADER = "stepline-journal"
# Format 3 added operators' orders to the topic. No task has this ID.
ORDERS_KEY = b"orders"
ORDER_HEADERS = [(_HEADER, b"3 0 0 0 0 0")]


class Piece(NamedTuple):
    """A journal only grows, so all pieces with the same task and `begun_at` fit together."""

    begun_at: int
    generation: int
    start: int
    # The journal's length in bytes when this was sent.
    total: int
    is_final: bool

    @classmethod
    def of(cls, record: Record) -> "Piece":
        version, begun_at, generation, start, total, final = map(
            int, (dict(record.headers).get(_HEADER) or b"0 0 0 0 0 0").split()[:6]
        )
        if version != FORMAT_VERSION:
            raise SteplineError(
                f"{record.topic} holds a journal in format {version}. Run a newer Stepline."
            )
        return cls(begun_at, generation, start, total, bool(final))


def encode(entries: list[bytes]) -> bytes:
    return b"\n".join(entries) + b"\n"


def decode(data: bytes) -> list[bytes]:
    """The whole entries. A copy that was cut off may end within one."""
    return data.split(b"\n")[:-1]


def records(topic: str, task_id: str, data: bytes, first: Piece, size: int) -> Iterator[Outgoing]:
    for start in range(first.start, len(data), size):
        header = b"%d %d %d %d %d %d" % (FORMAT_VERSION, *first[:2], start, *first[3:])
        yield Outgoing(topic, task_id.encode(), data[start : start + size], [(_HEADER, header)])


async def read(reader: Reader, topic: str, task_id: str, pointer: str) -> list[bytes]:
    """The finished journal that begins at `PARTITION:OFFSET`, or nothing if it is gone."""
    partition, offset = map(int, pointer.split(":"))
    first = await reader.at(topic, partition, offset)
    if first is None or first.key != task_id.encode():
        return []
    data, total = first.value or b"", Piece.of(first).total
    if len(data) < total:
        end = (await reader.bounds([topic]))[TopicPartition(topic, partition)].stop
        while len(data) < total and (offset := offset + 1) < end:
            record = await reader.at(topic, partition, offset)
            if record and record.key == first.key and Piece.of(record).start == len(data):
                data += record.value or b""
    return decode(data) if len(data) == total else []
