"""Notices that Redis has lost what it acknowledged.

Each worker stores a rising count in every bucket, and keeps it in memory and in its offset commits.
A bucket with a lower count is empty or an older copy. It then refuses all claims until a recovery.
"""

import asyncio
import itertools
import re
from collections.abc import Iterable

from stepline.schemas import clock, task_ids
from stepline.state.buckets import Buckets

_TESTIMONY = re.compile(r"stepline/1 (\S+) (\d+) (\d+)")


class Witness:
    def __init__(self, buckets: Buckets, agent_id: str, worker: str) -> None:
        self._buckets = buckets
        self._agent_id = agent_id
        self._worker = worker
        # From the clock, so that a bucket's oldest counts are those of the oldest workers.
        self._counts = itertools.count(clock.now_ms())
        self._turns = {bucket: asyncio.Lock() for bucket in task_ids.BUCKETS}
        # By bucket: the epoch, and the last count that it acknowledged.
        self.known = dict.fromkeys(task_ids.BUCKETS, (0, 0))

    async def attest(self, bucket: str) -> bool:
        """Vouch for all that this worker has stored in the bucket. False if any of it is gone."""
        async with self._turns[bucket]:
            count = next(self._counts)
            epoch = await self._buckets.run(
                "attest", self._agent_id, bucket, self._worker, *self.known[bucket], count
            )
            if epoch is not None:
                self.known[bucket] = (epoch, count)
            return epoch is not None

    async def testimony(self) -> str | None:
        """What to commit beside an offset, or None if Redis has lost data."""
        if not all(await asyncio.gather(*map(self.attest, task_ids.BUCKETS))):
            return None
        epochs, counts = zip(*self.known.values(), strict=True)
        return f"stepline/1 {self._worker} {min(epochs)} {min(counts)}"

    async def is_intact(self, testimonies: Iterable[str] = ()) -> bool:
        """Check this worker's own counts, and those that any worker has committed."""
        claims = [(bucket, self._worker, *known) for bucket, known in self.known.items()]
        found = filter(None, map(_TESTIMONY.fullmatch, testimonies))
        latest = dict(sorted((match[1], (int(match[2]), int(match[3]))) for match in found))
        claims += [(bucket, who, *known) for who, known in latest.items() for bucket in self.known]
        checks = (self._buckets.run("attest", self._agent_id, *claim) for claim in claims)
        return None not in await asyncio.gather(*checks)

    async def begin_recovery(self) -> None:
        await self._buckets.command_all("HSET", self._agent_id, "epoch", "lost", self._worker)

    async def end_recovery(self) -> bool:
        """False if Redis no longer has the mark that `begin_recovery` left."""
        return all(
            await self._buckets.on_all("reopen", self._agent_id, clock.now_ms(), self._worker)
        )
