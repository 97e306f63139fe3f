"""What operators and an agent's workers tell each other: pauses, heartbeats and replays."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from stepline.schemas.support import clock, exact_json
from stepline.schemas.support.iterables import batched

from .batching import Argument, Batcher, Script, pairs
from .bells import Bells

Json = dict[str, Any]
_ALIVE_MS = 10_000
REPLAY_KEPT_MS = 30 * 86_400_000
_DRAFT_KEPT_MS = 3_600_000
_ITEMS_AT_ONCE = 1000


class Control:
    def __init__(self, batcher: Batcher, bells: Bells, namespace: str, agent_id: str) -> None:
        self._batcher = batcher
        self.ring = partial(bells.ring, agent_id)
        self._prefix = f"stepline:{{{namespace}:{agent_id}:control}}:"

    def _do(self, name: str, key: str, *arguments: Argument) -> Any:
        return self._batcher.command(name, self._prefix + key, *arguments)

    async def _hash(self, key: str) -> Json:
        return {
            name: exact_json.load_stored(raw)
            for name, raw in pairs(await self._do("HGETALL", key)).items()
        }

    async def _set(self, key: str, values: Json) -> None:
        fields = [part for name, v in values.items() for part in (name, exact_json.dumps(v))]
        if fields:
            await self._do("HSET", key, *fields)

    async def flags(self) -> Json:
        """`paused`, and by partition what was `read`, is `covered` by a replay, or is to `skip`."""
        return await self._hash("flags")

    async def set_flags(self, values: Json, *, ring: bool = True) -> None:
        await self._set("flags", values)
        if ring:
            await self.ring()

    async def add_order(self, order: bytes) -> None:
        await self._do("SADD", "orders", order)
        await self.ring()

    async def orders(self) -> list[bytes]:
        """The pauses and cancellations that have not been copied to Kafka yet."""
        return list(await self._do("SRANDMEMBER", "orders", _ITEMS_AT_ONCE))

    async def remove_orders(self, orders: list[bytes]) -> None:
        await self._do("SREM", "orders", *orders)

    async def report_status(self, worker: str, status: Json | None, kind: str = "workers") -> None:
        """`kind` is `shadows` for a worker that serves only shadow runs."""
        if status is None:
            await self._do("HDEL", kind, worker)
        else:
            await self._set(kind, {worker: status | {"at": clock.now_ms()}})

    async def workers(self, kind: str = "workers") -> Json:
        found = await self._hash(kind)
        if gone := [name for name, s in found.items() if s["at"] < clock.now_ms() - _ALIVE_MS]:
            await self._do("HDEL", kind, *gone[:_ITEMS_AT_ONCE])
        return {name: status for name, status in found.items() if name not in gone}

    async def note_redriven(self, letter_id: str) -> None:
        await self._do("ZADD", "redriven", clock.now_ms(), letter_id)
        await self._do("ZREMRANGEBYSCORE", "redriven", 0, clock.now_ms() - REPLAY_KEPT_MS)

    async def was_redriven(self, letter_id: str) -> bool:
        return await self._do("ZSCORE", "redriven", letter_id) is not None

    async def note_dismissed(self, letter_id: str, by: str) -> None:
        await self._do("SET", f"dismissed:{letter_id}", by, "PX", REPLAY_KEPT_MS)

    async def dismissed_by(self, letter_id: str) -> str | None:
        by = await self._do("GET", f"dismissed:{letter_id}")
        return None if by is None else str(by.decode())

    async def draft_replay(self, replay_id: str, terms: Json, items: Iterable[bytes]) -> None:
        """Workers do not see it until it is started."""
        total = 0
        for batch in batched(items, _ITEMS_AT_ONCE):
            total = await self._do("RPUSH", f"items:{replay_id}", *batch)
            await self._do("PEXPIRE", f"items:{replay_id}", 2 * _DRAFT_KEPT_MS)
        state = {"id": replay_id, "total": total, "done": 0, "counts": {}, "cancelled_by": None}
        await self._set(f"replay:{replay_id}", terms | state)
        await self._do("PEXPIRE", f"replay:{replay_id}", _DRAFT_KEPT_MS)

    async def start_replay(self, draft: Json, by: str) -> bool:
        """False if the draft has expired."""
        replay_id, now, line = draft["id"], clock.now_ms(), draft.get("for_version", "")
        names = (f"replay:{replay_id}", f"items:{replay_id}", "replays", f"pending:{line}")
        about = (exact_json.dumps(by), exact_json.dumps(clock.to_text(now)))
        is_started = await self._batcher.run(
            Script.of("start_replay"),
            [self._prefix + name for name in names],
            (replay_id, *about, now, REPLAY_KEPT_MS),
        )
        await self.ring()
        return bool(is_started)

    async def replay(self, replay_id: str) -> Json | None:
        return await self._hash(f"replay:{replay_id}") or None

    async def replays(self, limit: int) -> list[Json]:
        await self._do("ZREMRANGEBYRANK", "replays", 0, -1001)
        ids = await self._do("ZREVRANGE", "replays", 0, limit - 1)
        return [replay for raw in ids if (replay := await self.replay(raw.decode()))]

    async def next_replay(self, version: str = "") -> Json | None:
        """The oldest with work left: for any worker, or for those with this agent version."""
        while head := await self._do("LINDEX", f"pending:{version}", 0):
            replay = await self.replay(head.decode())
            if replay and replay["done"] < replay["total"] and not replay["cancelled_by"]:
                return replay
            await self._do("UNLINK", f"items:{head.decode()}")
            await self._do("LREM", f"pending:{version}", 1, head)
        return None

    async def cancel_replay(self, replay_id: str, by: str) -> None:
        await self._set(f"replay:{replay_id}", {"cancelled_by": by})

    async def replay_list(self, name: str, replay_id: str, start: int, count: int) -> list[Json]:
        """Part of its `items`, the `tasks` that it ran, or the `changes` of a shadow run."""
        found = await self._do("LRANGE", f"{name}:{replay_id}", start, start + count - 1)
        return list(map(exact_json.load_stored, found))

    async def remove_changes(self, replay_id: str, is_meant: Callable[[Json], bool]) -> None:
        key, found = f"changes:{replay_id}", list[bytes]()
        for start in range(0, await self._do("LLEN", key), _ITEMS_AT_ONCE):
            batch = await self._do("LRANGE", key, start, start + _ITEMS_AT_ONCE - 1)
            found += (raw for raw in batch if is_meant(exact_json.load_stored(raw)))
        for raw in found:
            await self._do("LREM", key, 0, raw)

    async def advance_replay(
        self, replay: Json, taken: int, counts: Json, changes: Iterable[Json]
    ) -> None:
        found = "changes" if replay["mode"] == "shadow" else "tasks"
        keys = [f"{self._prefix}{name}:{replay['id']}" for name in ("replay", found, "items")]
        arguments = [replay["done"], replay["done"] + taken, exact_json.dumps(counts)]
        arguments += [REPLAY_KEPT_MS, *map(exact_json.dumps, changes)]
        await self._batcher.run(Script.of("advance_replay"), keys, arguments)
