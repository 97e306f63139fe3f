"""Seals bytes and messages with a subject's data key.

A label is `SUBJECT:LIFE`, followed by `:SERIAL` if it names a data key. LIFE is the time of the
subject's last erasure, or 0. Data is erased once its subject has been erased at a later time.

A data key has two parts. The first is for AES-SIV, which gives the same bytes for the same input,
so that an outcome which is delivered twice is the same both times. From the second, HKDF derives a
key for each task's journal. That is sealed with AES-GCM, which is several times as fast.
"""

import base64
import os
import re
from typing import Any

import orjson
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from stepline.schemas.errors import Altered
from stepline.schemas.wire.subjects import NOBODY

FORMAT_VERSION = 4
_SIV_KEY_BYTES, _GCM_KEY_BYTES, _NONCE_BYTES = 64, 32, 12
DATA_KEY_BYTES = _SIV_KEY_BYTES + _GCM_KEY_BYTES
# On Kafka: the label of a journal or a dead letter, and the namespace of a sealed message.
SUBJECT_HEADER, SEALED_HEADER = "stepline-subject", "stepline-sealed"
# No JSON begins so.
_MARK = b"\0\4"
# Stands where a value was erased.
ERASED = _MARK + b"erased"
_HEAD = re.compile(rb"\x00\x04([0-9a-z]{1,25}:\d{1,15}:[0-9a-f]{8}) ")
LABEL = re.compile(r"[0-9a-z]{1,25}:[0-9]{1,15}(:[0-9a-f]{8})?")
_ALTERED = "Sealed data has been altered, or belongs somewhere else."
# The fields of messages that other systems can read without a key.
_READABLE = frozenset(
    {
        *("id", "kind", "task_id", "generation", "agent", "agent_version", "replay", "event_id"),
        *("key", "position", "trace_id", "user", "tenant", "task_type", "parent_task_id"),
        *("joined_event_ids", "status", "cause", "usage", "unknown_writes", "finished_at"),
        *("omitted", "tool", "round", "asked_at", "group", "expires_at", "idempotency_key"),
        *("settles_at", "revision", "keep_ms", "users", "erased", "at", "name"),
    }
)
_IN_THEIR_PLACE: dict[str, Any] = {"reason": "Sealed.", "records": [], "joined_events": []}

Json = dict[str, Any]


def parse(label: str) -> tuple[str, int]:
    """The subject and its life."""
    subject, life, *_ = label.split(":")
    return subject, int(life)


def names_key(label: str) -> bool:
    return label.count(":") == 2


def is_sealed(data: bytes) -> bool:
    return data.startswith(_MARK)


def label_of(sealed: bytes) -> str:
    if not (head := _HEAD.match(sealed)):
        raise Altered(_ALTERED)
    return head[1].decode()


def from_text(text: Any) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (ValueError, TypeError):
        raise Altered(_ALTERED) from None


def parts_of(message: Json) -> tuple[bytes, str]:
    """A sealed message's secret part, and the place to which that is bound: all the rest."""
    rest = {name: value for name, value in message.items() if name != "sealed"}
    try:
        return from_text(message["sealed"]), _spelled(rest)
    except TypeError:
        raise Altered(_ALTERED) from None


def _spelled(readable: Json) -> str:
    """Readable fields hold no fractions, so this is the same however they were passed on."""
    return orjson.dumps(readable, option=orjson.OPT_SORT_KEYS).decode()


class Seal:
    """Without a data key, it leaves data as it is. Sealed data opens only for the same `place`."""

    __slots__ = ("_head", "_journal", "_key", "_siv", "label")

    def __init__(self, label: str, data_key: bytes | None = None) -> None:
        self.label = label
        self._key = data_key or b""
        self._siv: AESSIV | None = None
        self._journal: tuple[str, AESGCM] | None = None
        self._head = b"%b%b " % (_MARK, label.encode()) if data_key else b""

    @property
    def has_key(self) -> bool:
        return bool(self._key)

    @property
    def _cipher(self) -> AESSIV:
        """Made when first needed. A rebuild loads every key, and opens only journals."""
        if self._siv is None:
            self._siv = AESSIV(self._key[:_SIV_KEY_BYTES])
        return self._siv

    def close(self, data: bytes, place: str) -> bytes:
        if not self._key or not data:
            return data
        return self._head + self._cipher.encrypt(data, [self._head + place.encode()])

    def open(self, data: bytes, place: str) -> bytes:
        if not self._key:
            return data
        try:
            if not data.startswith(self._head):
                raise Altered(_ALTERED)
            return self._cipher.decrypt(data[len(self._head) :], [self._head + place.encode()])
        except (InvalidTag, ValueError):
            raise Altered(_ALTERED) from None

    def copy(self) -> "Seal":
        """A seal keeps the journal's cipher of one task, so each running task has its own."""
        own = Seal(self.label)
        own._key, own._head, own._siv = self._key, self._head, self._cipher if self._key else None
        return own

    def _cipher_of(self, task_id: str) -> AESGCM:
        if self._journal is None or self._journal[0] != task_id:
            root = self._key[_SIV_KEY_BYTES:]
            key = HKDFExpand(SHA256(), _GCM_KEY_BYTES, task_id.encode()).derive(root)
            self._journal = (task_id, AESGCM(key))
        return self._journal[1]

    def close_journal(self, task_id: str, data: bytes, place: bytes) -> bytes:
        if not self._key:
            return data
        nonce = os.urandom(_NONCE_BYTES)
        return self._head + nonce + self._cipher_of(task_id).encrypt(nonce, data, place)

    def open_journal(self, task_id: str, data: bytes, place: bytes) -> bytes:
        if not self._key:
            return data
        start = len(self._head) + _NONCE_BYTES
        try:
            if not data.startswith(self._head):
                raise Altered(_ALTERED)
            nonce = data[len(self._head) : start]
            return self._cipher_of(task_id).decrypt(nonce, data[start:], place)
        except (InvalidTag, ValueError):
            raise Altered(_ALTERED) from None

    def close_as_text(self, data: bytes, place: str) -> bytes:
        return base64.b64encode(self.close(data, place)) if self._key else data

    def open_text(self, text: bytes, place: str) -> bytes:
        return self.open(from_text(text), place) if self._key and text else text

    def close_message(self, message: bytes, place: str = "") -> bytes:
        """The message keeps its readable fields, and gains `sealed`, which holds all of it."""
        if not self._key:
            return message
        outer = {
            name: value if name in _READABLE or value is None else _IN_THEIR_PLACE.get(name)
            for name, value in orjson.loads(message).items()
        }
        outer["version"] = FORMAT_VERSION
        outer["sealed"] = self.close_as_text(message, place + _spelled(outer)).decode()
        return orjson.dumps(outer)


UNSEALED = Seal(f"{NOBODY}:0")
