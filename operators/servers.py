"""An operator's connections. Kafka is reached only when it is needed."""

import asyncio
import contextlib
from typing import Any

from stepline.producers.kafka import Reader, reading
from stepline.schemas import settings
from stepline.schemas.errors import SteplineError
from stepline.state.redis.store import RedisStore


class Servers:
    def __init__(
        self, store: RedisStore, kafka: str | None, stack: contextlib.AsyncExitStack
    ) -> None:
        self.store = store
        self._kafka = kafka
        self._stack = stack
        self._reader: Reader | None = None
        self._connecting = asyncio.Lock()

    async def reader(self) -> Reader:
        async with self._connecting:
            if self._reader is None:
                opening = reading(self._kafka or settings.kafka_servers())
                self._reader = await self._stack.enter_async_context(opening)
            return self._reader

    async def agents(self, only: str | None = None) -> dict[str, dict[str, Any]]:
        """By ID, what workers have registered. `only` is a name or an ID."""
        known = await self.store.agents()
        chosen = {i: facts for i, facts in known.items() if only in (None, i, facts["name"])}
        if only and not chosen:
            names = ", ".join(facts["name"] for facts in known.values()) or "none"
            raise SteplineError(f"No agent '{only}' has run here. Known: {names}.")
        return chosen
