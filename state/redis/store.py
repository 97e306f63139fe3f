"""The store on Redis. The rules are in the Lua scripts; this file only passes values."""

import asyncio
import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, Self

from redis.asyncio import RedisCluster

from stepline.schemas.errors import (
    Altered,
    Erased,
    Locked,
    OwnershipLost,
    SteplineError,
    Unavailable,
    UnusableJournal,
)
from stepline.schemas.support import clock, describe, exact_json
from stepline.schemas.support.iterables import batched
from stepline.schemas.wire import task_ids
from stepline.state import store
from stepline.state.vault import seals
from stepline.state.vault.master import MasterKeys
from stepline.state.vault.seals import Seal
from stepline.state.vault.vault import Vault

from . import connection, sealing
from .batching import Argument, Batcher, Script, pairs
from .bells import Bells
from .buckets import Buckets
from .capacity import Capacity
from .control import Control
from .drift import Drift
from .holdings import Holdings, Kind
from .indexes import Indexes
from .loss_detection import LossDetector
from .meters import Meters
from .shared import Shared, memory_arguments

_KEY_TEXT_CHARS = 64
_QUEUE_SHOWN = 1001
_RECHECK_LOCKED_MS = 5000
_MARKED_AT_ONCE = 100
# After that, the erasure alone keeps the event from running.
_ERASED_MARKER_MS = 86_400_000
# Workers of a release that notes no holdings may go on for this long beside the first that does.
_UPGRADE_MS = 3_600_000
_MARKED_STATUSES = {
    "c": "completed",
    "i": "insufficient_information",
    "f": "failed",
    "x": "cancelled",
    "s": "skipped",
}


