"""The parked calls that wait for one service. A few are called back to probe it, and the rest as
it recovers: two for each that has got through.

The line is only in this worker's memory. Each task also has a timer in Redis, in case it is lost.
"""

import asyncio
import itertools
import random
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from .health import PROBE_SECONDS, Caller, Health

_TICK_SECONDS = 0.1
_MOST_CALLED_FOR_ONE_PROBE = 32


class _Place(NamedTuple):
    caller: Caller
    wake: Callable[[], None]
    # By then its timer has woken it, perhaps on another worker.
    until: float


class Line:
    def __init__(self, health: Health) -> None:
        self._health = health
        # By tenant, and whether they are suspects. These take turns.
        self._groups: OrderedDict[tuple[str, bool], dict[Hashable, _Place]] = OrderedDict()
        self.length = 0
        self._is_ticking = False
        self._grown_at = self._probe_called_at = 0.0
        self._called_for_probe = 1
        self._ends = itertools.cycle(("newest", "any", "oldest"))

    def join(self, key: Hashable, caller: Caller, seconds: float, wake: Callable[[], None]) -> None:
        self.leave(key, caller)
        caller.is_called = False
        group = self._groups.setdefault((caller.tenant, caller.is_suspect), {})
        group[key] = _Place(caller, wake, time.monotonic() + seconds)
        self.length += 1
        if not self._is_ticking:
            self._is_ticking = True
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def leave(self, key: Hashable, caller: Caller) -> None:
        name = (caller.tenant, caller.is_suspect)
        if caller.is_called:
            self._called_for_probe = 1
        if key in self._groups.get(name, ()):
            self._take(name, key)

    def _take(self, name: tuple[str, bool], key: Hashable) -> _Place:
        place = self._groups[name].pop(key)
        self.length -= 1
        self._groups.move_to_end(name)
        if not self._groups[name]:
            del self._groups[name]
        return place

    def _tick(self) -> None:
        health, now = self._health, time.monotonic()
        if now - self._grown_at >= PROBE_SECONDS:
            passed, health.passed = health.passed, {False: 0, True: 0}
            self._grown_at, health.extra_probes = now, 2 * passed[True]
            self._call(self._cleared(), 2 + 2 * (passed[False] + passed[True]))
            self._call(self._probes(only_due=False), health.extra_probes)
        if now - self._probe_called_at >= PROBE_SECONDS and self._call(
            self._probes(only_due=True), self._called_for_probe
        ):
            # If it does not come, its task has ended or moved. So may the next ones have.
            self._probe_called_at = now
            self._called_for_probe = min(2 * self._called_for_probe, _MOST_CALLED_FOR_ONE_PROBE)
        self._is_ticking = bool(self._groups)
        if self._is_ticking:
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _call(self, places: Iterator[_Place], count: int) -> int:
        now = time.monotonic()
        called = list(itertools.islice((place for place in places if place.until > now), count))
        for place in called:
            place.caller.is_called = True
            place.wake()
        return len(called)

    def _cleared(self) -> Iterator[_Place]:
        """Those that never failed, and whose service is up. The oldest come first."""
        while names := [n for n in self._groups if not (n[1] or self._health.is_down(n[0]))]:
            for name in names:
                yield self._take(name, next(iter(self._groups[name])))

    def _probes(self, *, only_due: bool) -> Iterator[_Place]:
        health, refused = self._health, set[str]()

        def may_probe(tenant: str, are_suspects: bool) -> bool:
            if tenant in refused or (only_due and not health.is_probe_due(has_failed=are_suspects)):
                return False
            if not health.is_down(tenant):
                return are_suspects
            # An untried call says more about the service than one that may itself be at fault.
            return not (are_suspects and (tenant, False) in self._groups)

        while names := [name for name in self._groups if may_probe(*name)]:
            for name in sorted(
                names, key=lambda n: health.is_down_for_all and health.refuses(n[0])
            ):
                if health.refuses(name[0]):
                    refused.add(name[0])
                yield self._take(name, self._choose(name))

    def _choose(self, name: tuple[str, bool]) -> Hashable:
        """Bad events come in runs, so the untried are sampled from all over the line."""
        group = self._groups[name]
        end = "oldest" if name[1] else next(self._ends)
        if end == "newest":
            return next(reversed(group))
        position = random.randrange(len(group)) if end == "any" else 0
        return next(itertools.islice(group, position, None))
