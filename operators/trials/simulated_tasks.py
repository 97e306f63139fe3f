"""The tasks of one simulation, in place of Redis: a key's queue, and children."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepline.agents import stored_tasks
from stepline.agents.driver import Driver, Output
from stepline.agents.relatives.peers import Peers
from stepline.schemas.errors import OwnershipLost
from stepline.schemas.support import clock
from stepline.schemas.wire import Event, task_ids
from stepline.schemas.wire.messages import Skip
from stepline.state.journal import Journal, codec
from stepline.state.journal.entries import Entry, FailedAttempt
from stepline.state.memory_store import MemoryStore
from stepline.state.runs import LONGEST_PAUSE_SECONDS, Run, Wait
from stepline.state.runs.waiting import Waiting
from stepline.state.store import UNFINISHED, Append, Claim, Ending, NewTask, Snapshot, StoredTask

IN_AN_OUTAGE = "a worker would pause here"


@dataclass
class Checkpoint:
    """All that a simulation has stored, and its clock."""

    task: StoredTask
    shared: dict[str, tuple[bytes | None, float]] = field(default_factory=dict)
    memory: bytes | None = None
    skipped_ms: int = 0
    # The tasks of later events, and children.
    others: list[StoredTask] = field(default_factory=list)
    # What has yet to come, by time: a record, or the name and data of a signal.
    to_come: list[tuple[int, Any]] = field(default_factory=list)


class SimulatedTask(MemoryStore):
    def __init__(self, task: StoredTask, tasks: "SimulatedTasks") -> None:
        super().__init__(task)
        self._tasks, self.shared = tasks, tasks.state.shared
        self.id = task.snapshot.task_id
        self.event = stored_tasks.stored_event(self.id, codec.decode(task.entries[0]))
        self.waits: list[Wait] = []

    @property
    def is_open(self) -> bool:
        return self.task.snapshot.status in UNFINISHED

    @property
    def timers(self) -> list[int]:
        """Nobody's answer is late in a simulation, so a request does not expire."""
        return [wait.until for wait in self.waits if wait.until and not wait.question]

    def now_ms(self) -> int:
        return self._tasks.now_ms()

    async def append(self, claim: Claim, new: Append) -> bool:
        await super().append(claim, new)
        if new.memory:
            self._tasks.state.memory = new.memory.value
        if self._tasks.on_entry(self, codec.decode(new.entry, new.index)):
            self.owner = None
            raise OwnershipLost
        return False

    async def recall(self, agent_id: str, key: bytes) -> bytes | None:
        is_own = agent_id == task_ids.split(self._tasks.first.id)[0]
        return self._tasks.state.memory if is_own else None

    async def close(self, claim: Claim, ending: Ending) -> None:
        self.owner, self.task.snapshot.status = None, ending.status
        self.task.signals.clear()

    async def status_of(self, task_id: str, asked_by: str) -> str:
        other = self._tasks.all.get(task_id)
        return other.task.snapshot.status if other else "running"


class SimulatedTasks(Peers):
    def __init__(self, state: Checkpoint, on_entry: Callable[[SimulatedTask, Entry], bool]) -> None:
        """`on_entry` returns True if the worker is to crash now."""
        self.state, self.on_entry = state, on_entry
        stored = (state.task, *state.others)
        self.all = {task.snapshot.task_id: SimulatedTask(task, self) for task in stored}
        self.first = next(iter(self.all.values()))

    def now_ms(self) -> int:
        return clock.now_ms() + self.state.skipped_ms

    @property
    def queue(self) -> list[SimulatedTask]:
        return [task for task in self.all.values() if task.is_open and task.event.queue_key]

    def next_to_run(self) -> SimulatedTask | None:
        queue, now = self.queue, self.now_ms()
        for task in self.all.values():
            wake = task.wake
            has_news = len(task.task.signals) > wake.signals_seen or (wake.listens and queue[1:])
            is_due = wake.after_ms == 0 or has_news or any(at <= now for at in task.timers)
            if task.is_open and is_due and task not in queue[1:]:
                return task
        return None

    async def newcomers(self, event: Event, most: int, passed: list[str]) -> dict[str, bytes]:
        later = [task for task in self.queue[1:] if task.id not in passed]
        return {task.id: task.task.entries[0] for task in later[:most]}

    async def end_joined(self, joined: list[tuple[Event, Skip]]) -> None:
        for event, skip in joined:
            if task := self.all.get(event.task_id):
                task.task.snapshot.status, task.task.snapshot.reason = "skipped", skip.reason

    async def look_at(self, task_id: str) -> StoredTask | None:
        return self.all[task_id].task if task_id in self.all else None

    async def start(
        self, task_id: str, new: NewTask, entries: list[bytes], generation: int
    ) -> None:
        if task_id not in self.all:
            self.state.others.append(StoredTask(Snapshot(task_id, generation=generation), entries))
            self.all[task_id] = SimulatedTask(self.state.others[-1], self)

    async def signal(self, task_id: str, name: str, payload: bytes) -> None:
        if (task := self.all.get(task_id)) and task.is_open:
            await task.signal(task_id, name, payload)


class _Waiting(Waiting):
    async def pause(self, seconds: float, reason: str, until: asyncio.Event | None = None) -> None:
        await self._activity.checkpoint()

    async def back_off(self, attempt: FailedAttempt) -> None:
        if attempt.retry_at - self._journal.now_ms() > LONGEST_PAUSE_SECONDS * 1000:
            await super().back_off(attempt)
        await self._activity.checkpoint()

    async def _park(self, waits: Sequence[Wait], seconds: float | None) -> None:
        for wait in (wait for wait in waits if wait.is_outage):
            wait.reason, wait.until = f"{IN_AN_OUTAGE}: {wait.reason}", wait.gives_up_at
            wait.once_parked = None
        await super()._park(waits, seconds)


class SimulatedDriver(Driver, Output):
    waiting = _Waiting
    peers: SimulatedTasks
    only_replays = False
    next_step: str | None = None

    def output(self, journal: Journal, event: Event) -> Output:
        return self

    async def parked(self, run: Run) -> None:
        self.peers.all[run.journal.claim.task_id].waits = run.waiting.parked
        self.next_step = run.first_new_step

    def running(self, run: Run, snapshot: Snapshot) -> contextlib.AbstractAsyncContextManager[None]:
        run.activity.handing_over = self.only_replays
        return contextlib.nullcontext()

    async def has_newer(self, event: Event) -> bool:
        return len(self.peers.queue) > 1
