"""What Redis holds of one subject."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from stepline.operators.servers import Servers
from stepline.producers.kafka import topics
from stepline.schemas.errors import SteplineError
from stepline.schemas.settings import KafkaNames
from stepline.schemas.support.iterables import batched
from stepline.schemas.wire import subjects
from stepline.state.redis import sealing
from stepline.state.redis.holdings import Holding, Kind
from stepline.state.store import UNFINISHED
from stepline.state.vault import seals

T = TypeVar("T")
R = TypeVar("R")
_AT_ONCE = 200


async def each(work: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    results: list[R] = []
    for batch in batched(items, _AT_ONCE):
        results += await asyncio.gather(*map(work, batch))
    return results


@dataclass(frozen=True)
class Subject:
    user: str | None
    key: bytes | None

    @classmethod
    def named(cls, user: str | int | None, key: str | int | bytes | None) -> "Subject":
        if (user in (None, "")) == (key in (None, "", b"")):
            raise SteplineError("Name either a user or a key.")
        if user in (None, ""):
            return cls(None, key if isinstance(key, bytes) else _encoded(str(key)))
        return cls(_encoded(str(user)).decode(errors="replace"), None)

    @property
    def id(self) -> str:
        return subjects.of(self.user, self.key)


def _encoded(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeError:
        raise SteplineError("The user or key is not valid text.") from None


async def agents_if_intact(servers: Servers) -> dict[str, dict[str, Any]]:
    """A Redis that has lost data does not know all that there is. Also needs the master key."""
    store, agents, reader = servers.store, await servers.agents(), await servers.reader()
    if not agents:
        raise SteplineError(
            "No agent has run here. Check STEPLINE_REDIS and STEPLINE_NAMESPACE. If Redis was "
            "emptied, start a worker, which rebuilds it."
        )
    for agent_id, facts in agents.items():
        committed = await topics.group_offsets(reader.admin, facts["kafka"]["group"])
        watermarks = (at.metadata or "" for at in committed.values())
        if not await store.loss_detector(agent_id, "operator").is_intact(watermarks):
            raise SteplineError(
                f"Redis has lost data of the agent '{facts['name']}'. Try again once a worker, or "
                f"`stepline replay {facts.get('app', 'APP')} --mode recover`, has rebuilt it."
            )
    await store.vault.refresh(now=True)
    await store.vault.seal_for(subjects.NOBODY)
    return agents


def names_of(servers: Servers, agent_id: str, facts: dict[str, Any]) -> KafkaNames:
    return KafkaNames.of(servers.store.vault.namespace, facts["name"], agent_id)


@dataclass
class Inventory:
    holdings: list[Holding] = field(default_factory=list)
    # The status of each task, by ID.
    tasks: dict[str, str] = field(default_factory=dict)
    # The agents and keys of memories.
    memories: list[tuple[str, bytes]] = field(default_factory=list)

    @property
    def unfinished(self) -> list[str]:
        return [task_id for task_id, status in self.tasks.items() if status in UNFINISHED]

    def of_kind(self, kind: Kind) -> list[Holding]:
        return [holding for holding in self.holdings if holding.kind is kind]


async def take(
    servers: Servers, agents: dict[str, dict[str, Any]], subject: Subject, before: float
) -> Inventory:
    """Leaves out what stems from after an erasure at the time `before`."""
    store, found = servers.store, Inventory()

    async def look_at(task_id: str) -> None:
        task = await store.read_sealed(task_id, 0)
        if task and task.entries:
            label = task.snapshot.subject or f"{sealing.origin_of(task.entries)[0]}:0"
            whose, life = seals.parse(label)
            if whose == subject.id and life < before:
                found.tasks[task_id] = task.snapshot.status

    for agent_id, facts in agents.items():
        own = [h for h in await store.holdings.of(agent_id, subject.id) if h.life < before]
        found.holdings += own
        task_ids = [holding.task_id for holding in own if holding.kind is Kind.TASK]
        # A release before this one noted no holdings.
        task_ids += await store.indexes(agent_id).older_than(facts.get("holdings_since"))
        await each(look_at, dict.fromkeys(task_ids))
        keys = [holding.name for holding in own if holding.kind is Kind.MEMORY]
        for key in [subject.key] if subject.key else keys:
            if b'"data":' in (await store.shared.stored_memory(agent_id, key) or b""):
                found.memories.append((agent_id, key))
    return found
