"""Remembers a registry's answers, and asks it once for all the records that need one."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any

from stepline.schemas.errors import RegistryUnavailable

_MOST_KEPT = 10_000
_ASK_AGAIN_SECONDS = 1


class NotKnownYet(Exception):
    def __init__(self, asking: asyncio.Task[None]) -> None:
        self.asking = asking


@dataclass(slots=True)
class _Lookup:
    asking: asyncio.Task[None] | None = None
    answer: Any = None
    fault: Exception | None = None
    ended_at: float | None = None


class Lookups:
    def __init__(self) -> None:
        self._all: dict[Hashable, _Lookup] = {}

    def get(self, question: Hashable, ask: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """The answer, or the fault that `ask` raised. Raises NotKnownYet while it asks."""
        lookup = self._all.get(question)
        if lookup and lookup.ended_at is not None and not lookup.fault:
            return lookup.answer
        if lookup is None:
            if len(self._all) >= _MOST_KEPT:
                del self._all[next(iter(self._all))]
            lookup = self._all[question] = _Lookup()
        is_due = lookup.ended_at is None or time.monotonic() > lookup.ended_at + _ASK_AGAIN_SECONDS
        if is_due and (lookup.asking is None or lookup.asking.done()):
            lookup.asking = asyncio.create_task(_ask(lookup, ask))
        # In an outage nobody waits for the next answer, so that a silent registry holds no slots.
        if lookup.fault and (not is_due or isinstance(lookup.fault, RegistryUnavailable)):
            raise lookup.fault.with_traceback(None)
        assert lookup.asking
        raise NotKnownYet(lookup.asking)


async def _ask(lookup: _Lookup, ask: Callable[[], Coroutine[Any, Any, Any]]) -> None:
    try:
        lookup.answer, lookup.fault = await ask(), None
    except Exception as fault:
        lookup.fault = fault
    lookup.ended_at = time.monotonic()
