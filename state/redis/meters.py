"""Counters that all workers share: sliding windows, Retry-After holds and daily spending."""

import asyncio
import math
import time
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .batching import Argument, Batcher, Script, pairs

# A call keeps its room until it is settled, or for this long if its worker dies first.
_UNSETTLED_MS = 10_000
# For how long the answer that nothing is held stands. A request is on its way for about as long.
_FREE_FOR_SECONDS = 0.02
_USERS_KEPT = 1000
_SPENDING_KEPT_MS = 2 * 86_400_000


@dataclass(frozen=True, slots=True)
class Window:
    name: str
    limit: int
    length_ms: int
    cost: int


class Meters:
    def __init__(self, batcher: Batcher, namespace: str) -> None:
        self._batcher = batcher
        self._namespace = namespace
        self._asking: dict[tuple[str, str], asyncio.Future[Any]] = {}
        self._free_until: dict[tuple[str, str], float] = {}

    def _on_windows(
        self, script: str, downstream: str, *arguments: Argument
    ) -> asyncio.Future[Any]:
        prefix = f"stepline:{{{self._namespace}:quota:{downstream}}}:"
        return self._batcher.run(Script.of("now", "windows", script), (prefix,), arguments)

    async def admit(
        self, downstream: str, call: str, windows: Sequence[Window], user: str = ""
    ) -> tuple[int, bool]:
        """Count a call in all windows or none. Returns the wait, and whether a hold causes it."""
        parts = [part for w in windows for part in (w.name, w.limit, w.length_ms, w.cost)]
        wait_ms, held = await (
            self._on_windows("admit", downstream, call, _UNSETTLED_MS, user, *map(str, parts))
            if windows
            else asyncio.shield(self._hold_on(downstream, user))
        )
        if not (windows or held):
            self._free_until = {} if len(self._free_until) > _USERS_KEPT else self._free_until
            self._free_until[downstream, user] = time.monotonic() + _FREE_FOR_SECONDS
        return wait_ms, bool(held)

    def is_free(self, downstream: str, user: str) -> bool:
        """Whether Redis has only just said that there is no hold."""
        return time.monotonic() < self._free_until.get((downstream, user), 0)

    def _hold_on(self, downstream: str, user: str) -> asyncio.Future[Any]:
        """With nothing to count, calls that ask at the same time share one answer."""
        key = (downstream, user)
        if key not in self._asking:
            self._asking[key] = self._on_windows("admit", downstream, "", _UNSETTLED_MS, user)
            self._asking[key].add_done_callback(lambda _: self._asking.pop(key))
        return self._asking[key]

    def settle(self, downstream: str, call: str, costs: Mapping[Window, int]) -> Awaitable[None]:
        """The call has reached its server, so its window begins. A repeat only corrects costs."""
        parts = [part for w, cost in costs.items() for part in (w.name, w.length_ms, w.cost, cost)]
        return self._on_windows("settle", downstream, call, _UNSETTLED_MS, *map(str, parts))

    async def defer(self, downstream: str, line: str, after_ms: int, spacing_ms: float) -> int:
        return int(await self._on_windows("defer", downstream, line, after_ms, str(spacing_ms)))

    async def hold(self, downstream: str, user: str, seconds: float) -> None:
        """Admit nothing for a time, for one user or, if that is empty, for all."""
        self._free_until.clear()
        await self._on_windows("hold", downstream, user, math.ceil(seconds * 1000))
        self._free_until.clear()

    async def spend(
        self, agent_id: str, day: str, amounts: Mapping[str, float]
    ) -> dict[str, float]:
        """Add the amounts, and return the day's totals."""
        key = f"stepline:{{{self._namespace}:spent:{agent_id}}}:{day}"
        parts = [part for name, amount in amounts.items() for part in (name, f"{amount:.10f}")]
        flat = await self._batcher.run(Script.of("spend"), (key,), (_SPENDING_KEPT_MS, *parts))
        return {name: float(total) for name, total in pairs(flat).items()}
