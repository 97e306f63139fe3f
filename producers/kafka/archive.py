"""Journals on Kafka: JSON Lines, cut into pieces of bytes that fit a record."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from aiokafka import TopicPartition

from stepline.schemas.errors import Altered, Damaged, Erased, SteplineError
from stepline.schemas.wire import Record
from stepline.schemas.wire.messages import FORMAT_VERSION
from stepline.state.redis import sealing
from stepline.state.vault import seals
from stepline.state.vault.seals import UNSEALED, Seal
from stepline.state.vault.vault import Vault

from .reader import Reader
from .sender import Outgoing

_HEADER = "stepline-journal"
# The format, and the fields of a piece.
_NUMBERS = re.compile(rb"(\d{1,18})((?: \d{1,18}){5})?(?: |\Z)")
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
        found = _NUMBERS.match(dict(record.headers).get(_HEADER) or b"")
        if found and (version := int(found[1])) not in (FORMAT_VERSION, seals.FORMAT_VERSION):
            raise SteplineError(
                f"{record.topic} holds a journal in format {version}. Run a newer Stepline."
            )
        if not (found and found[2]):
            raise Damaged(
                f"The record at {record.topic}:{record.partition}:{record.offset} is no piece of "
                f"a journal: its header {_HEADER} is missing or damaged."
            )
        begun_at, generation, start, total, final = map(int, found[2].split())
        return cls(begun_at, generation, start, total, bool(final))


def encode(entries: list[bytes]) -> bytes:
    return b"\n".join(entries) + b"\n"


def decode(data: bytes) -> list[bytes]:
    """The whole entries. A copy that was cut off may end within one."""
    return data.split(b"\n")[:-1]


def records(
    topic: str, task_id: str, data: bytes, first: Piece, size: int, seal: Seal = UNSEALED
) -> Iterator[Outgoing]:
    version = seals.FORMAT_VERSION if seal.has_key else FORMAT_VERSION
    for start in range(first.start, len(data), size):
        header = b"%d %d %d %d %d %d" % (version, *first[:2], start, *first[3:])
        value = seal.close_journal(task_id, data[start : start + size], header)
        headers = [(_HEADER, header), (seals.SUBJECT_HEADER, seal.label.encode())]
        yield Outgoing(topic, task_id.encode(), value, headers)


def stated_label(record: Record) -> str:
    return (dict(record.headers).get(seals.SUBJECT_HEADER) or b"").decode(errors="replace")


def label_of(record: Record) -> str:
    """Empty for a piece of a format before 4. Raises Altered."""
    if (label := stated_label(record)) and not seals.LABEL.fullmatch(label):
        raise Altered(f"The header {seals.SUBJECT_HEADER} of a record has been altered.")
    return label


async def content(vault: Vault, record: Record) -> bytes:
    """Raises Erased, Locked or Altered."""
    seal = await vault.seal_of(label) if (label := label_of(record)) else UNSEALED
    task_id, header = record.key_text or "", dict(record.headers).get(_HEADER) or b""
    return seal.open_journal(task_id, record.value or b"", header)


async def read(reader: Reader, vault: Vault, topic: str, task_id: str, pointer: str) -> list[bytes]:
    """The finished journal at `PARTITION:OFFSET`, or nothing if it is gone. Raises as `content`."""
    partition, offset = map(int, pointer.split(":"))
    first = await reader.at(topic, partition, offset)
    if first is None or first.key != task_id.encode():
        return []
    data, total = await content(vault, first), Piece.of(first).total
    if len(data) < total:
        end = (await reader.bounds([topic]))[TopicPartition(topic, partition)].stop
        while len(data) < total and (offset := offset + 1) < end:
            record = await reader.at(topic, partition, offset)
            if record and record.key == first.key and Piece.of(record).start == len(data):
                data += await content(vault, record)
    entries = decode(data) if len(data) == total else []
    if await sealing.is_erased(vault, label_of(first), entries):
        raise Erased
    return entries
