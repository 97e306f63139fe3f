"""A Kafka record, and its lossless form in JSON."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# Text where the bytes are UTF-8, else {"base64": ...}.
JsonBytes = str | dict[str, str] | None


def bytes_to_json(raw: bytes | None) -> JsonBytes:
    if raw is None:
        return None
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(raw).decode()}


def bytes_from_json(stored: JsonBytes) -> bytes | None:
    if stored is None:
        return None
    return stored.encode() if isinstance(stored, str) else base64.b64decode(stored["base64"])


@dataclass(slots=True)
class Record:
    topic: str
    partition: int
    offset: int
    timestamp: int = 0
    key: bytes | None = None
    value: bytes | None = None
    headers: Sequence[tuple[str, bytes | None]] = ()

    @property
    def position(self) -> dict[str, Any]:
        return {"topic": self.topic, "partition": self.partition, "offset": self.offset}

    @property
    def key_text(self) -> str | None:
        return None if self.key is None else self.key.decode(errors="backslashreplace")

    @property
    def size(self) -> int:
        headers = sum(len(value or b"") for _, value in self.headers)
        return len(self.key or b"") + len(self.value or b"") + headers

    def to_json(self) -> dict[str, Any]:
        stored = {**self.position, "timestamp": self.timestamp}
        if self.key is not None:
            stored["key"] = bytes_to_json(self.key)
        if self.value is not None:
            stored["value"] = bytes_to_json(self.value)
        if self.headers:
            stored["headers"] = [[name, bytes_to_json(value)] for name, value in self.headers]
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Record":
        place = (stored["topic"], stored["partition"], stored["offset"], stored["timestamp"])
        key, value = bytes_from_json(stored.get("key")), bytes_from_json(stored.get("value"))
        headers = [(name, bytes_from_json(text)) for name, text in stored.get("headers", ())]
        return cls(*place, key, value, headers)
