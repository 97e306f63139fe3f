"""The store for one task in this process's memory: for `stepline try`, shadow runs and tests."""

from dataclasses import replace

from stepline.schemas.errors import OwnershipLost
from stepline.schemas.support import clock

from .redis.meters import Meters
from .store import Append, Claim, Ending, NewTask, StoredTask, Wake
from .vault.seals import UNSEALED, Seal


class MemoryStore:
    """Nobody competes for its task, so every claim succeeds."""

    drift = None

    def __init__(self, task: StoredTask, meters: Meters | None = None) -> None:
        self.task = task
        self.meters = meters
        self.owner: Claim | None = None
        self.wake = Wake(0, "", 0)
        self.memory: bytes | None = None
        self.shared: dict[str, tuple[bytes | None, float]] = {}

    def now_ms(self) -> int:
        return clock.now_ms()

    async def claim(
        self, claim: Claim, stalls_after_ms: int, new: NewTask | None = None
    ) -> StoredTask:
        self.owner, task = claim, self.task
        return StoredTask(replace(task.snapshot), list(task.entries), dict(task.signals))

    async def append(self, claim: Claim, new: Append) -> bool:
        await self.attest(claim, new.index)
        self.task.entries.append(new.entry)
        self.memory = new.memory.value if new.memory else self.memory
        return False

    async def attest(self, claim: Claim, entries: int) -> None:
        if claim != self.owner:
            raise OwnershipLost

    async def check_guards(self) -> None:
        pass

    async def explain(self, claim: Claim, reason: str, **_: object) -> bool:
        return False

    async def release(self, claim: Claim, wake: Wake) -> None:
        self.owner, self.wake = None, wake

    async def close(self, claim: Claim, ending: Ending) -> None:
        self.owner = None

    async def signal(self, task_id: str, name: str, payload: bytes) -> bytes:
        return self.task.signals.setdefault(name, payload)

    async def recall(self, agent_id: str, key: bytes) -> bytes | None:
        return self.memory

    async def status_of(self, task_id: str, asked_by: str) -> str:
        return "running"

    async def get(self, name: str) -> bytes | None:
        value, expires_at = self.shared.get(name, (None, 0))
        return value if self.now_ms() < expires_at else None

    async def swap(
        self,
        name: str,
        old: bytes | None,
        new: bytes | None,
        keep_ms: int = 0,
        replicas: int | None = None,
        seal: Seal = UNSEALED,
    ) -> bytes | None:
        if await self.get(name) in (old, new):
            self.shared[name] = (new, self.now_ms() + (keep_ms or float("inf")))
        return await self.get(name)

    async def note_shared(self, task_id: str, seal: Seal, name: str, keep_ms: int) -> None:
        pass
