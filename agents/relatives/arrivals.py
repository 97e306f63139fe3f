"""Takes later events of a task's key into its journal.

Each event is first a task of its own, in the key's queue. The head of the queue journals it, and
ends that task as `joined` before it lets go of the key. Only the next in line can join, so order
holds.
"""

import asyncio
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from stepline.agents import stored_tasks
from stepline.agents.memory import TaskMemory
from stepline.schemas.definitions import Agent
from stepline.schemas.errors import StepFailed
from stepline.schemas.support import clock
from stepline.schemas.wire import Event
from stepline.schemas.wire.messages import Position, Skip
from stepline.schemas.wire.records import bytes_to_json
from stepline.state.journal import Journal, codec
from stepline.state.journal.entries import (
    STALE,
    Abandoned,
    Created,
    Entry,
    Failure,
    Joined,
    Json,
    Timer,
)
from stepline.state.runs import Run, Wait

from .peers import Peers

BURST = "/burst"
_LONGEST_BURST_IN_QUIET_TIMES = 10
_AT_ONCE = 0
# Stands for an event that cannot be opened. Like another user's, it gets a turn of its own.
_STRANGERS = Created(id="", version="", record={"timestamp": 0}, identity={"user": ""})


@dataclass
class Arrivals:
    _agent: Agent
    _run: Run
    _event: Event
    _peers: Peers
    _memory: TaskMemory | None

    def __post_init__(self) -> None:
        self._journal = self._run.journal
        self._taking = asyncio.Lock()
        # Whether newer events have been taken in, and the model has had no turn since.
        self.has_unread = False

    async def gather_burst(self) -> None:
        for number in itertools.count(1):
            path = f"{BURST}{number}"
            if not (self._journal.get(path) or self._may_begin(path)):
                return
            await self._run.step(path, Joined, partial(self._more_of_burst, path))
            if not await self.take_in(path):
                return

    def _may_begin(self, path: str) -> bool:
        if self._journal.is_rerun:
            return any(entry.path == path for entry in self._first_time())
        # A task that began before a deploy added the setting is seen through.
        has_begun = any(entry.root for entry in self._journal)
        return bool(self._agent.debounce_seconds and self._event.queue_key and not has_begun)

    async def _more_of_burst(self, path: str) -> Entry:
        if self._journal.is_rerun:
            return await self._repeat(path, next(e for e in self._first_time() if e.path == path))
        agent, first = self._agent, self._journal.history[0].at
        quiet = agent.debounce_seconds or 0
        longest = agent.debounce_max_seconds or quiet * _LONGEST_BURST_IN_QUIET_TIMES
        times = [first, *(e["at"] for entry in self._journal.all(Joined) for e in entry.events)]
        if (room := agent.debounce_max_events - len(times)) <= 0:
            return await self._run.record(Joined(path=path, events=[]))
        until = int(min(max(times) + quiet * 1000, first + longest * 1000))
        return await self._take(path, room, until, "waiting for its key to be quiet")

    async def next_event(self, path: str, seconds: float | None) -> Entry:
        """The work of a step that journals the next event, or that none came."""
        if not self._event.queue_key:
            whose = "A child" if self._event.delegation else "An event without a key"
            raise StepFailed(f"{whose} has no next event to wait for.", cause="no_key")
        if self._journal.is_rerun:
            return await self._repeat(path, self._next_of_first_time())
        until = None if seconds is None else _AT_ONCE
        if seconds is not None and seconds > 0:
            until = await self._run.waiting.deadline(f"{path}/timer", seconds)
        return await self._take(path, 1, until, "waiting for the next event of its key")

    async def newer_events(self, path: str) -> Entry:
        """The work of a step that journals the events which have stopped a write."""
        if self._journal.is_rerun:
            return await self._repeat(path, self._next_of_first_time())
        return await self._take(path, self._agent.debounce_max_events, _AT_ONCE, "")

    async def give_back(self, path: str) -> None:
        """The event of a cancelled wait is still in the key's queue, and keeps its place there."""
        entry = self._journal.find(path, Joined)
        is_unsettled = any(taken is entry for taken, _ in _since_last_wait(self._journal))
        if entry and (is_unsettled or entry.is_repeat) and not self._journal.is_abandoned(path):
            task_ids = [later["task_id"] for later in entry.events]
            self._event.joined = [e for e in self._event.joined if e.task_id not in task_ids]
            await self._run.abandon(path, self._taking)

    async def has_newer(self) -> bool:
        if self.has_unread:
            return True
        if self._journal.is_rerun:
            return bool((recorded := self._next_of_first_time()) and recorded.stopped_a_write)
        async with self._taking:
            queued = await self._newcomers(1) if self._event.queue_key else []
        self._run.waiting.listens |= bool(self._event.queue_key and not queued)
        return any(map(self._is_of_same_user, queued))

    async def take_in(self, path: str) -> list[Event]:
        """Call on every run, after the step at `path`. Rules and the memory then see its events."""
        entry, terms = self._journal.find(path, Joined), self._agent.memory
        is_kept = not self._journal.is_abandoned(path)
        events = list(map(stored_tasks.joined_event, entry.events)) if entry and is_kept else []
        self._event.joined += events
        if events and self._memory and terms and terms.each_event:
            await self._memory.count_in(f"{path}/memory", events)
        elif self._memory and self._journal.get(f"{path}/memory"):  # A deploy removed the rules.
            await self._memory.count_in(f"{path}/memory", [])
        return events

    async def _take(self, path: str, most: int, until: int | None, reason: str) -> Entry:
        journal, run = self._journal, self._run
        timer = journal.find(f"{path}/timer", Timer)

        def may_join(later: Json) -> bool:
            came_at = min(later["at"], later["record"]["timestamp"])
            return self._is_of_same_user(later) and not (timer and came_at > timer.until)

        # Read before the queue is, so that nothing can arrive between the look and the verdict.
        until = until and max(until, self._peers.caught_up_at)
        is_over = until is not None and journal.now_ms() >= until
        async with self._taking:
            while True:
                queued = await self._newcomers(most)
                own = list(itertools.takewhile(may_join, queued))
                new = [later["task_id"] for later in own]
                if not own or await self._peers.reserve(journal.claim, self._unsettled(), new):
                    break
            if queued or is_over:
                entry = Joined(path=path, events=own)
                if own and self._has_stopped_a_write():
                    entry.stopped_a_write = True
                return await run.record(entry)
        run.waiting.listens = True
        await run.waiting.park(Wait(reason, until))

    async def _newcomers(self, most: int) -> list[Json]:
        found = await self._peers.newcomers(self._event, most, self._unsettled())
        firsts = {
            task_id: codec.decode(raw) if raw else _STRANGERS for task_id, raw in found.items()
        }
        return [first.given() | {"task_id": t, "at": first.at} for t, first in firsts.items()]

    def _unsettled(self) -> list[str]:
        return [later["task_id"] for _, later in _since_last_wait(self._journal)]

    def _is_of_same_user(self, later: Json) -> bool:
        own, other = self._event.identity, later.get("identity", {})
        return (own.user, own.tenant) == (other.get("user"), other.get("tenant"))

    def _has_stopped_a_write(self) -> bool:
        recent = itertools.takewhile(
            lambda entry: not isinstance(entry, Joined), reversed(self._journal.history)
        )
        return any(isinstance(entry, Failure) and entry.cause == STALE for entry in recent)

    def _first_time(self) -> list[Joined]:
        return [entry for entry in kept(self._journal.before_replay) if not entry.is_repeat]

    def _next_of_first_time(self) -> Joined | None:
        """By their order, since a model may take other turns than it did."""
        then, now = (
            [entry for entry in entries if not entry.path.startswith(BURST)]
            for entries in (self._first_time(), kept(self._journal))
        )
        return then[len(now)] if len(now) < len(then) else None

    async def _repeat(self, path: str, recorded: Joined | None) -> Entry:
        events = recorded.events if recorded else []
        return await self._run.record(Joined(path=path, events=events, is_repeat=True))


