"""Keeps a worker's keys in order, and says why it must not work if they are not."""

import math
import time
from functools import partial

from aiokafka.errors import KafkaError

from stepline.producers.kafka import Reader, Sender, key_log
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import describe, log, logs, stack
from stepline.schemas.wire.subjects import NOBODY
from stepline.state.redis.store import RedisStore
from stepline.state.vault.vault import BELL

from .pulse import Pulse
from .recovery import keys

_SHORTEST_SECONDS = 0.1
_RECHECK_SECONDS = 2
_RESTORE_EVERY_SECONDS = 10
# Kafka compacts a segment only once a later record has closed it.
_NUDGE_EVERY_SECONDS = 3600


class Keeper:
    def __init__(self, store: RedisStore, reader: Reader, sender: Sender, pulse: Pulse) -> None:
        self._store, self._vault = store, store.vault
        self._reader, self._sender, self._pulse = reader, sender, pulse
        self._vault.save_keys = partial(key_log.write_keys, sender, self._vault.namespace)
        self._restored_at, self._nudged_at = -math.inf, time.monotonic()
        self.problem: str | None = None

    async def run(self) -> None:
        bell = self._pulse.listen(BELL)
        while True:
            has_news = await bell.rest(_SHORTEST_SECONDS, _RECHECK_SECONDS)
            is_due = time.monotonic() - self._nudged_at > _NUDGE_EVERY_SECONDS
            if has_news or is_due or self.problem or self._vault.misses_a_key:
                await self.check()

    async def check(self) -> None:
        before = self.problem
        try:
            await self._put_in_order()
        except SteplineError as error:
            self.problem = str(error)
        except Exception as error:
            self.problem = f"The data keys cannot be checked: {describe(error)}"
            if not isinstance(error, KafkaError | TimeoutError):
                log.error("cannot check the keys", stack=stack(error))
        else:
            self.problem = None
        if self.problem != before:
            self._pulse.stir_all()

    async def _put_in_order(self) -> None:
        vault = self._vault
        await vault.refresh(now=True)
        logs.withhold_data(vault.is_on or bool(vault.master))
        is_first = self._restored_at == -math.inf
        is_lost = not vault.is_on_in_redis and (vault.is_on or (is_first and not vault.erased))
        is_due = time.monotonic() - self._restored_at > _RESTORE_EVERY_SECONDS
        if is_lost or (vault.misses_a_key and is_due):
            await keys.restore(self._store, self._reader)
            vault.misses_a_key, self._restored_at = False, time.monotonic()
        if vault.master and not vault.is_on_in_redis:
            await key_log.create(self._reader.admin, vault.namespace)
            await vault.turn_on()
            await self._store.bells.ring(BELL)
        await vault.seal_for(NOBODY)  # Only the right master key opens this one.
        if time.monotonic() - self._nudged_at > _NUDGE_EVERY_SECONDS:
            self._nudged_at = time.monotonic()
            if vault.is_on:
                await key_log.write(self._sender, vault.namespace, {"nudge": {}})
