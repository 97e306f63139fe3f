"""Times are stored as milliseconds since the epoch and shown in RFC 3339."""

import time
from datetime import UTC, datetime
from functools import lru_cache


def now_ms() -> int:
    return int(time.time() * 1000)


def to_text(ms: int) -> str:
    return f"{_to_the_second(ms // 1000)}.{ms % 1000:03}Z"


@lru_cache(maxsize=64)
def _to_the_second(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().removesuffix("+00:00")


def from_text(text: str) -> int:
    return round(datetime.fromisoformat(text).timestamp() * 1000)
