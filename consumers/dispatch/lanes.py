"""Decides which fetched record may start: in order within a key, side by side across keys.

Redis is the authority on key order, and keeps tasks in the order in which they reach it. So a
record is never offered before its predecessor has its place there. Usually it also waits here
until that one has ended, which leaves it on Kafka, uncommitted, where it is safest.

Tenants take turns, and so do the keys of a tenant. Only a record that runs uses its key's turn up.
A rebalance has finished records read again. If those counted, the oldest unfinished record could
be the last to start after every rebalance, and its partition's offset would never move.
"""

import bisect
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")

# A key with this many records waiting is what keeps other keys out of its partition's buffer.
HOT_RECORDS = 50


@dataclass(slots=True)
class _Lane(Generic[T]):
    waiting: deque[T] = field(default_factory=deque)
    # For each of those, the ticket that it drew on arrival.
    tickets: deque[int] = field(default_factory=deque)
    started: int = 0
    placing: bool = False
    # Whether its last record only joined the key's queue in Redis, as the next probably will.
    queues: bool = False

    def pop(self) -> T:
        self.tickets.popleft()
        return self.waiting.popleft()


class _Turns(Generic[T]):
    """Lanes by the tenant of their next item, and then by ticket."""

    def __init__(self, tenant_of: Callable[[T], Hashable]) -> None:
        self._tenant_of = tenant_of
        self._tenants: OrderedDict[Hashable, list[tuple[int, Hashable]]] = OrderedDict()
        self._filed: dict[Hashable, tuple[Hashable, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._filed)

    def add(self, key: Hashable, lane: _Lane[T], ticket: int) -> None:
        if key not in self._filed:
            tenant = self._tenant_of(lane.waiting[0])
            self._filed[key] = (tenant, ticket)
            bisect.insort(self._tenants.setdefault(tenant, []), (ticket, key))

    def discard(self, key: Hashable) -> None:
        if key in self._filed:
            tenant, ticket = self._filed.pop(key)
            line = self._tenants[tenant]
            del line[bisect.bisect_left(line, (ticket,))]
            if not line:
                del self._tenants[tenant]

    def take(self) -> Hashable:
        tenant, line = next(iter(self._tenants.items()))
        self._tenants.move_to_end(tenant)
        self.discard(key := line[0][1])
        return key


class Lanes(Generic[T]):
    def __init__(self, tenant_of: Callable[[T], Hashable] = lambda _: None) -> None:
        self._lanes: dict[Hashable, _Lane[T]] = {}
        self._idle, self._occupied = _Turns(tenant_of), _Turns(tenant_of)
        # Each of these is also idle or occupied.
        self._hot = _Turns(tenant_of)
        self._tickets = itertools.count()

    def add(self, key: Hashable, item: T) -> None:
        lane = self._lanes.get(key) or self._lanes.setdefault(key, _Lane())
        lane.waiting.append(item)
        lane.tickets.append(next(self._tickets))
        self._file(key, lane)

    def take(self, *, overflow: bool) -> T | None:
        """With `overflow`, also take from behind a running task, to be queued in Redis."""
        source = (self._hot or self._idle or self._occupied) if overflow else self._idle
        if not source:
            return None
        lane = self._lanes[key := source.take()]
        lane.started += 1
        lane.placing = True
        self._file(key, lane)
        return lane.pop()

    def placed(self, key: Hashable, *, queued: bool) -> None:
        """The item last taken from this lane has its place in Redis, or needs none."""
        lane = self._lanes[key]
        lane.placing, lane.queues = False, queued
        self._file(key, lane)

    def ended(self, key: Hashable, *, has_run: bool = True) -> None:
        lane = self._lanes[key]
        lane.started -= 1
        self._file(key, lane, keeps_turn=not has_run)

    def waiting(self, key: Hashable) -> deque[T]:
        return self._lanes[key].waiting if key in self._lanes else deque()

    def next_in_line(self, key: Hashable) -> deque[T]:
        """None may pass an item that is still on its way to its place."""
        return deque() if key in self._lanes and self._lanes[key].placing else self.waiting(key)

    def drop_first(self, key: Hashable) -> T:
        """Only while the item before it is on its way to its place."""
        return self._lanes[key].pop()

    def drop_waiting(self) -> None:
        for key, lane in list(self._lanes.items()):
            lane.waiting.clear()
            lane.tickets.clear()
            self._file(key, lane)

    def _file(self, key: Hashable, lane: _Lane[T], *, keeps_turn: bool = False) -> None:
        ticket = lane.tickets[0] if keeps_turn and lane.tickets else next(self._tickets)
        # Going first is fair only for a record that gives its slot back at once.
        if len(lane.waiting) >= HOT_RECORDS and (lane.started or lane.queues) and not lane.placing:
            self._hot.add(key, lane, ticket)
        else:
            self._hot.discard(key)
        if not lane.waiting or lane.placing:
            self._idle.discard(key)
            self._occupied.discard(key)
            if not lane.started:
                del self._lanes[key]
        elif lane.started:
            self._occupied.add(key, lane, ticket)
        else:
            self._occupied.discard(key)
            self._idle.add(key, lane, ticket)
