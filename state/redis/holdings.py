"""Finds what Redis holds of one subject, without looking at anyone else's."""

from enum import StrEnum
from typing import NamedTuple

from stepline.schemas.support import clock
from stepline.schemas.wire import task_ids
from stepline.state.store import CANCEL

from .buckets import Buckets

# Longer than any process goes on with what it knew before an erasure.
_FENCE_MS = 86_400_000


class Kind(StrEnum):
    TASK = "t"  # By its hash.
    MEMORY = "m"  # By its key.
    SHARED = "v"  # By its name and, after a space, the task that wrote it.
    CHANGES = "c"  # By the ID of the shadow run that lists some.


class Holding(NamedTuple):
    agent_id: str
    bucket: str
    life: int
    kind: Kind
    name: bytes

    @property
    def task_id(self) -> str:
        return f"{self.agent_id}-{self.bucket}-{self.name.decode()}"


class Holdings:
    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets

    async def note(self, task_id: str, label: str, kind: Kind, name: str, keep_ms: int) -> None:
        place = task_ids.split(task_id)[:2]
        await self._buckets.run("note_holding", *place, label, f"{kind}:{name}", keep_ms)

    async def of(self, agent_id: str, subject: str) -> list[Holding]:
        replies = await self._buckets.command_all(
            "ZRANGEBYSCORE", agent_id, f"u:{subject}", clock.now_ms(), "+inf"
        )
        return [
            Holding(agent_id, bucket, int(life), Kind(kind.decode()), name)
            for bucket, members in replies.items()
            for life, kind, name in (member.split(b":", 2) for member in members)
        ]

    async def fence(self, agent_id: str, subject: str, erased_at: int) -> None:
        """From now on, only a process that knows of the erasure can store a task of the subject."""
        await self._buckets.command_all(
            "SET", agent_id, f"erased:{subject}", erased_at, "PX", _FENCE_MS
        )

    async def drop(self, subject: str, holding: Holding) -> None:
        member = b"%d:%b:%b" % (holding.life, holding.kind.encode(), holding.name)
        await self._buckets.command("ZREM", *holding[:2], f"u:{subject}", member)

    async def interrupt(self, task_id: str) -> None:
        """Its worker stops after the calls in flight. It cannot end an erased task itself."""
        await self._buckets.on_task("signal", task_id, CANCEL, b"{}")

    async def seize(self, task_id: str, token: str) -> bool:
        """False if the task has ended."""
        return bool(await self._buckets.on_task("seize", task_id, token))

    async def forget(self, task_id: str) -> None:
        await self._buckets.on_task("forget", task_id)
