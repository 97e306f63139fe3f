"""Opens sealed outcomes and requests for the systems that read them."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import Any, Self

from stepline.schemas import settings
from stepline.schemas.errors import Erased, JsonError, SteplineError
from stepline.schemas.support import exact_json
from stepline.state.vault import seals
from stepline.state.vault.master import MasterKeys
from stepline.state.vault.seals import Seal
from stepline.state.vault.vault import TRUSTED_SECONDS

from .kafka import Reader, key_log, reading

_SEALS_KEPT = 10_000

Message = bytes | str | Mapping[str, Any]


class Unsealer:
    """Opens the sealed outcomes and requests that Stepline publishes when encryption is on.

    Use it as `async with Unsealer() as unsealer`. It needs Kafka and `STEPLINE_ENCRYPTION_KEY`, but
    not Redis. Keep one open, since each new one reads all the data keys.
    """

    def __init__(self, kafka: str | None = None, *, namespace: str | None = None) -> None:
        self._servers = kafka or settings.kafka_servers()
        self._namespace = settings.namespace() if namespace is None else namespace
        self._master = MasterKeys()
        self._stack = contextlib.AsyncExitStack()
        self._log = key_log.KeyLog(
            self._namespace, self._stack.enter_context(contextlib.ExitStack())
        )
        self._reader: Reader | None = None
        self._reading = asyncio.Lock()
        self._trusted_until = 0.0
        self._seals: dict[str, Seal] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def unseal(self, message: Message) -> dict[str, Any]:
        """Return the whole message in a record's value, whether it was sealed or not.

        Raises `Erased` if its customer has been erased.
        """
        try:
            outer = message if isinstance(message, Mapping) else exact_json.load_stored(message)
        except JsonError:
            outer = None
        if not isinstance(outer, Mapping):
            raise SteplineError("Give the value of a record of one of Stepline's topics.")
        if "sealed" not in outer:
            return dict(outer)
        sealed, place = seals.parts_of(dict(outer))
        seal = await self._seal_of(seals.label_of(sealed))
        return dict(exact_json.load_stored(seal.open(sealed, place)))

    async def _seal_of(self, label: str) -> Seal:
        async with self._reading:
            if time.monotonic() > self._trusted_until or not self._log.get(key_log.KEY + label):
                self._reader = self._reader or await self._stack.enter_async_context(
                    reading(self._servers)
                )
                asked_at = time.monotonic()
                await self._log.catch_up(self._reader)
                self._trusted_until = asked_at + TRUSTED_SECONDS
        subject, life = seals.parse(label)
        erasure, key = self._log.get(key_log.ERASURE + subject), self._log.get(key_log.KEY + label)
        if erasure and life < erasure["at"]:
            self._seals.pop(label, None)
            raise Erased
        if key is None:
            raise SteplineError(
                f"{settings.keys_topic(self._namespace)} does not have the message's data key. "
                "Check STEPLINE_NAMESPACE, and that this client may read that topic."
            )
        if label not in self._seals:
            if len(self._seals) >= _SEALS_KEPT:
                self._seals.clear()
            self._seals[label] = Seal(label, await self._master.unwrap(key["wrapped"], label))
        return self._seals[label]


def unseal(message: Message) -> dict[str, Any]:
    """Open one message from code that is not async. It reads all the data keys on every call."""

    async def once() -> dict[str, Any]:
        async with Unsealer() as unsealer:
            return await unsealer.unseal(message)

    return asyncio.run(once())
