"""A Kafka record, and its lossless form in JSON."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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


class Origin(NamedTuple):
    """What a decoded record keeps of the one on Kafka."""

    fingerprint: str
    key: bytes | None


@dataclass(slots=True)
class Record:
    topic: str
    partition: int
    offset: int
    timestamp: int = 0
    key: bytes | None = None
    value: bytes | None = None
    headers: Sequence[tuple[str, bytes | None]] = ()
    origin: Origin | None = None

    @property
    def fingerprint(self) -> str:
        """Keeps a recreated topic's records apart from those at the same offsets."""
        if self.origin:
            return self.origin.fingerprint
        return hashlib.sha256(b"%d:%b" % (self.timestamp, self.value or b"")).hexdigest()[:12]

    @property
    def key_on_kafka(self) -> bytes | None:
        return self.origin.key if self.origin else self.key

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
        if self.origin:
            key = bytes_to_json(self.origin.key)
            stored["decoded_from"] = {"fingerprint": self.origin.fingerprint, "key": key}
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Record":
        place = (stored["topic"], stored["partition"], stored["offset"], stored["timestamp"])
        key, value = bytes_from_json(stored.get("key")), bytes_from_json(stored.get("value"))
        headers = [(name, bytes_from_json(text)) for name, text in stored.get("headers", ())]
        was = stored.get("decoded_from")
        origin = Origin(was["fingerprint"], bytes_from_json(was["key"])) if was else None
        return cls(*place, key, value, headers, origin)
