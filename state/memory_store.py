"""The store in one process's memory, for `stepline try`, shadow runs and users' tests."""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

from stepline.schemas.errors import OwnershipLost
from stepline.schemas.support import clock
from stepline.schemas.wire import task_ids
from stepline.state.redis.meters import Meters
from stepline.state.store import (
    CANCEL,
    UNFINISHED,
    Claim,
    Denied,
    Ending,
    Location,
    MemoryWrite,
    NewTask,
    Snapshot,
    StoredTask,
    Sweep,
    Wake,
)


@dataclass
class _Task(StoredTask):
    fingerprint: str = ""
    gate: tuple[str, bytes] | None = None
    claim: Claim | None = None
    wakes_at: int | None = None
    alone: bool = False
    stepped_out: bool = False
    expires_at: int | None = None
    journal_expires_at: int | None = None


class MemoryStore:
    meters: Meters | None = None
    drift = None

    def __init__(self, now: Callable[[], int] = clock.now_ms) -> None:
        self._now = now
        self._tasks: dict[str, _Task] = {}
        self._queues: defaultdict[tuple[str, bytes], list[_Task]] = defaultdict(list)
        self._leases: dict[str, int] = {}
        self._shared: dict[str, tuple[bytes, int | None]] = {}

    def _passed(self, moment: int | None) -> bool:
        return moment is not None and moment <= self._now()

    def _find(self, task_id: str) -> _Task | None:
        task = self._tasks.get(task_id)
        if task and self._passed(task.journal_expires_at):
            task.entries = []
        return None if task is None or self._passed(task.expires_at) else task

    def _owned(self, claim: Claim) -> _Task:
        task = self._find(claim.task_id)
        if task is None or task.claim != claim:
            raise OwnershipLost
        return task

    def _set_status(self, task: _Task, status: str, claim: Claim | None = None) -> None:
        task.snapshot.status, task.snapshot.updated = status, self._now()
        task.snapshot.owner = claim.worker if claim else ""
        task.claim, task.alone = claim, False
        task.wakes_at = self._now() if status == "ready" else None

    def _join_queue(self, task: _Task) -> bool:
        task.stepped_out = False
        if task.gate:
            self._queues[task.gate].append(task)
            if len(self._queues[task.gate]) > 1:
                self._set_status(task, "queued")
                return False
        return True

    def _leave_queue(self, task: _Task) -> str | None:
        queue = self._queues[task.gate] if task.gate else []
        was_head = bool(queue) and queue[0] is task
        queue[:] = [other for other in queue if other is not task]
        task.stepped_out = True
        if not (was_head and queue):
            return None
        self._set_status(queue[0], "ready")
        return queue[0].snapshot.task_id

    def _create(self, task_id: str, new: NewTask) -> _Task | None:
        gate = (task_ids.split(task_id)[0], new.key) if new.key else None
        if gate and len(self._queues[gate]) > new.max_queue:
            return None
        key = (new.key or b"").decode(errors="backslashreplace")
        snapshot = Snapshot(task_id, event_id=new.event_id, key=key, created=self._now())
        task = _Task(snapshot, [new.first_entry], fingerprint=new.fingerprint, gate=gate)
        self._tasks[task_id] = task
        if self._join_queue(task):
            self._set_status(task, "ready")
        return task

    async def claim(
        self, claim: Claim, stalls_after_ms: int, new: NewTask | None = None
    ) -> StoredTask | Denied:
        task = self._find(claim.task_id) or (self._create(claim.task_id, new) if new else None)
        if task is None:
            return Denied.FULL if new else Denied.GONE
        if new and new.fingerprint != task.fingerprint:
            return Denied.CONFLICT
        if task.snapshot.status not in UNFINISHED:
            return Denied.FINISHED
        if task.claim and task.claim != claim:
            return Denied.BUSY
        if not task.claim and not self._passed(task.wakes_at):
            return Denied.PARKED
        if task.stepped_out and CANCEL not in task.signals and not self._join_queue(task):
            return Denied.PARKED
        self._set_status(task, "running", claim)
        task.snapshot.reason, task.snapshot.stalls_after = "", stalls_after_ms
        self._leases[claim.worker] = self._now() + claim.lease_ms
        return deepcopy(task)

    async def append(
        self,
        claim: Claim,
        index: int,
        entry: bytes,
        step: str,
        usage: str,
        replicas: int = 0,
        memory: MemoryWrite | None = None,
    ) -> bool:
        task = self._owned(claim)
        if len(task.entries) < index:
            raise OwnershipLost
        if len(task.entries) == index:
            task.entries.append(entry)
            if memory:
                name = f"memory:{task_ids.split(claim.task_id)[0]}:{memory.key.hex()}"
                self._shared[name] = (memory.value, self._now() + memory.keep_ms)
        snapshot = task.snapshot
        snapshot.updated, snapshot.usage = self._now(), usage
        if step:
            snapshot.step, snapshot.reason, snapshot.crashes, snapshot.strikes = step, "", 0, 0
            task.alone = False
        return CANCEL in task.signals

    async def explain(
        self, claim: Claim, reason: str, *, alone: bool = False, requests: bytes = b""
    ) -> bool:
        task = self._owned(claim)
        task.snapshot.reason, task.snapshot.requests, task.alone = reason, requests.decode(), alone
        return CANCEL in task.signals

    async def release(self, claim: Claim, wake: Wake) -> str | None:
        task = self._find(claim.task_id)
        if task is None or task.claim != claim:
            return None
        task.snapshot.reason = wake.reason
        if wake.after_ms == 0 or len(task.signals) > wake.signals_seen:
            self._set_status(task, "ready")
            return None
        self._set_status(task, "waiting")
        task.snapshot.crashes = task.snapshot.strikes = 0
        task.wakes_at = None if wake.after_ms is None else self._now() + wake.after_ms
        return None if wake.hold_key else self._leave_queue(task)

    async def close(self, claim: Claim, ending: Ending) -> str | None:
        task = self._find(claim.task_id)
        if task is None or task.claim != claim:
            return None
        self._set_status(task, ending.status)
        task.snapshot.reason, task.snapshot.requests, task.signals = ending.reason, "", {}
        task.expires_at = self._now() + ending.deduplicate_ms
        task.journal_expires_at = self._now() + ending.keep_journal_ms
        return self._leave_queue(task)

    async def sweep(
        self, agent_id: str, worker: str, lease_ms: int, *, lapsed_before: int, limit: int
    ) -> Sweep:
        self._leases[worker] = self._now() + lease_ms
        found = Sweep(self._now(), [], [])
        for task_id, task in self._tasks.items():
            if task_ids.split(task_id)[0] != agent_id:
                continue
            if task.claim and task.claim.worker == worker:
                found.held.append(task.claim)
            elif task.claim and self._leases[task.claim.worker] <= lapsed_before:
                task.snapshot.takeovers += 1
                task.snapshot.crashes += 1
                task.snapshot.strikes += task.alone
                self._set_status(task, "ready")
            if self._passed(task.wakes_at):
                found.due.append(task_id)
        found.due = sorted(found.due, key=lambda due: self._tasks[due].wakes_at or 0)[:limit]
        return found

    async def signal(self, task_id: str, name: str, payload: bytes) -> bytes | None:
        task = self._find(task_id)
        if task is None or task.snapshot.status not in UNFINISHED:
            return None
        if task.snapshot.status == "queued" and name == CANCEL:
            self._leave_queue(task)
            self._set_status(task, "ready")
        elif task.snapshot.status == "waiting":
            self._set_status(task, "ready")
        return task.signals.setdefault(name, payload)

    async def attest(self, claim: Claim, entries: int) -> None: ...

    async def recall(self, agent_id: str, key: bytes) -> bytes | None:
        return await self.get(f"memory:{agent_id}:{key.hex()}")

    async def read(self, task_id: str, *, last_entry: int = -1) -> StoredTask | None:
        if task := deepcopy(self._find(task_id)):
            task.entries = task.entries[: last_entry + 1 or None]
        return task

    async def locate(self, task_id: str) -> Location:
        task = self._tasks[task_id]
        queue = [other.snapshot.task_id for other in self._queues[task.gate]] if task.gate else []
        lease_ends = self._leases[task.claim.worker] if task.claim else None
        return Location(self._now(), lease_ends, task.wakes_at, queue)

    async def get(self, name: str) -> bytes | None:
        value, expires_at = self._shared.get(name, (None, None))
        return None if self._passed(expires_at) else value or None

    async def swap(
        self, name: str, old: bytes | None, new: bytes | None, keep_ms: int = 0, replicas: int = 0
    ) -> bytes | None:
        if await self.get(name) in (old, new):
            self._shared[name] = (new or b"", self._now() + keep_ms if keep_ms else None)
        return await self.get(name)
