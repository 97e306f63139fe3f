"""Fills an agent's slots with fetched records and woken tasks."""

import asyncio
import itertools
from collections import OrderedDict, deque
from collections.abc import Awaitable, Coroutine, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

from stepline.agents.driver import Place, Placed
from stepline.consumers.group.progress import Progress
from stepline.schemas.support import log, stack
from stepline.schemas.wire import Record
from stepline.schemas.wire.framing import without_schema

from .lanes import Lanes

_FIRST_RETRY_SECONDS = 0.05
_LAST_RETRY_SECONDS = 1.0


def has_its_place(_: Place) -> None:
    """Is given with a record that is offered again, when others may have followed it."""


class Work(Protocol):
    def handle(self, record: Record, placed: Placed) -> Awaitable[bool]:
        """True once the record's offset is safe to commit. If False, it is offered again."""

    def resume(self, task_id: str) -> Awaitable[None]: ...

    def tenant_of(self, record: Record) -> str | None: ...


@dataclass(slots=True)
class _Delivery:
    record: Record
    progress: Progress
    lane: Hashable
    tenant: str | None
    place: Place | None = None
    retry_seconds: float = _FIRST_RETRY_SECONDS


class Scheduler:
    def __init__(self, work: Work, slots: int) -> None:
        self._work = work
        self._slots = slots
        self._lanes: Lanes[_Delivery] = Lanes(attrgetter("tenant"))
        self._again: deque[_Delivery] = deque()
        self._woken: OrderedDict[str, None] = OrderedDict()
        self._active: set[asyncio.Task[None]] = set()
        self._crowded = False
        self._closed = False
        self._paused = False
        self._takes_records = True
        self._is_a_records_turn = False
        self.room = asyncio.Event()
        self.no_woken_left = asyncio.Event()

    def offer(self, record: Record, progress: Progress) -> None:
        delivery = _Delivery(
            record,
            progress,
            without_schema(record.key or b"") or object(),
            self._work.tenant_of(record),
        )
        progress.hold(record.size)
        self._lanes.add(delivery.lane, delivery)

    def start_offered(self, *, crowded: bool) -> None:
        """`crowded` says that a partition is paused, so busy keys should queue in Redis."""
        self._crowded = crowded
        self._fill()

    def wake(self, task_ids: Iterable[str]) -> None:
        for task_id in task_ids:
            # Redis keeps offering the rest, and other workers may get to them first.
            if len(self._woken) < 2 * self._slots:
                self._woken[task_id] = None
                self.no_woken_left.clear()
        self._fill()

    def call_back(self, task_id: str) -> None:
        """Wake a task that Redis does not offer yet."""
        self._woken[task_id] = None
        self.no_woken_left.clear()
        self._fill()

    def set_taking_records(self, takes_records: bool) -> None:
        """Woken tasks go on either way."""
        if takes_records != self._takes_records:
            self._takes_records = takes_records
            self._fill()

    def drop_waiting(self) -> None:
        """Forget the records that have not started. Whoever gets their partition reads them."""
        self._lanes.drop_waiting()

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._fill()

    def waiting_with(self, key: bytes) -> Iterator[Record]:
        """The key's records that have been fetched but not started, newest first."""
        return (delivery.record for delivery in reversed(self._lanes.waiting(without_schema(key))))

    def next_with(self, key: bytes) -> list[Record]:
        """The key's fetched records that can take their places now, oldest first."""
        return [delivery.record for delivery in self._lanes.next_in_line(without_schema(key))]

    def first_with(self, key: bytes, most: int) -> list[Record]:
        return [d.record for d in itertools.islice(self._lanes.waiting(without_schema(key)), most)]

    def finish_up_to(self, key: bytes, position: dict[str, Any]) -> None:
        """Count a key's fetched records as handled. The one before them must not be placed yet."""
        waiting = self._lanes.waiting(lane := without_schema(key))
        count = next((n for n, d in enumerate(waiting, 1) if d.record.position == position), 0)
        for delivery in (self._lanes.drop_first(lane) for _ in range(count)):
            delivery.progress.let_go(delivery.record.size)
            delivery.progress.finish(delivery.record.offset)
        self.room.set()

    def close(self) -> None:
        self._closed = True

    async def wait_idle(self, seconds: float) -> bool:
        if self._active:
            await asyncio.wait(self._active, timeout=seconds)
        return not self._active

    def abort(self) -> None:
        for task in self._active:
            task.cancel()

    def _fill(self) -> None:
        while (
            len(self._active) < self._slots
            and not (self._closed or self._paused)
            and (job := self._next_job())
        ):
            task = asyncio.create_task(job)
            self._active.add(task)
            task.add_done_callback(self._free_slot)

    def _free_slot(self, task: asyncio.Task[None]) -> None:
        self._active.discard(task)
        self._fill()

    def _next_job(self) -> Coroutine[Any, Any, None] | None:
        if self._again:
            return self._deliver(self._again.popleft())
        # In turns, so that neither a flood of timers nor one of records keeps the other out.
        self._is_a_records_turn = not self._is_a_records_turn
        if self._is_a_records_turn:
            return self._next_record() or self._next_woken()
        return self._next_woken() or self._next_record()

    def _next_record(self) -> Coroutine[Any, Any, None] | None:
        delivery = self._lanes.take(overflow=self._crowded) if self._takes_records else None
        return self._deliver(delivery) if delivery else None

    def _next_woken(self) -> Coroutine[Any, Any, None] | None:
        if not self._woken:
            return None
        task_id, _ = self._woken.popitem(last=False)
        if not self._woken:
            self.no_woken_left.set()
        return self._resume(task_id)

    async def _resume(self, task_id: str) -> None:
        try:
            await self._work.resume(task_id)
        except Exception as error:
            log.error("cannot resume", task_id=task_id, stack=stack(error))
            await asyncio.sleep(_LAST_RETRY_SECONDS)

    async def _deliver(self, delivery: _Delivery) -> None:
        record, progress = delivery.record, delivery.progress
        progress.let_go(record.size)
        if not progress.full:
            self.room.set()
        placed = has_its_place if delivery.place else partial(self._place, delivery)
        try:
            safe = not progress.revoked and await self._work.handle(record, placed)
        except Exception as error:
            log.error("cannot handle", **record.position, stack=stack(error))
            safe = False
        if safe:
            progress.finish(record.offset)
        if safe or progress.revoked:
            self._place(delivery)
            # After a rebalance, the key's next record is this one again.
            has_run = bool(delivery.place and delivery.place.starts_work) and not progress.revoked
            self._lanes.ended(delivery.lane, has_run=has_run)
        else:
            progress.hold(record.size)
            asyncio.get_running_loop().call_later(delivery.retry_seconds, self._retry, delivery)
            delivery.retry_seconds = min(2 * delivery.retry_seconds, _LAST_RETRY_SECONDS)

    def _place(self, delivery: _Delivery, place: Place = Place.NOT_NEEDED) -> None:
        if not delivery.place:
            delivery.place = place
            self._lanes.placed(delivery.lane, queued=place.is_queued)
            if self._crowded:
                self._fill()

    def _retry(self, delivery: _Delivery) -> None:
        self._again.append(delivery)
        self._fill()
