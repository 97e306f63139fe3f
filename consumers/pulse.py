"""Looks at Redis's bells for all of a worker's agents at once, so that an idle one costs little."""

import asyncio
import contextlib
import time
from collections import defaultdict

from stepline.schemas.support import log, stack
from stepline.state.redis.store import RedisStore

INTERVAL_SECONDS = 0.2
# A bell can go unrung: its ringer may die, or be an older release.
UNASKED_SECONDS = 30


class Bell(asyncio.Event):
    """Set when an agent has news in Redis, or work on this worker."""

    async def rest(self, at_least: float, at_most: float) -> bool:
        """Returns whether there is news."""
        await asyncio.sleep(min(at_least, at_most))
        if not self.is_set() and at_most > at_least:
            with contextlib.suppress(TimeoutError):
                # Python 3.11's wait_for can swallow a cancellation, and the worker would not stop.
                async with asyncio.timeout(at_most - at_least):
                    await self.wait()
        has_news = self.is_set()
        self.clear()
        return has_news


class Pulse:
    def __init__(self, store: RedisStore) -> None:
        self._store = store
        self._bells: defaultdict[str, set[Bell]] = defaultdict(set)
        self.answered_at = 0.0

    def listen(self, agent_id: str) -> Bell:
        self._bells[agent_id].add(bell := Bell())
        return bell

    def stir(self, agent_id: str) -> None:
        for bell in self._bells[agent_id]:
            bell.set()

    def stir_all(self) -> None:
        for agent_id in self._bells:
            self.stir(agent_id)

    async def run(self) -> None:
        counts: dict[str, bytes] = {}
        disruptions = self._store.disruptions
        while True:
            try:
                before, counts = counts, await self._store.bells.read()
            except Exception as error:
                log.error("cannot read the bells", stack=stack(error))
            else:
                self.answered_at = time.monotonic()
                if disruptions != (disruptions := self._store.disruptions):
                    self.stir_all()
                for agent_id in self._bells if counts != before else ():
                    if counts.get(agent_id) != before.get(agent_id):
                        self.stir(agent_id)
            await asyncio.sleep(INTERVAL_SECONDS)
