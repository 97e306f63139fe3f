"""Times are stored as milliseconds since the epoch and shown in RFC 3339.

A process that uses Redis goes by Redis's clock, so that all of them agree on every deadline.
"""

import time
from datetime import UTC, datetime
from functools import lru_cache

# For this long after a reading, a jump of this machine's clock has no effect.
_FRESH_SECONDS = 5
_MOST_SKEW_SECONDS = 2
# Redis's time less that of the wall clock and of the monotonic one, and when it was last read.
_ahead_ms = _since_boot_ms = 0.0
_read_at = float("-inf")


def now_ms() -> int:
    elapsed = time.monotonic()
    if elapsed - _read_at < _FRESH_SECONDS:
        return int(elapsed * 1000 + _since_boot_ms)
    return int(time.time() * 1000 + _ahead_ms)


def now() -> datetime:
    return datetime.fromtimestamp(now_ms() / 1000, UTC)


def follow(read_ms: int, asked_at: float) -> None:
    """Redis had this time at some moment since `asked_at`. Move only as far as that demands."""
    global _ahead_ms, _since_boot_ms, _read_at
    elapsed = time.monotonic()
    is_fresh = elapsed - _read_at < _FRESH_SECONDS
    ours = elapsed * 1000 + _since_boot_ms if is_fresh else time.time() * 1000 + _ahead_ms
    agreed = min(max(ours, read_ms), read_ms + 1 + (elapsed - asked_at) * 1000)
    _ahead_ms, _since_boot_ms = agreed - time.time() * 1000, agreed - elapsed * 1000
    _read_at = elapsed


def skew_seconds() -> float:
    """How far this machine's clock is ahead of Redis's."""
    return round(-_ahead_ms / 1000, 1) + 0.0


def skew_warning() -> str | None:
    if abs(skew := skew_seconds()) < _MOST_SKEW_SECONDS:
        return None
    return (
        f"This machine's clock is {abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} "
        "Redis's. Stepline goes by Redis's, but your own code does not. Run NTP on both."
    )


def to_text(ms: int) -> str:
    return f"{_to_the_second(ms // 1000)}.{ms % 1000:03}Z"


@lru_cache(maxsize=64)
def _to_the_second(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().removesuffix("+00:00")


def from_text(text: str) -> int:
    return round(datetime.fromisoformat(text).timestamp() * 1000)
