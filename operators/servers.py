"""An operator's connections. Kafka is reached only when it is needed."""

import asyncio
import contextlib
from typing import Any

from stepline.consumers.recovery import orders
from stepline.producers.kafka import Reader, Sender, key_log, reading
from stepline.schemas import settings
from stepline.schemas.errors import SteplineError
from stepline.state.redis.store import RedisStore

_COPY_SECONDS = 2


class Servers:
    def __init__(
        self, store: RedisStore, kafka: str | None, stack: contextlib.AsyncExitStack
    ) -> None:
        self.store = store
        self._kafka = kafka
        self._stack = stack
        self._reader: Reader | None = None
        self._sender: Sender | None = None
        self._connecting = asyncio.Lock()
        store.vault.save_keys = self._save_keys

    @property
    def sender(self) -> Sender:
        if self._sender is None:
            self._sender = Sender(self._kafka or settings.kafka_servers())
            self._stack.push_async_callback(self._sender.aclose)
        return self._sender

    async def _save_keys(self, keys: dict[str, str | None]) -> None:
        await key_log.write_keys(self.sender, self.store.vault.namespace, keys)

    async def reader(self) -> Reader:
        async with self._connecting:
            if self._reader is None:
                opening = reading(self._kafka or settings.kafka_servers())
                self._reader = await self._stack.enter_async_context(opening)
            return self._reader

    async def copy_orders(self, agent_id: str) -> None:
        """If Kafka is out of reach from here, a worker does this."""
        with contextlib.suppress(SteplineError, TimeoutError):
            (facts,) = (await self.agents(agent_id)).values()
            async with asyncio.timeout(_COPY_SECONDS):
                control, topic = self.store.control(agent_id), facts["kafka"]["journals"]
                await orders.copy(control, self.sender, topic)

    async def agents(self, only: str | None = None) -> dict[str, dict[str, Any]]:
        """By ID, what workers have registered. `only` is a name or an ID."""
        known = await self.store.agents()
        chosen = {i: facts for i, facts in known.items() if only in (None, i, facts["name"])}
        if only and not chosen:
            names = ", ".join(facts["name"] for facts in known.values()) or "none"
            raise SteplineError(f"No agent '{only}' has run here. Known: {names}.")
        return chosen