class Marker(NamedTuple):
    """What remains of a finished task."""

    task_id: str
    key: bytes | None
    fingerprint: str
    status: str
    generation: int
    archive: str
    ended_at: int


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
        self._append = Script.of("now", "keeping", "holdings", "memory", "append")
        self._keys_to_append = lru_cache(4096)(self._task_keys)
        self._on_task = self._buckets.on_task
        self._detectors: dict[str, LossDetector] = {}
        self.meters = Meters(self._batcher, namespace)
        self.drift = Drift(self._batcher, client, namespace)
        self.bells = Bells(self._batcher, namespace)
        self.capacity = Capacity(self._batcher, client, namespace)
        self.check_guards = self.capacity.check_guards
        self.vault = Vault(self._batcher, namespace)
        self.holdings = Holdings(self._buckets)
        self.shared = shared = Shared(self._buckets, self.vault)
        self.get, self.swap, self.recall = shared.get, shared.swap, shared.recall

    @classmethod
    async def open(cls, url: str, namespace: str, *, patient: bool = False) -> Self:
        MasterKeys()  # A mistyped one is reported before anything connects.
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
        slots = [self._buckets.prefix("", bucket) for bucket in task_ids.BUCKETS]
        try:
            await self._batcher.run(Script.of("undeclared"), slots[:1], ())
        except (SteplineError, *connection.FAULTS) as error:
            raise SteplineError(
                f"Redis does not run our scripts ({error}). It must be version 7 or newer, give "
                "this user the rights that the manual lists, and let a script use keys of its slot "
                "that it has not declared."
            ) from None
        # A proxy in front of shards looks like one Redis, but refuses keys of two slots.
        with contextlib.suppress(SteplineError, *connection.FAULTS):
            if not isinstance(self._client, RedisCluster):
                await self._batcher.run(Script.of("undeclared"), slots, ())
                self._batcher.merges = True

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

    async def claim(
        self, claim: store.Claim, stalls_after_ms: int, new: store.NewTask | None = None
    ) -> store.StoredTask | store.Denied:
        """Raises Locked, or Unavailable if Kafka does not take a new data key."""
        arguments: list[Argument] = [claim.worker, claim.token, claim.lease_ms, stalls_after_ms]
        arguments.append(seals.FORMAT_VERSION)
        if new:
            try:
                seal = await self.vault.seal_for(new.subject, new.record)
            except Erased:
                return store.Denied.ERASED
            claim.seal = seal = seal.copy() if seal.has_key else seal
            first_entry = sealing.entry(seal, claim.task_id, 0, new.first_entry)
            arguments += [first_entry, new.max_queue, *_described(new, seal)]
        is_intact, reply = await self._checked("claim", claim, *arguments)
        if not is_intact:
            return store.Denied.LOST
        if reply == b"erased":
            await self._learn_of_erasure(claim.seal)
            return await self.claim(claim, stalls_after_ms, new)
        if isinstance(reply, bytes):
            return store.Denied(reply.decode())
        if new and isinstance(reply, int):
            snapshot = store.Snapshot(claim.task_id, event_id=new.event_id, key=_key_text(new.key))
            snapshot.created, snapshot.owner = reply, claim.worker
            return store.StoredTask(snapshot, [new.first_entry])
        task = sealing.as_stored(claim.task_id, reply)
        try:
            return await self._opened_for_owner(claim, task)
        except Erased:
            return await self._give_up_erased(claim, task)
        except Unavailable:
            await self.release(claim, store.Wake(_RECHECK_LOCKED_MS, "", len(task.signals)))
            raise

    async def _learn_of_erasure(self, refused: Seal) -> None:
        await self.vault.refresh(now=True)
        if not self.vault.is_erased(refused.label):
            self.vault.misses_a_key = True
            raise Locked("Redis has lost the record of an erasure. Workers restore it from Kafka.")

    async def _opened_for_owner(
        self, claim: store.Claim, task: store.StoredTask
    ) -> store.StoredTask:
        vault, label, task_id = self.vault, task.snapshot.subject, claim.task_id
        claim.seal = (await vault.seal_of(label)).copy() if label else seals.UNSEALED
        task = await sealing.open_task(vault, claim.seal, task)
        if claim.seal.has_key or (label and not vault.is_on):
            return task
        subject, record = sealing.origin_of(task.entries)
        claim.seal = seal = await vault.seal_for(subject, None if label else record)
        if label and vault.is_erased(label):
            raise Erased
        sealed: list[Argument] = []
        if seal.has_key:
            requests = sealing.text(seal, task_id, "requests", task.snapshot.requests.encode())
            sealed += [sealing.format_of(seal), sealing.position_of(seal, record), requests]
            sealed.append(len(task.signals))
            for name, payload in task.signals.items():
                sealed += [name, seal.close(payload, sealing.signal_place(task_id, name))]
            sealed += sealing.entries(seal, task_id, task.entries)
        _fenced(await self._on_task("adopt", task_id, claim.token, seal.label, *sealed))
        return task

    async def _give_up_erased(self, claim: store.Claim, task: store.StoredTask) -> store.Denied:
        """An erasure ends its tasks itself. One that it has missed came from an older Redis."""
        label = task.snapshot.subject
        subject = seals.parse(label)[0] if label else sealing.origin_of(task.entries)[0]
        erasure = (await self.vault.records.get(subject)).erasure
        if erasure and erasure.is_done:
            await self.close(claim, store.Ending("cancelled", "", 0, _ERASED_MARKER_MS))
        else:
            await self.release(claim, store.Wake(_RECHECK_LOCKED_MS, "", len(task.signals)))
        return store.Denied.ERASED

    async def append(self, claim: store.Claim, new: store.Append) -> bool:
        task_id, seal = claim.task_id, claim.seal
        keys, arguments = self._keys_to_append(task_id), (claim.token, new.index)
        rest: tuple[Argument, ...] = (new.step, new.usage)
        if memory := new.memory:
            keys += (self.shared.memory_key(agent_id := task_ids.split(task_id)[0], memory.key),)
            owners = None
            if seal.has_key and not memory.is_news:
                owners = await self.shared.seal_of_memory(agent_id, memory.key)
            rest += memory_arguments(memory, owners or seal, memory.keep_ms)
        if seal.has_key and new.replicas is None:
            # A batch's entries are sealed in a row as it leaves, while the cipher is in the cache.
            def sealed() -> tuple[Argument, ...]:
                return sealing.entry(seal, task_id, new.index, new.entry), *rest

            return _fenced(await self._batcher.run(self._append, keys, arguments, sealed))
        entry = sealing.entry(seal, task_id, new.index, new.entry) if seal.has_key else new.entry
        whole = (*arguments, entry, *rest)
        return _fenced(await self._batcher.write(self._append, keys, whole, new.replicas))

    def _task_keys(self, task_id: str) -> tuple[str, ...]:
        agent_id, bucket, local_id = task_ids.split(task_id)
        prefix = self._buckets.prefix(agent_id, bucket)
        return f"{prefix}t:{local_id}", f"{prefix}j:{local_id}", f"{prefix}s:{local_id}"

    async def attest(self, claim: store.Claim, entries: int) -> None:
        if not all(await self._checked("attest", claim, claim.token, entries)):
            raise OwnershipLost

    async def explain(
        self, claim: store.Claim, reason: str, *, alone: bool = False, requests: bytes = b""
    ) -> bool:
        requests = sealing.text(claim.seal, claim.task_id, "requests", requests)
        arguments = (claim.token, _reason(claim, reason), int(alone), requests)
        return _fenced(await self._on_task("explain", claim.task_id, *arguments))

    async def release(self, claim: store.Claim, wake: store.Wake) -> str | None:
        after = "" if wake.after_ms is None else wake.after_ms
        reason = _reason(claim, wake.reason)
        arguments = (after, reason, wake.signals_seen, int(wake.hold_key), wake.trouble.value)
        awaits = (int(wake.listens), wake.children, int(wake.asks_nothing))
        successor = await self._on_task(
            "release", claim.task_id, claim.token, claim.worker, *arguments, *awaits
        )
        self.bells.ring(task_ids.split(claim.task_id)[0])
        return _sibling(claim.task_id, successor) if successor else None

    async def close(self, claim: store.Claim, ending: store.Ending) -> str | None:
        reason = _reason(claim, ending.reason)
        arguments = (ending.status, reason, ending.keep_journal_ms, ending.deduplicate_ms)
        _, successor = await self._checked(
            "close", claim, claim.token, claim.worker, *arguments, ending.archive, *ending.costs
        )
        if successor:  # This worker may have no slot for it.
            self.bells.ring(task_ids.split(claim.task_id)[0])
        return _sibling(claim.task_id, successor) if successor else None

    async def newcomers(self, task_id: str, most: int, passed: list[str]) -> dict[str, bytes]:
        """By ID, the events of the tasks behind this one that have not begun.

        One that is erased or altered is empty.
        """
        found = pairs(await self._on_task("newcomers", task_id, most, *map(_local_id, passed)))
        firsts = {}
        for local_id, first in found.items():
            other = _sibling(task_id, local_id.encode())
            try:
                firsts[other] = await sealing.first_entry(self.vault, other, first)
            except (Erased, Altered):
                firsts[other] = b""
            except Locked as error:
                raise UnusableJournal(str(error)) from None
        return firsts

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
        place = sealing.signal_place(task_id, name)
        try:
            sealed = (await self.seal_of(task_id)).close(payload, place)
            first: bytes | None = await self._on_task("signal", task_id, name, sealed)
            await self.bells.ring(task_ids.split(task_id)[0])
            return first and await self.vault.open(first, place)
        except Erased:
            return None

    async def seal_of(self, task_id: str) -> Seal:
        """For what is sent to a task. Raises Erased."""
        await self.vault.refresh()
        if not (self.vault.is_on or self.vault.erased):
            return seals.UNSEALED
        snapshot = self._task_keys(task_id)[0]
        label = (await self._batcher.command("HGET", snapshot, "subject") or b"").decode()
        seal = await self.vault.seal_of(label) if label else seals.UNSEALED
        if seal.has_key or not self.vault.is_on:
            return seal
        task = await self.read_sealed(task_id, 0)
        subject, record = sealing.origin_of(task.entries if task else [])
        return await self.vault.seal_for(subject, record)

    async def restore(
        self,
        task_id: str,
        new: store.NewTask,
        entries: list[bytes],
        generation: int,
        *,
        overrule: bool = False,
    ) -> bool:
        """Queue a generation that has not begun, unless its event has been erased.

        With `overrule`, also lengthen a journal, and put a missing task ahead of later events.
        """
        while True:
            try:
                seal = await self.vault.seal_for(new.subject, new.record)
            except Erased:
                return False
            arguments = (generation, int(overrule), *_described(new, seal))
            sealed = sealing.entries(seal, task_id, entries)
            if (is_queued := await self._on_task("restore", task_id, *arguments, *sealed)) >= 0:
                break
            await self._learn_of_erasure(seal)
        if not overrule:  # A rebuild rings at its end.
            await self.bells.ring(task_ids.split(task_id)[0])
        return bool(is_queued)

    async def mark_ended(self, markers: Iterable[Marker], deduplicate_ms: int) -> None:
        by_bucket: dict[tuple[str, str], list[tuple[Argument, ...]]] = defaultdict(list)
        for marker in markers:
            agent_id, bucket, local_id = task_ids.split(marker.task_id)
            gate = task_ids.key_hash(marker.key) if marker.key else ""
            by_bucket[agent_id, bucket].append((local_id, gate, *marker[2:]))
        await asyncio.gather(
            *(
                self._buckets.run("mark", *place, deduplicate_ms, *chain(*batch))
                for place, own in by_bucket.items()
                for batch in batched(own, _MARKED_AT_ONCE)
            )
        )

    async def read(
        self, task_id: str, *, last_entry: int = -1, even_erased: bool = False
    ) -> store.StoredTask | None:
        """Raises Locked. With `even_erased`, it is opened for as long as its data key exists."""
        task = await self.read_sealed(task_id, last_entry)
        if task is None or not (task.entries or task.snapshot.subject):
            return task
        vault, label = self.vault, task.snapshot.subject
        with contextlib.suppress(Erased):
            if even_erased or not await sealing.is_erased(vault, label, task.entries):
                seal = await vault.seal_of(label, even_erased=True) if label else seals.UNSEALED
                return await sealing.open_task(vault, seal, task)
        task = sealing.hide(task, str(Erased()))
        task.is_erased = True
        return task

    async def glance(self, task_id: str) -> store.StoredTask | None:
        """For a list. Without the master key, it still gives what is readable."""
        try:
            return await self.read(task_id, last_entry=0)
        except Locked as error:
            task = await self.read_sealed(task_id, 0)
            return task and sealing.hide(task, str(error))

    async def read_sealed(self, task_id: str, last_entry: int) -> store.StoredTask | None:
        reply = await self._on_task("read", task_id, last_entry)
        if isinstance(reply, bytes):
            *_, letter, generation, _, archive = reply.decode().split(",")
            snapshot = store.Snapshot(task_id, generation=int(generation), archive=archive)
            snapshot.status = _MARKED_STATUSES[letter]
            return store.StoredTask(snapshot, [])
        return sealing.as_stored(task_id, reply) if reply else None

    async def locate(self, task_id: str) -> Location:
        now, lease_ends, wakes_at, queue = await self._on_task("locate", task_id, _QUEUE_SHOWN)
        times = [int(at) if at else None for at in (lease_ends, wakes_at)]
        return Location(now, times[0], times[1], [_sibling(task_id, other) for other in queue])

    async def status(self, task_id: str) -> str | None:
        """Unlike `read`, it takes no longer for a parent that has many children's reports."""
        found: bytes | None = await self._on_task("status", task_id)
        return found.decode() if found else None

    async def status_of(self, task_id: str, asked_by: str) -> str | None:
        task = await self.read_sealed(task_id, 0)
        status = task.snapshot.status if task else None
        is_behind = status == "queued" and (await self.locate(task_id)).key_queue[:1] == [asked_by]
        return None if is_behind else status

    async def note_shared(self, task_id: str, seal: Seal, name: str, keep_ms: int) -> None:
        await self.holdings.note(task_id, seal.label, Kind.SHARED, f"{name} {task_id}", keep_ms)

    async def register_agent(self, agent_id: str, facts: dict[str, Any]) -> None:
        """What commands need to know of an agent when they are given no app."""
        before = (await self.agents()).get(agent_id, {"models": {}, "holdings_since": 0})
        since = before.get("holdings_since", clock.now_ms() + _UPGRADE_MS)
        # A retired model's calls are still in the costs, and keep their price.
        facts = facts | {"models": before["models"] | facts["models"], "holdings_since": since}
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


def _described(new: store.NewTask, seal: Seal) -> tuple[Argument, ...]:
    """The arguments of `create` in `state/lua/creation.lua`."""
    gate = task_ids.key_hash(new.key) if new.key else ""
    sealed = (sealing.format_of(seal), seal.label, sealing.position_of(seal, new.record))
    return *sealed, new.fingerprint, gate, new.event_id, _key_text(new.key), new.trace_id


def _reason(claim: store.Claim, reason: str) -> bytes:
    return sealing.text(claim.seal, claim.task_id, "reason", reason.encode())


def _local_id(task_id: str) -> str:
    return task_ids.split(task_id)[2]


def _sibling(task_id: str, local_id: bytes) -> str:
    agent_id, bucket, _ = task_ids.split(task_id)
    return f"{agent_id}-{bucket}-{local_id.decode()}"


def _fenced(reply: int) -> bool:
    if reply < 0:
        raise OwnershipLost
    return bool(reply)
