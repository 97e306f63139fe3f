"""Task IDs: `AGENT-BUCKET-HASH`. Stored data depends on every detail here."""

import hashlib
import re

from stepline.schemas.errors import SteplineError

BUCKETS = [f"{number:02x}" for number in range(32)]
_TASK_ID = re.compile(r"[A-Za-z0-9_-]+-[01][0-9a-f]-[0-9a-f]{32}")


def _hash(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(b"%d:%b" % (len(part), part) for part in parts)).hexdigest()


def key_hash(key: bytes) -> str:
    return _hash(key)[:24]


def event_prefix(event_id: str) -> str:
    """How the hash of every task for this event ID begins, whatever its key and source."""
    return _hash(event_id.encode())[:8]


def bucket_of(hashed: str) -> str:
    return BUCKETS[int(hashed[:4], 16) % len(BUCKETS)]


def make(agent_id: str, key: bytes | None, source: str, event_id: str) -> str:
    prefix = event_prefix(event_id)
    bucket = bucket_of(key_hash(key) if key else prefix)
    rest = _hash(agent_id.encode(), key or b"", source.encode(), event_id.encode())[:24]
    return f"{agent_id}-{bucket}-{prefix}{rest}"


def is_task_id(text: str) -> bool:
    return _TASK_ID.fullmatch(text) is not None


def check(text: str) -> str:
    if not is_task_id(text):
        raise SteplineError(f"{text!r} is not a task ID. `stepline tasks list` shows them.")
    return text


def split(task_id: str) -> tuple[str, str, str]:
    """The agent's ID, the bucket and the hash."""
    return task_id[:-36], task_id[-35:-33], task_id[-32:]
