"""The store on Redis. The rules are in the Lua scripts; this file only passes values."""

import dataclasses
from collections.abc import Awaitable, Sequence
from typing import Any, Self

from stepline.schemas.errors import OwnershipLost
from stepline.schemas.support import clock, exact_json
from stepline.schemas.wire import task_ids
from stepline.state.redis import connection
from stepline.state.redis.batching import Argument, Batcher, Script, pairs
from stepline.state.redis.buckets import Buckets
from stepline.state.redis.control import Control
from stepline.state.redis.drift import Drift
from stepline.state.redis.indexes import Indexes
from stepline.state.redis.loss_detection import LossDetector
from stepline.state.redis.meters import Meters
from stepline.state.store import (
    FORMAT_VERSION,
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

_KEY_TEXT_CHARS = 64
_QUEUE_SHOWN = 1001
_SNAPSHOT_FIELDS = {field.name: field.type for field in dataclasses.fields(Snapshot)}
_MARKED_STATUSES = {
    "c": "completed",
    "i": "insufficient_information",
    "f": "failed",
    "x": "cancelled",
    "s": "skipped",
}


class RedisStore:
    def __init__(self, client: connection.Client, namespace: str, *, patient: bool) -> None:
        self._client: Any = client
        self._namespace = namespace
        self._agents_key = f"stepline:{{{namespace}}}:agents"
        self._batcher = Batcher(client, patient=patient)
        self._buckets = Buckets(self._batcher, namespace)
        self._on_task = self._buckets.on_task
        self._detectors: dict[str, LossDetector] = {}
        self.meters = Meters(self._batcher, namespace)
        self.drift = Drift(self._batcher, client, namespace)

    @classmethod
    async def open(cls, url: str, namespace: str, *, patient: bool = False) -> Self:
        return cls(await connection.connect(url), namespace, patient=patient)

    async def aclose(self) -> None:
        await self._batcher.aclose()

    def indexes(self, agent_id: str) -> Indexes:
        return Indexes(self._buckets, agent_id)

    def control(self, agent_id: str) -> Control:
        return Control(self._batcher, self._namespace, agent_id)

    def loss_detector(self, agent_id: str, worker: str) -> LossDetector:
        """The one against which the agent's claims through this store are checked."""
        if agent_id not in self._detectors:
            self._detectors[agent_id] = LossDetector(self._buckets, agent_id, worker)
        return self._detectors[agent_id]

    def _checked(
        self, script: str, claim: Claim, *arguments: Argument
    ) -> Awaitable[tuple[bool, Any]]:
        detector = self.loss_detector(task_ids.split(claim.task_id)[0], claim.worker)
        return detector.on_task(script, claim.task_id, *arguments)

    async def durability_risks(self) -> list[str]:
        return await connection.durability_risks(self._client)

    def _send(
        self, script: Script, keys: Sequence[str], arguments: Sequence[Argument], replicas: int = 0
    ) -> Any:
        if replicas:
            return self._batcher.run_replicated(script, keys, arguments, replicas)
        return self._batcher.run(script, keys, arguments)

    async def claim(
        self, claim: Claim, stalls_after_ms: int, new: NewTask | None = None
    ) -> StoredTask | Denied:
        arguments: list[Argument] = [claim.worker, claim.token, claim.lease_ms, stalls_after_ms]
        arguments.append(FORMAT_VERSION)
        if new:
            arguments += [*_described(new), new.first_entry, new.max_queue]
        is_intact, reply = await self._checked("claim", claim, *arguments)
        if not is_intact:
            return Denied.LOST
        if isinstance(reply, bytes):
            return Denied(reply.decode())
        if new and isinstance(reply, int):
            snapshot = Snapshot(claim.task_id, event_id=new.event_id, key=_key_text(new.key))
            snapshot.created, snapshot.owner = reply, claim.worker
            return StoredTask(snapshot, [new.first_entry])
        return _stored_task(claim.task_id, reply)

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
        agent_id, bucket, local_id = task_ids.split(claim.task_id)
        prefix = self._buckets.prefix(agent_id, bucket)
        keys = [f"{prefix}t:{local_id}", f"{prefix}j:{local_id}", f"{prefix}s:{local_id}"]
        arguments: list[Argument] = [claim.token, index, entry, step, usage]
        if memory:
            keys.append(self._memory_key(agent_id, memory.key))
            arguments += [memory.version, memory.value, memory.keep_ms]
        return _fenced(await self._send(Script.of("append"), keys, arguments, replicas))

    async def attest(self, claim: Claim, entries: int) -> None:
        if not all(await self._checked("attest", claim, claim.token, entries)):
            raise OwnershipLost

    def _memory_key(self, agent_id: str, key: bytes) -> str:
        gate = task_ids.key_hash(key)
        return f"{self._buckets.prefix(agent_id, task_ids.bucket_of(gate))}m:{gate}"

    async def recall(self, agent_id: str, key: bytes) -> bytes | None:
        value: bytes | None = await self._batcher.command(
            "HGET", self._memory_key(agent_id, key), "value"
        )
        return value

    async def explain(
        self, claim: Claim, reason: str, *, alone: bool = False, requests: bytes = b""
    ) -> bool:
        arguments = (claim.token, reason, int(alone), requests)
        return _fenced(await self._on_task("explain", claim.task_id, *arguments))

    async def release(self, claim: Claim, wake: Wake) -> str | None:
        after = "" if wake.after_ms is None else wake.after_ms
        arguments = (after, wake.reason, wake.signals_seen, int(wake.hold_key))
        successor = await self._on_task(
            "release", claim.task_id, claim.token, claim.worker, *arguments
        )
        return _sibling(claim.task_id, successor) if successor else None

    async def close(self, claim: Claim, ending: Ending) -> str | None:
        arguments = (ending.status, ending.reason, ending.keep_journal_ms, ending.deduplicate_ms)
        _, successor = await self._checked(
            "close", claim, claim.token, claim.worker, *arguments, ending.archive, *ending.costs
        )
        return _sibling(claim.task_id, successor) if successor else None

    async def add_costs(self, task_id: str, costs: Sequence[bytes]) -> None:
        await self._buckets.run("add_costs", *task_ids.split(task_id)[:2], *costs)

    async def sweep(
        self, agent_id: str, worker: str, lease_ms: int, *, lapsed_before: int, limit: int
    ) -> Sweep:
        replies = await self._buckets.on_all(
            "sweep", agent_id, worker, lease_ms, lapsed_before, limit
        )
        found = Sweep(min(reply[0] for reply in replies), [], [])
        due_times: dict[str, int] = {}
        for bucket, (_, due, held) in zip(task_ids.BUCKETS, replies, strict=True):
            due_times |= {f"{agent_id}-{bucket}-{name}": int(at) for name, at in pairs(due).items()}
            found.held += [
                Claim(f"{agent_id}-{bucket}-{local_id}", worker, token.decode(), lease_ms)
                for local_id, token in pairs(held).items()
            ]
        found.due = sorted(due_times, key=due_times.__getitem__)
        return found

    async def signal(self, task_id: str, name: str, payload: bytes) -> bytes | None:
        first: bytes | None = await self._on_task("signal", task_id, name, payload)
        return first

    async def restore(
        self,
        task_id: str,
        new: NewTask,
        entries: list[bytes],
        generation: int,
        *,
        overrule: bool = False,
    ) -> bool:
        """Queue a generation that has not begun.

        With `overrule`, also lengthen a journal, and put a missing task ahead of later events.
        """
        arguments: list[Argument] = [
            FORMAT_VERSION,
            generation,
            int(overrule),
            *_described(new),
            *entries,
        ]
        return bool(await self._on_task("restore", task_id, *arguments))

    async def restore_ending(
        self,
        task_id: str,
        key: bytes | None,
        fingerprint: str,
        generation: int,
        at: int,
        ending: Ending,
    ) -> None:
        gate = task_ids.key_hash(key) if key else ""
        details = (ending.status, generation, ending.archive, at, ending.deduplicate_ms)
        await self._on_task("mark", task_id, fingerprint, gate, *details)

    async def restore_memory(self, agent_id: str, memory: MemoryWrite) -> None:
        # A version is the time of its write.
        left_ms = memory.version + memory.keep_ms - clock.now_ms()
        keys, arguments = (self._memory_key(agent_id, memory.key),), (memory.version, memory.value)
        await self._send(Script.of("restore_memory"), keys, (*arguments, left_ms))

    async def read(self, task_id: str, *, last_entry: int = -1) -> StoredTask | None:
        reply = await self._on_task("read", task_id, last_entry)
        if isinstance(reply, bytes):
            *_, letter, generation, _, archive = reply.decode().split(",")
            snapshot = Snapshot(task_id, generation=int(generation), archive=archive)
            snapshot.status = _MARKED_STATUSES[letter]
            return StoredTask(snapshot, [])
        return _stored_task(task_id, reply) if reply else None

    async def locate(self, task_id: str) -> Location:
        now, lease_ends, wakes_at, queue = await self._on_task("locate", task_id, _QUEUE_SHOWN)
        return Location(
            now,
            int(lease_ends) if lease_ends else None,
            int(wakes_at) if wakes_at else None,
            [_sibling(task_id, local_id) for local_id in queue],
        )

    def _shared_key(self, name: str) -> str:
        return f"stepline:{{{self._namespace}:{name}}}:shared"

    async def get(self, name: str) -> bytes | None:
        value: bytes | None = await self._batcher.command("GET", self._shared_key(name))
        return value

    async def swap(
        self, name: str, old: bytes | None, new: bytes | None, keep_ms: int = 0, replicas: int = 0
    ) -> bytes | None:
        arguments = (old or b"", new or b"", keep_ms)
        keys = (self._shared_key(name),)
        return await self._send(Script.of("swap"), keys, arguments, replicas) or None

    async def register_agent(self, agent_id: str, facts: dict[str, Any]) -> None:
        """What commands need to know of an agent when they are given no app."""
        # A retired model's calls are still in the costs, and keep their price.
        models = (await self.agents()).get(agent_id, {}).get("models", {}) | facts["models"]
        facts = facts | {"models": models}
        await self._batcher.command("HSET", self._agents_key, agent_id, exact_json.dumps(facts))

    async def agents(self) -> dict[str, dict[str, Any]]:
        found = pairs(await self._batcher.command("HGETALL", self._agents_key))
        return {agent_id: exact_json.loads(found[agent_id]) for agent_id in sorted(found)}


def _key_text(key: bytes | None) -> str:
    return (key or b"").decode(errors="backslashreplace")[:_KEY_TEXT_CHARS]


def _described(new: NewTask) -> tuple[str, ...]:
    gate = task_ids.key_hash(new.key) if new.key else ""
    return new.fingerprint, gate, new.event_id, _key_text(new.key), new.trace_id


def _sibling(task_id: str, local_id: bytes) -> str:
    agent_id, bucket, _ = task_ids.split(task_id)
    return f"{agent_id}-{bucket}-{local_id.decode()}"


def _fenced(reply: int) -> bool:
    if reply < 0:
        raise OwnershipLost
    return bool(reply)


def _stored_task(task_id: str, reply: Any) -> StoredTask:
    fields, entries, signals = reply
    known: dict[str, Any] = {
        name: int(value) if _SNAPSHOT_FIELDS[name] is int else value.decode()
        for name, value in pairs(fields).items()
        if name in _SNAPSHOT_FIELDS
    }
    return StoredTask(Snapshot(task_id, **known), entries, pairs(signals))
