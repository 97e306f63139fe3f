"""Finds the events that follow one which is skipped: in its key's queue, or still in the worker."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from stepline.agents import stored_tasks
from stepline.agents.driver import Place, Placed
from stepline.agents.program import Program
from stepline.consumers.group.rewinds import Rewinds
from stepline.schemas.errors import BadEvent, Unavailable, UnusableJournal
from stepline.schemas.wire import Event
from stepline.state.journal import codec
from stepline.state.redis.store import RedisStore

from .scheduler import Scheduler, has_its_place


class Followers:
    def __init__(
        self, program: Program, store: RedisStore, scheduler: Scheduler, rewinds: Rewinds
    ) -> None:
        agent = program.agent
        self._may_skip = bool(agent.latest_only or agent.max_age_seconds or agent.memory)
        self._intake, self._store = program.intake, store
        self._scheduler, self._rewinds = scheduler, rewinds
        # By task, the call that lets its key's next record go to Redis.
        self._held_back: dict[str, Callable[[], None]] = {}
        # Those of them whose followers are records that have not left the worker.
        self._have_fetched: set[str] = set()

    def holding_back(self, event: Event, placed: Placed) -> Placed:
        """The key's next records stay in the worker until it is known if this one is skipped."""
        if not (self._may_skip and event.record.key) or placed is has_its_place:
            return placed

        def later(place: Place) -> None:
            if place.is_queued:
                placed(place)
            else:
                self._held_back[event.task_id] = partial(placed, place)

        return later

    def let_go(self, event: Event) -> None:
        self._have_fetched.discard(event.task_id)
        if placed := self._held_back.pop(event.task_id, None):
            placed()

    async def of(self, event: Event, most: int) -> list[Event]:
        if not event.record.key:
            return []
        store, found = self._store, []
        queued, where = await asyncio.gather(
            store.newcomers(event.task_id, most, []), store.locate(event.task_id)
        )
        with contextlib.suppress(UnusableJournal):
            # Up to a task that has begun, which may yet change the memory.
            for task_id in itertools.takewhile(queued.__contains__, where.key_queue[1:]):
                found.append(stored_tasks.stored_event(task_id, codec.decode(queued[task_id])))
        if len(where.key_queue) == 1 and event.task_id in self._held_back:
            found = await self._fetched(event, most)
            self._have_fetched.add(event.task_id)
        # The memory notes which users have changed it.
        return list(itertools.takewhile(lambda e: e.identity.user == event.identity.user, found))

    async def _fetched(self, event: Event, most: int) -> list[Event]:
        found: dict[str, Event] = {}
        with contextlib.suppress(BadEvent, Unavailable):
            for record in self._scheduler.first_with(event.record.key_on_kafka or b"", most):
                if self._rewinds.was_read(record):
                    break
                if later := await self._intake.load(record):
                    if later.record.key != event.record.key or later.task_id in found:
                        break
                    if await self._store.vault.covers(later.subject, record):
                        break
                    found[later.task_id] = later
        known = await asyncio.gather(*map(self._store.status, found))
        return list(found.values())[: next((n for n, own in enumerate(known) if own), None)]

    def finish(self, event: Event, last_position: dict[str, Any]) -> None:
        """Their tasks have ended, so those that are still in the worker need no turn."""
        if event.task_id in self._have_fetched:
            self._scheduler.finish_up_to(event.record.key_on_kafka or b"", last_position)
