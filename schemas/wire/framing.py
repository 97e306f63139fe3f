"""How a record names its schema in a registry: before its bytes, or in a header."""

import uuid
from typing import Literal

from .records import Record

SchemaId = int | uuid.UUID
PREFIX_BYTES = 5
_GUID_BYTES = 17


def framed(schema_id: int, rest: bytes) -> bytes:
    return b"\0" + schema_id.to_bytes(4) + rest


def split(record: Record, part: Literal["key", "value"]) -> tuple[SchemaId, bytes] | None:
    """The schema's ID and the bytes that follow it, if the part is framed."""
    raw = record.key if part == "key" else record.value
    if raw is None:
        return None
    for name, header in reversed(record.headers):
        if header and name == f"__{part}_schema_id":
            if header[0] == 1 and len(header) >= _GUID_BYTES:
                return uuid.UUID(bytes=header[1:_GUID_BYTES]), header[_GUID_BYTES:] + raw
            raw = header + raw
            break
    if len(raw) >= PREFIX_BYTES and raw[0] == 0:
        return int.from_bytes(raw[1:PREFIX_BYTES]), raw[PREFIX_BYTES:]
    return None


def without_schema(key: bytes) -> bytes:
    """The same for one key under two schemas, whose records must not pass each other."""
    return b"\0" + key[PREFIX_BYTES:] if len(key) > PREFIX_BYTES and key[0] == 0 else key