def kept(entries: Iterable[Entry]) -> list[Joined]:
    """Those that took events, less those that gave them back."""
    listed = list(entries)
    given_back = {entry.parent for entry in listed if isinstance(entry, Abandoned)}
    return [e for e in listed if isinstance(e, Joined) and e.path not in given_back]


def _since_last_wait(journal: Journal) -> list[tuple[Joined, Json]]:
    entries = journal.since_published(len(journal.history)) if journal.has_relatives else []
    taken = (entry for entry in kept(entries) if not entry.is_repeat)
    return [(entry, later) for entry in taken for later in entry.events]


def unsettled(journal: Journal, agent: str) -> list[tuple[Event, Skip]]:
    """The events whose own tasks may not have been ended yet. A repeat gives the same bytes."""
    task_id, found = journal.claim.task_id, []
    for entry, later in _since_last_wait(journal):
        event = stored_tasks.joined_event(later)
        skip = Skip(
            task_id=event.task_id,
            generation=1,
            agent=agent,
            event_id=event.id,
            key=bytes_to_json(event.record.key),
            position=Position(**event.record.position),
            trace_id=event.trace_id,
            cause="joined",
            joined_task_id=task_id,
            reason=f"It joined the task {task_id}.",
            finished_at=clock.to_text(entry.at),
        )
        found.append((event, skip))
    return found


def ids_in(journal: Journal) -> list[str]:
    return [later["id"] for entry in kept(journal) for later in entry.events]
