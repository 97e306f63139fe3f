"""The store on Redis. The rules are in the Lua scripts; this file only passes values."""

import dataclasses
import math
from collections.abc import Awaitable, Sequence
from functools import lru_cache
from typing import Any, Self

from stepline.schemas.errors import OwnershipLost, SteplineError
from stepline.schemas.support import clock, describe, exact_json
from stepline.schemas.wire import task_ids
from stepline.state import store

from . import connection
from .batching import Argument, Batcher, Script, pairs
from .bells import Bells
from .buckets import Buckets
from .capacity import GUARDED_NAMES, Capacity
from .control import Control
from .drift import Drift
from .indexes import Indexes
from .loss_detection import LossDetector
from .meters import Meters

_KEY_TEXT_CHARS = 64
_QUEUE_SHOWN = 1001
_SNAPSHOT_FIELDS = {field.name: field.type for field in dataclasses.fields(store.Snapshot)}
_MARKED_STATUSES = {
    "c": "completed",
    "i": "insufficient_information",
    "f": "failed",
    "x": "cancelled",
    "s": "skipped",
}


@dataclasses.dataclass(slots=True)
class Location:
    """What a task's neighbours say about why it is not moving."""

    now: int
    lease_ends: int | None
    wakes_at: int | None
    key_queue: list[str]


@dataclasses.dataclass(slots=True)
class Sweep:
    now: int
    due: list[str]  # Those that have been due longest come first.
    held: list[store.Claim]
    # When the next timer goes off, and when the first lease ends, if there is one.
    next_due: float = math.inf
    lease_ends: float = math.inf
    has_lease: bool = False
    parked_for_services: int = 0


