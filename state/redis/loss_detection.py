"""Notices that Redis has lost what it acknowledged.

Each worker has a count in every bucket, which rises with each claim, ending, write and commit. It
keeps the count in memory and in its offset commits. A bucket with a lower count is empty or an
older copy. It then refuses all claims until a recovery.
"""

import asyncio
import re
from collections import deque
from collections.abc import Iterable
from typing import Any

from stepline.schemas.support import clock
from stepline.schemas.wire import task_ids

from .batching import Argument, Late
from .buckets import Buckets

_WATERMARK = re.compile(r"stepline/1 (\S+) (\d+) (\d+)")
_RISES_KEPT = 64
# No bucket has this count, so asking for it marks one as lost.
_TOO_HIGH = 2**53
_Rise = tuple[int, int, int]


class LossDetector:
    def __init__(self, buckets: Buckets, agent_id: str, worker: str) -> None:
        self._buckets = buckets
        self._agent_id = agent_id
        self._worker = worker
        # From the clock, so that a bucket's oldest counts are those of the oldest workers.
        self._first_count = clock.now_ms()
        # By bucket: the epoch, and the highest count that it acknowledged.
        self.known = dict.fromkeys(task_ids.BUCKETS, (0, 0))
        # By bucket: the latest acknowledged rises, each with its epoch, from where and to where.
        self._rises = {bucket: deque[_Rise](maxlen=_RISES_KEPT) for bucket in self.known}

    async def on_task(self, script: str, task_id: str, *arguments: Argument) -> tuple[bool, Any]:
        """Run a script that raises the count. Returns whether all is intact, and its reply."""
        bucket = task_ids.split(task_id)[1]
        late = self._terms(bucket, self._first_count)
        *rise, reply = await self._buckets.on_task(script, task_id, *arguments, late=late)
        return await self._note(bucket, *rise), reply

    def _terms(self, bucket: str, least: int) -> Late:
        # With an older count, a command that is sent again after a failover would hide the loss.
        return lambda: (self._worker, *self.known[bucket], least)

    async def _note(self, bucket: str, epoch: int | None, start: int, end: int) -> bool:
        if epoch is None:
            return False
        rises = self._rises[bucket]
        # Replies may overtake each other, but only two primaries can cover the same numbers.
        if (epoch, start) < self.known[bucket] and any(
            e == epoch and low < end and start < high for e, low, high in rises
        ):
            await self._buckets.run(
                "verify", self._agent_id, bucket, self._worker, epoch, _TOO_HIGH
            )
            return False
        rises.append((epoch, start, end))
        self.known[bucket] = max(self.known[bucket], (epoch, end))
        return True

    async def watermark(self) -> str | None:
        """What to commit beside an offset, or None if Redis has lost data."""
        # One number must vouch for all buckets, so each goes past the highest.
        least = 1 + max(self._first_count, *(count for _, count in self.known.values()))
        if not all(await asyncio.gather(*(self._attest(bucket, least) for bucket in self.known))):
            return None
        epochs, counts = zip(*self.known.values(), strict=True)
        return f"stepline/1 {self._worker} {min(epochs)} {min(counts)}"

    async def _attest(self, bucket: str, least: int) -> bool:
        late = self._terms(bucket, least)
        *rise, _ = await self._buckets.run("attest", self._agent_id, bucket, late=late)
        return await self._note(bucket, *rise)

    async def is_intact(self, watermarks: Iterable[str] = ()) -> bool:
        """Check this worker's own counts, and those that any worker has committed."""
        found = filter(None, map(_WATERMARK.fullmatch, watermarks))
        latest = dict(sorted((match[1], (int(match[2]), int(match[3]))) for match in found))
        others = [part for who, known in latest.items() for part in (who, *known)]
        checks = (
            self._buckets.run("verify", self._agent_id, bucket, self._worker, *known, *others)
            for bucket, known in self.known.items()
        )
        return None not in await asyncio.gather(*checks)

    async def begin_recovery(self) -> None:
        await self._buckets.command_all("HSET", self._agent_id, "epoch", "lost", self._worker)

    async def end_recovery(self) -> bool:
        """False if Redis no longer has the mark that `begin_recovery` left."""
        return all(
            await self._buckets.on_all("reopen", self._agent_id, clock.now_ms(), self._worker)
        )
