"""The store on Redis. The rules are in the Lua scripts; this file only passes values."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal, Self

from stepline.schemas import task_ids
from stepline.state import connection
from stepline.state.batching import Argument, Batcher, Script
from stepline.state.drift import Drift
from stepline.state.meters import Meters
from stepline.state.store import (
    FORMAT_VERSION,
    Denied,
    Ending,
    NewTask,
    OwnershipLost,
    Snapshot,
    StoredTask,
    Sweep,
    Ticket,
    Wake,
    Whereabouts,
)

Index = Literal["open", "done", "asking"]
_KEY_TEXT_CHARS = 64
_QUEUE_SHOWN = 1001
_GET = Script("return redis.call('GET', KEYS[1])")
_ADD = Script("return redis.call('SADD', KEYS[1], ARGV[1])")
_SNAPSHOT_FIELDS = {field.name: field.type for field in dataclasses.fields(Snapshot)}


def _script(name: str) -> Script:
    if name in ("append", "swap"):
        return Script.of(name)
    # Leases must be renewed while Redis is full, or every task would change hands afterwards.
    return Script.of("prelude", name, flags="allow-oom" if name == "sweep" else "")


class RedisStore:
    def __init__(self, client: connection.Client, namespace: str, *, patient: bool) -> None:
        self._client: Any = client
        self._namespace = namespace
        self._agents_key = f"stepline:{{{namespace}}}:agents"
        self._batcher = Batcher(client, patient=patient)
        self.meters = Meters(self._batcher, namespace)
        self.drift = Drift(self._batcher, client, namespace)

    @classmethod
    async def open(cls, url: str, namespace: str, *, patient: bool = False) -> Self:
        return cls(await connection.connect(url), namespace, patient=patient)

    async def aclose(self) -> None:
        await self._batcher.aclose()

    async def durability_risks(self) -> list[str]:
        return await connection.durability_risks(self._client)

    def _bucket(self, agent_id: str, bucket: str) -> str:
        return f"stepline:{{{self._namespace}:{agent_id}:{bucket}}}:"

    def _send(
        self, script: Script, keys: Sequence[str], arguments: Sequence[Argument], replicas: int = 0
    ) -> Any:
        if replicas:
            return self._batcher.run_replicated(script, keys, arguments, replicas)
        return self._batcher.run(script, keys, arguments)

    def _on_task(self, name: str, task_id: str, *arguments: Argument) -> Any:
        agent_id, bucket, local_id = task_ids.split(task_id)
        prefix = self._bucket(agent_id, bucket)
        keys = (prefix, f"{prefix}t:{local_id}")
        return self._send(_script(name), keys, (local_id, *arguments))

    async def claim(
        self, ticket: Ticket, stalls_after_ms: int, new: NewTask | None = None
    ) -> StoredTask | Denied:
        arguments: list[Argument] = [ticket.worker, ticket.token, ticket.lease_ms]
        arguments += [stalls_after_ms, FORMAT_VERSION]
        key = ""
        if new:
            gate = task_ids.key_hash(new.key) if new.key else ""
            key = (new.key or b"").decode(errors="backslashreplace")[:_KEY_TEXT_CHARS]
            arguments += [new.fingerprint, gate, new.event_id, key, new.first_entry, new.max_queue]
        reply = await self._on_task("claim", ticket.task_id, *arguments)
        if isinstance(reply, bytes):
            return Denied(reply.decode())
        if new and isinstance(reply, int):
            snapshot = Snapshot(
                ticket.task_id, event_id=new.event_id, key=key, created=reply, owner=ticket.worker
            )
            return StoredTask(snapshot, [new.first_entry])
        return _stored_task(ticket.task_id, reply)

    async def append(
        self, ticket: Ticket, index: int, entry: bytes, step: str, usage: str, replicas: int = 0
    ) -> bool:
        agent_id, bucket, local_id = task_ids.split(ticket.task_id)
        prefix = self._bucket(agent_id, bucket)
        keys = (f"{prefix}t:{local_id}", f"{prefix}j:{local_id}", f"{prefix}s:{local_id}")
        arguments = (ticket.token, index, entry, step, usage)
        return _fenced(await self._send(_script("append"), keys, arguments, replicas))

    async def explain(
        self, ticket: Ticket, reason: str, *, alone: bool = False, requests: bytes = b""
    ) -> bool:
        arguments = (ticket.token, reason, int(alone), requests)
        return _fenced(await self._on_task("explain", ticket.task_id, *arguments))

    async def release(self, ticket: Ticket, wake: Wake) -> str | None:
        after = "" if wake.after_ms is None else wake.after_ms
        arguments = (after, wake.reason, wake.signals_seen, int(wake.hold_key))
        return await self._let_go("release", ticket, *arguments)

    async def close(self, ticket: Ticket, ending: Ending) -> str | None:
        arguments = (ending.status, ending.reason, ending.keep_journal_ms, ending.deduplicate_ms)
        return await self._let_go("close", ticket, *arguments)

    async def _let_go(self, name: str, ticket: Ticket, *arguments: Argument) -> str | None:
        successor = await self._on_task(
            name, ticket.task_id, ticket.token, ticket.worker, *arguments
        )
        return _sibling(ticket.task_id, successor) if successor else None

    async def sweep(
        self, agent_id: str, worker: str, lease_ms: int, *, lapsed_before: int, limit: int
    ) -> Sweep:
        arguments = (worker, lease_ms, lapsed_before, limit)
        prefixes = [self._bucket(agent_id, bucket) for bucket in task_ids.BUCKETS]
        replies = await asyncio.gather(
            *(self._send(_script("sweep"), (p, f"{p}due"), arguments) for p in prefixes)
        )
        found = Sweep(min(reply[0] for reply in replies), [], [])
        due_times: dict[str, int] = {}
        for bucket, (_, due, held) in zip(task_ids.BUCKETS, replies, strict=True):
            due_times |= {
                f"{agent_id}-{bucket}-{name}": int(at) for name, at in _pairs(due).items()
            }
            found.held += [
                Ticket(f"{agent_id}-{bucket}-{local_id}", worker, token.decode(), lease_ms)
                for local_id, token in _pairs(held).items()
            ]
        found.due = sorted(due_times, key=due_times.__getitem__)
        return found

    async def signal(self, task_id: str, name: str, payload: bytes) -> bytes | None:
        first: bytes | None = await self._on_task("signal", task_id, name, payload)
        return first

    async def retry(self, task_id: str, generation: int, entry: bytes) -> bool:
        return bool(await self._on_task("retry", task_id, generation, entry))

    async def read(self, task_id: str, *, last_entry: int = -1) -> StoredTask | None:
        reply = await self._on_task("read", task_id, last_entry)
        return _stored_task(task_id, reply) if reply[0] else None

    async def locate(self, task_id: str) -> Whereabouts:
        now, lease_ends, wakes_at, queue = await self._on_task("locate", task_id, _QUEUE_SHOWN)
        return Whereabouts(
            now,
            int(lease_ends) if lease_ends else None,
            int(wakes_at) if wakes_at else None,
            [_sibling(task_id, local_id) for local_id in queue],
        )

    def _shared_key(self, name: str) -> str:
        return f"stepline:{{{self._namespace}:{name}}}:shared"

    async def get(self, name: str) -> bytes | None:
        value: bytes | None = await self._send(_GET, (self._shared_key(name),), ())
        return value

    async def swap(
        self, name: str, old: bytes | None, new: bytes | None, keep_ms: int = 0, replicas: int = 0
    ) -> bytes | None:
        arguments = (old or b"", new or b"", keep_ms)
        keys = (self._shared_key(name),)
        return await self._send(_script("swap"), keys, arguments, replicas) or None

    async def register_agent(self, agent_id: str) -> None:
        await self._send(_ADD, (self._agents_key,), (agent_id,))

    async def agents(self) -> list[str]:
        return sorted(name.decode() for name in await self._client.smembers(self._agents_key))

    async def newest(
        self, agent_id: str, index: Index, start: int, count: int
    ) -> list[tuple[float, str]]:
        """A slice of each bucket's index, newest first, as times and task IDs."""
        found = []
        for bucket in task_ids.BUCKETS:
            key = self._bucket(agent_id, bucket) + index
            members = await self._client.zrevrange(key, start, start + count - 1, withscores=True)
            found += [(at, f"{agent_id}-{bucket}-{member.decode()}") for member, at in members]
        return found

    async def scan(self, agent_id: str, index: Index, prefix: str = "") -> AsyncIterator[str]:
        """The tasks in an index whose hash begins with `prefix`."""
        for bucket in task_ids.BUCKETS:
            key = self._bucket(agent_id, bucket) + index
            async for member, _ in self._client.zscan_iter(key, match=f"{prefix}*", count=5000):
                yield f"{agent_id}-{bucket}-{member.decode()}"


def _sibling(task_id: str, local_id: bytes) -> str:
    agent_id, bucket, _ = task_ids.split(task_id)
    return f"{agent_id}-{bucket}-{local_id.decode()}"


def _fenced(reply: int) -> bool:
    if reply < 0:
        raise OwnershipLost
    return bool(reply)


def _pairs(flat: Sequence[bytes]) -> dict[str, bytes]:
    return {name.decode(): value for name, value in zip(flat[::2], flat[1::2], strict=True)}


def _stored_task(task_id: str, reply: Any) -> StoredTask:
    fields, entries, signals = reply
    known: dict[str, Any] = {
        name: int(value) if _SNAPSHOT_FIELDS[name] is int else value.decode()
        for name, value in _pairs(fields).items()
        if name in _SNAPSHOT_FIELDS
    }
    return StoredTask(Snapshot(task_id, **known), entries, _pairs(signals))