class RedisStore:
    now_ms = staticmethod(clock.now_ms)

    def __init__(self, client: connection.Client, namespace: str, *, patient: bool) -> None:
        self._client: Any = client
        self._namespace = namespace
        self._agents_key = f"stepline:{{{namespace}}}:agents"
        self._batcher = Batcher(client, patient=patient)
        self._buckets = Buckets(self._batcher, namespace)
        self._append = Script.of("now", "keeping", "append")
        self._keys_to_append = lru_cache(4096)(self._task_keys)
        self._on_task = self._buckets.on_task
        self._detectors: dict[str, LossDetector] = {}
        self.meters = Meters(self._batcher, namespace)
        self.drift = Drift(self._batcher, client, namespace)
        self.bells = Bells(self._batcher, namespace)
        self.capacity = Capacity(self._batcher, client, namespace)
        self.check_guards = self.capacity.check_guards

    @classmethod
    async def open(cls, url: str, namespace: str, *, patient: bool = False) -> Self:
        opened = cls(await connection.connect(url), namespace, patient=False)
        try:
            await opened._check_scripts()
            await opened.bells.read()
            await opened.capacity.measure()
        except BaseException as error:
            await opened.aclose()
            if isinstance(error, connection.FAULTS):
                raise SteplineError(f"Cannot use Redis: {describe(error)}") from None
            raise
        opened._batcher.patient = patient
        return opened

    async def _check_scripts(self) -> None:
        try:
            await self._batcher.run(Script.of("now", "undeclared"), (self._agents_key,), ())
        except (SteplineError, *connection.FAULTS) as error:
            raise SteplineError(
                f"Redis does not run our scripts ({error}). It must be version 7 or newer, give "
                "this user the rights that the manual lists, and let a script use keys of its slot "
                "that it has not declared."
            ) from None

    @property
    def disruptions(self) -> int:
        return self._batcher.disruptions

    @property
    def short_of_replicas(self) -> tuple[str, float]:
        return self._batcher.short_of_replicas

    async def aclose(self) -> None:
        await self._batcher.aclose()

    def indexes(self, agent_id: str) -> Indexes:
        return Indexes(self._buckets, agent_id)

    def control(self, agent_id: str) -> Control:
        return Control(self._batcher, self.bells, self._namespace, agent_id)

    def loss_detector(self, agent_id: str, worker: str) -> LossDetector:
        """The one against which the agent's claims through this store are checked."""
        if agent_id not in self._detectors:
            self._detectors[agent_id] = LossDetector(self._buckets, agent_id, worker)
        return self._detectors[agent_id]

    def _checked(
        self, script: str, claim: store.Claim, *arguments: Argument
    ) -> Awaitable[tuple[bool, Any]]:
        detector = self.loss_detector(task_ids.split(claim.task_id)[0], claim.worker)
        return detector.on_task(script, claim.task_id, *arguments)

    async def durability_risks(self) -> list[str]:
        return await connection.durability_risks(self._client)

    def _send(
        self,
        script: Script,
        keys: Sequence[str],
        arguments: Sequence[Argument],
        replicas: int | None,
    ) -> Any:
        if replicas is not None:
            return self._batcher.run_replicated(script, keys, arguments, replicas)
        return self._batcher.run(script, keys, arguments)

    async def claim(
        self, claim: store.Claim, stalls_after_ms: int, new: store.NewTask | None = None
    ) -> store.StoredTask | store.Denied:
        arguments: list[Argument] = [claim.worker, claim.token, claim.lease_ms, stalls_after_ms]
        arguments.append(store.FORMAT_VERSION)
        if new:
            arguments += [*_described(new), new.first_entry, new.max_queue]
        is_intact, reply = await self._checked("claim", claim, *arguments)
        if not is_intact:
            return store.Denied.LOST
        if isinstance(reply, bytes):
            return store.Denied(reply.decode())
        if new and isinstance(reply, int):
            snapshot = store.Snapshot(claim.task_id, event_id=new.event_id, key=_key_text(new.key))
            snapshot.created, snapshot.owner = reply, claim.worker
            return store.StoredTask(snapshot, [new.first_entry])
        return _stored_task(claim.task_id, reply)

    async def append(self, claim: store.Claim, new: store.Append) -> bool:
        keys = self._keys_to_append(claim.task_id)
        arguments: tuple[Argument, ...] = (claim.token, new.index, new.entry, new.step, new.usage)
        if memory := new.memory:
            keys += (self._memory_key(task_ids.split(claim.task_id)[0], memory.key),)
            arguments += (memory.version, memory.value, memory.keep_ms)
        return _fenced(await self._send(self._append, keys, arguments, new.replicas))

    def _task_keys(self, task_id: str) -> tuple[str, ...]:
        agent_id, bucket, local_id = task_ids.split(task_id)
        prefix = self._buckets.prefix(agent_id, bucket)
        return f"{prefix}t:{local_id}", f"{prefix}j:{local_id}", f"{prefix}s:{local_id}"

    async def attest(self, claim: store.Claim, entries: int) -> None:
        if not all(await self._checked("attest", claim, claim.token, entries)):
            raise OwnershipLost

    def _memory_key(self, agent_id: str, key: bytes) -> str:
        gate = task_ids.key_hash(key)
        return f"{self._buckets.prefix(agent_id, task_ids.bucket_of(gate))}m:{gate}"

    async def recall(self, agent_id: str, key: bytes) -> bytes | None:
        return await self._get(self._memory_key(agent_id, key), "value")

    async def _get(self, key: str, *field: str) -> bytes | None:
        value: bytes | None = await self._batcher.run(
            Script.of("now", "keeping", "get"), (key,), field
        )
        return value

    async def explain(
        self, claim: store.Claim, reason: str, *, alone: bool = False, requests: bytes = b""
    ) -> bool:
        arguments = (claim.token, reason, int(alone), requests)
        return _fenced(await self._on_task("explain", claim.task_id, *arguments))

    async def release(self, claim: store.Claim, wake: store.Wake) -> str | None:
        after = "" if wake.after_ms is None else wake.after_ms
        arguments = (after, wake.reason, wake.signals_seen, int(wake.hold_key), wake.trouble.value)
        awaits = (int(wake.listens), wake.children)
        successor = await self._on_task(
            "release", claim.task_id, claim.token, claim.worker, *arguments, *awaits
        )
        self.bells.ring(task_ids.split(claim.task_id)[0])
        return _sibling(claim.task_id, successor) if successor else None

    async def close(self, claim: store.Claim, ending: store.Ending) -> str | None:
        arguments = (ending.status, ending.reason, ending.keep_journal_ms, ending.deduplicate_ms)
        _, successor = await self._checked(
            "close", claim, claim.token, claim.worker, *arguments, ending.archive, *ending.costs
        )
        if successor:  # This worker may have no slot for it.
            self.bells.ring(task_ids.split(claim.task_id)[0])
        return _sibling(claim.task_id, successor) if successor else None

    async def newcomers(self, task_id: str, most: int, passed: list[str]) -> dict[str, bytes]:
        """By ID, the events of the tasks behind this one that have not begun."""
        found = pairs(await self._on_task("newcomers", task_id, most, *map(_local_id, passed)))
        return {_sibling(task_id, local_id.encode()): first for local_id, first in found.items()}

    async def reserve(self, claim: store.Claim, earlier: list[str], new: list[str]) -> bool:
        """Keep those from being cancelled while they join. False if a new one has been."""
        arguments = (claim.token, " ".join(map(_local_id, earlier + new)), *map(_local_id, new))
        return _fenced(await self._on_task("reserve", claim.task_id, *arguments))

    async def add_costs(self, task_id: str, costs: Sequence[bytes]) -> None:
        await self._buckets.run("add_costs", *task_ids.split(task_id)[:2], *costs)

    async def sweep(
        self, agent_id: str, worker: str, lease_ms: int, *, lapsed_before: int, limit: int
    ) -> Sweep:
        """Renew a worker's lease, free the tasks of lapsed leases, and find those that are due."""
        replies = await self._buckets.on_all(
            "sweep", agent_id, worker, lease_ms, lapsed_before, limit
        )
        found = Sweep(min(reply[0] for reply in replies), [], [])
        due_times: dict[str, int] = {}
        for bucket, reply in zip(task_ids.BUCKETS, replies, strict=True):
            _, due, held, next_due, lease_ends, has_lease, parked = reply
            found.next_due = min(found.next_due, float(next_due or math.inf))
            found.lease_ends = min(found.lease_ends, float(lease_ends or math.inf))
            found.has_lease |= bool(has_lease)
            found.parked_for_services += parked
            due_times |= {f"{agent_id}-{bucket}-{name}": int(at) for name, at in pairs(due).items()}
            found.held += [
                store.Claim(f"{agent_id}-{bucket}-{local_id}", worker, token.decode(), lease_ms)
                for local_id, token in pairs(held).items()
            ]
        found.due = sorted(due_times, key=due_times.__getitem__)
        return found

    async def signal(self, task_id: str, name: str, payload: bytes) -> bytes | None:
        first: bytes | None = await self._on_task("signal", task_id, name, payload)
        await self.bells.ring(task_ids.split(task_id)[0])
        return first

    async def restore(
        self,
        task_id: str,
        new: store.NewTask,
        entries: list[bytes],
        generation: int,
        *,
        overrule: bool = False,
    ) -> bool:
        """Queue a generation that has not begun.

        With `overrule`, also lengthen a journal, and put a missing task ahead of later events.
        """
        arguments: list[Argument] = [
            store.FORMAT_VERSION,
            generation,
            int(overrule),
            *_described(new),
        ]
        is_queued = await self._on_task("restore", task_id, *arguments, *entries)
        if not overrule:  # A rebuild rings at its end.
            await self.bells.ring(task_ids.split(task_id)[0])
        return bool(is_queued)

    async def restore_ending(
        self,
        task_id: str,
        key: bytes | None,
        fingerprint: str,
        generation: int,
        at: int,
        ending: store.Ending,
    ) -> None:
        gate = task_ids.key_hash(key) if key else ""
        details = (ending.status, generation, ending.archive, at, ending.deduplicate_ms)
        await self._on_task("mark", task_id, fingerprint, gate, *details)

    async def restore_memory(self, agent_id: str, memory: store.MemoryWrite) -> None:
        # A version is the time of its write.
        left_ms = memory.version + memory.keep_ms - clock.now_ms()
        keys, arguments = (self._memory_key(agent_id, memory.key),), (memory.version, memory.value)
        await self._batcher.run(
            Script.of("now", "keeping", "restore_memory"), keys, (*arguments, left_ms)
        )

    async def read(self, task_id: str, *, last_entry: int = -1) -> store.StoredTask | None:
        reply = await self._on_task("read", task_id, last_entry)
        if isinstance(reply, bytes):
            *_, letter, generation, _, archive = reply.decode().split(",")
            snapshot = store.Snapshot(task_id, generation=int(generation), archive=archive)
            snapshot.status = _MARKED_STATUSES[letter]
            return store.StoredTask(snapshot, [])
        return _stored_task(task_id, reply) if reply else None

    async def locate(self, task_id: str) -> Location:
        now, lease_ends, wakes_at, queue = await self._on_task("locate", task_id, _QUEUE_SHOWN)
        times = [int(at) if at else None for at in (lease_ends, wakes_at)]
        return Location(now, times[0], times[1], [_sibling(task_id, other) for other in queue])

    async def status(self, task_id: str) -> str | None:
        """Unlike `read`, it takes no longer for a parent that has many children's reports."""
        found: bytes | None = await self._on_task("status", task_id)
        return found.decode() if found else None

    async def status_of(self, task_id: str, asked_by: str) -> str | None:
        task = await self.read(task_id, last_entry=0)
        status = task.snapshot.status if task else None
        is_behind = status == "queued" and (await self.locate(task_id)).key_queue[:1] == [asked_by]
        return None if is_behind else status

    def _shared_key(self, name: str) -> str:
        return f"stepline:{{{self._namespace}:{name}}}:shared"

    async def get(self, name: str) -> bytes | None:
        return await self._get(self._shared_key(name))

    async def swap(
        self,
        name: str,
        old: bytes | None,
        new: bytes | None,
        keep_ms: int = 0,
        replicas: int | None = None,
    ) -> bytes | None:
        arguments = (old or b"", new or b"", keep_ms, int(name.startswith(GUARDED_NAMES)))
        keys = (self._shared_key(name),)
        return (
            await self._send(Script.of("now", "keeping", "swap"), keys, arguments, replicas) or None
        )

    async def register_agent(self, agent_id: str, facts: dict[str, Any]) -> None:
        """What commands need to know of an agent when they are given no app."""
        # A retired model's calls are still in the costs, and keep their price.
        models = (await self.agents()).get(agent_id, {}).get("models", {}) | facts["models"]
        facts = facts | {"models": models}
        await self._batcher.command("HSET", self._agents_key, agent_id, exact_json.dumps(facts))

    async def add_prices(self, agent_id: str, models: dict[str, Any]) -> None:
        """Those of models that the deployed definition does not have."""
        facts = (await self.agents()).get(agent_id)
        if facts and models.keys() - facts["models"].keys():
            await self.register_agent(agent_id, facts | {"models": models | facts["models"]})

    async def agents(self) -> dict[str, dict[str, Any]]:
        found = pairs(await self._batcher.command("HGETALL", self._agents_key))
        return {agent_id: exact_json.loads(found[agent_id]) for agent_id in sorted(found)}


def _key_text(key: bytes | None) -> str:
    return (key or b"").decode(errors="backslashreplace")[:_KEY_TEXT_CHARS]


def _described(new: store.NewTask) -> tuple[str, ...]:
    gate = task_ids.key_hash(new.key) if new.key else ""
    return new.fingerprint, gate, new.event_id, _key_text(new.key), new.trace_id


def _local_id(task_id: str) -> str:
    return task_ids.split(task_id)[2]


def _sibling(task_id: str, local_id: bytes) -> str:
    agent_id, bucket, _ = task_ids.split(task_id)
    return f"{agent_id}-{bucket}-{local_id.decode()}"


def _fenced(reply: int) -> bool:
    if reply < 0:
        raise OwnershipLost
    return bool(reply)


def _stored_task(task_id: str, reply: Any) -> store.StoredTask:
    fields, entries, signals = reply
    known: dict[str, Any] = {
        name: int(value) if _SNAPSHOT_FIELDS[name] is int else value.decode()
        for name, value in pairs(fields).items()
        if name in _SNAPSHOT_FIELDS
    }
    return store.StoredTask(store.Snapshot(task_id, **known), entries, pairs(signals))
