"""Tells workers which agents have news, so that an idle agent need not look at its buckets.

A bell is only a hint: a count that rises after the change. Workers also look unasked now and then.
"""

import asyncio
import time
from typing import Any

from stepline.schemas.support import clock

from .batching import Batcher, Script, pairs


class Bells:
    def __init__(self, batcher: Batcher, namespace: str) -> None:
        self._batcher = batcher
        self._key = f"stepline:{{{namespace}}}:bells"
        self._unsent: dict[str, asyncio.Future[Any]] = {}

    def ring(self, agent_id: str) -> asyncio.Future[Any]:
        """It rings whether or not it is awaited."""

        def sending() -> tuple[int]:
            self._unsent.pop(agent_id, None)
            return (1,)

        if (rung := self._unsent.get(agent_id)) is None or rung.done():
            arguments = ("HINCRBY", agent_id)
            rung = self._batcher.run(Script.of("command"), (self._key,), arguments, sending)
            self._unsent[agent_id] = rung
        return asyncio.shield(rung)

    async def read(self) -> dict[str, bytes]:
        """By agent. This also sets the process's clock by Redis's."""
        asked_at = time.monotonic()
        now, counts = await self._batcher.run(Script.of("now", "pulse"), (self._key,), ())
        clock.follow(now, asked_at)
        return pairs(counts)
