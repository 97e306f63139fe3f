"""Finds and counts an agent's tasks. Nothing here scans the keyspace."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from stepline.schemas.support import exact_json
from stepline.schemas.wire import task_ids

from .batching import pairs
from .buckets import Buckets

_COUNTED = (
    *("unfinished", "running", "ready", "asking", "in_outage"),
    *("last_minute", "finished", "failed", "insufficient_information"),
)
_TRIMMED_PER_BUCKET = 5


class Indexes:
    """By time: `open`, `due`, `asking`, `outage`, `done`, and `done:STATUS` but completed."""

    def __init__(self, buckets: Buckets, agent_id: str) -> None:
        self._buckets = buckets
        self._agent_id = agent_id

    def _ids(self, bucket: str, members: list[bytes]) -> list[str]:
        return [f"{self._agent_id}-{bucket}-{member[:32].decode()}" for member in members]

    async def _everywhere(self, look: Callable[[str], Awaitable[list[bytes]]]) -> list[str]:
        found = await asyncio.gather(*map(look, task_ids.BUCKETS))
        return [i for pair in zip(task_ids.BUCKETS, found, strict=True) for i in self._ids(*pair)]

    async def _read(self, name: str, bucket: str, key: str, *arguments: str | int) -> list[bytes]:
        return list(await self._buckets.command(name, self._agent_id, bucket, key, *arguments))

    async def _scan(self, bucket: str, key: str, pattern: str) -> list[bytes]:
        cursor, found = b"0", list[bytes]()
        while True:
            cursor, flat = await self._buckets.command(
                "ZSCAN", self._agent_id, bucket, key, cursor, "MATCH", pattern, "COUNT", 5000
            )
            found += flat[::2]
            if cursor == b"0":
                return found

    async def _slices(self, bucket: str) -> Iterator[str]:
        return (f"d:{n.decode()}" for n in await self._read("ZRANGE", bucket, "slices", 0, -1))

    async def newest(self, index: str, start: int, count: int) -> list[tuple[int, str]]:
        """A slice of each bucket's index, newest first, as times and task IDs."""
        return await self._by_time("ZREVRANGE", index, start, start + count - 1)

    async def up_to(self, index: str, at: int, count: int) -> list[tuple[int, str]]:
        """From each bucket, all with this time, and the newest that are older."""
        ask = partial(self._buckets.command_all, "ZREVRANGEBYSCORE", self._agent_id, index)
        same, older = await asyncio.gather(
            ask(at, at, "WITHSCORES"), ask(f"({at}", 0, "WITHSCORES", "LIMIT", 0, count)
        )
        return self._timed(same) + self._timed(older)

    async def oldest(self, index: str, count: int) -> list[tuple[int, str]]:
        """With a count of 0, all."""
        return await self._by_time("ZRANGE", index, 0, count - 1)

    async def _by_time(self, name: str, index: str, first: int, last: int) -> list[tuple[int, str]]:
        replies = await self._buckets.command_all(
            name, self._agent_id, index, first, last, "WITHSCORES"
        )
        return self._timed(replies)

    def _timed(self, replies: dict[str, list[bytes]]) -> list[tuple[int, str]]:
        return [
            (int(at), f"{self._agent_id}-{bucket}-{member}")
            for bucket, flat in replies.items()
            for member, at in pairs(flat).items()
        ]

    async def older_than(self, at: int | None) -> list[str]:
        """Those that began or ended before a time. With None, all."""
        ask = partial(self._buckets.command_all, "ZRANGEBYSCORE", self._agent_id)
        replies = [await ask(index, 0, "+inf" if at is None else at) for index in ("open", "done")]
        return [i for reply in replies for pair in reply.items() for i in self._ids(*pair)]

    async def running(self) -> list[str]:
        async def held(bucket: str) -> list[bytes]:
            workers = await self._read("ZRANGE", bucket, "leases", 0, -1)
            return [
                i for w in workers for i in await self._read("HKEYS", bucket, f"w:{w.decode()}")
            ]

        return await self._everywhere(held)

    async def beginning_with(self, prefix: str) -> list[str]:
        """The tasks in the deduplication window whose hash begins so."""

        async def look(bucket: str) -> list[bytes]:
            found = await self._scan(bucket, "open", f"{prefix}*")
            for key in await self._slices(bucket):
                found += await self._read("ZRANGEBYLEX", bucket, key, f"[{prefix}", f"({prefix}~")
            return found

        return await self._everywhere(look)

    async def with_key(self, key: bytes) -> list[str]:
        gate = task_ids.key_hash(key)
        bucket = task_ids.bucket_of(gate)
        found = await self._buckets.run("open_with_key", self._agent_id, bucket, gate)
        for markers in await self._slices(bucket):
            found += await self._scan(bucket, markers, f"*,{gate[:6]},*")
        return self._ids(bucket, found)

    async def in_trace(self, trace_id: str) -> list[str]:
        carried = await self._everywhere(lambda b: self._read("SMEMBERS", b, f"r:{trace_id}"))
        return carried + await self.beginning_with(trace_id)

    async def counts(self) -> dict[str, int]:
        ages, *columns = zip(*await self._buckets.on_all("count", self._agent_id), strict=True)
        found = dict(zip(_COUNTED, map(sum, columns), strict=True))
        found["waiting"] = found["unfinished"] - found["running"] - found["ready"]
        return found | {"oldest_unfinished_seconds": max(ages) // 1000}

    async def trim(self) -> int:
        """Drop some of the oldest finished journals. Returns how many."""
        return sum(await self._buckets.on_all("trim", self._agent_id, _TRIMMED_PER_BUCKET))

    async def unfinished_bytes(self) -> int:
        return sum(await self._buckets.on_all("weigh", self._agent_id))

    async def costs(self, day: int) -> list[tuple[list[str | None], list[int]]]:
        """The rows of a day since the epoch, as labels and numbers. Labels may repeat."""
        replies = await self._buckets.command_all("HGETALL", self._agent_id, f"c:{day}")
        rows = (row for flat in replies.values() for row in pairs(flat).items())
        return [(exact_json.loads(name), list(map(int, sums.split()))) for name, sums in rows]
