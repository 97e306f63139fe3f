"""How full Redis is, and what it has evicted."""

import asyncio
import re
from typing import Any

from stepline.schemas import settings
from stepline.schemas.errors import Held
from stepline.schemas.support import clock

from . import connection
from .batching import Batcher, Script

# What a write's safety rests on: business keys and job callbacks, markers, and a key's memory.
GUARDED_NAMES = ("write:", "job:")
_GUARD = re.compile(r"(:(write|job):[^}]*\}:shared|\}:(d:\d+|slices|m:\w+))(:until)?$")
_RECHECK_SECONDS = 5
_SCANNED_AT_ONCE = 1000


class Capacity:
    def __init__(self, batcher: Batcher, client: Any, namespace: str) -> None:
        self._batcher = batcher
        self._client = client
        self._namespace = namespace
        self._key = f"stepline:{{{namespace}}}:evictions"
        self.policy = "noeviction"
        # Of the fullest node. A limit of 0 is none.
        self.used_bytes = self.max_bytes = 0
        self.nodes = 1
        self._servers: object = None
        self._evicted_keys: int | None = None
        self._evicted_at = 0

    async def measure(self) -> None:
        """Raises one of `connection.FAULTS` if Redis does not answer."""
        nodes = await connection.info(self._client, "server", "memory", "stats")
        policies = sorted(node.get("maxmemory_policy", "noeviction") for node in nodes)
        self.policy = next((p for p in policies if p != "noeviction"), "noeviction")
        self._batcher.evicts = self.policy != "noeviction"
        sizes = [
            (n["used_memory"] - n.get("mem_not_counted_for_evict", 0), n.get("maxmemory", 0))
            for n in nodes
        ]
        self.used_bytes, self.max_bytes = max(sizes, key=lambda s: s[0] / s[1] if s[1] else 0)
        servers = sorted(str(node.get("run_id")) for node in nodes)
        self._batcher.disruptions += servers != (self._servers or servers)
        self._servers, self.nodes = servers, len(nodes)
        await self._note_evictions(sum(node.get("evicted_keys", 0) for node in nodes))

    async def _note_evictions(self, count: int) -> None:
        evicts_any = self.policy.startswith("allkeys")
        if evicts_any and self._evicted_keys is not None and count > self._evicted_keys:
            self._evicted_at = clock.now_ms()
        self._evicted_keys, seen_at = count, self._evicted_at
        arguments = (count, int(evicts_any), seen_at)
        at = await self._batcher.run(Script.of("now", "evictions"), (self._key,), arguments)
        if self._evicted_at == seen_at:
            self._evicted_at = at

    @property
    def may_have_evicted(self) -> bool:
        """Whether a loss may be an eviction, which a rebuild would only bring about again."""
        return bool(self._evicted_at or (self.policy.startswith("allkeys") and self._evicted_keys))

    @property
    def eviction(self) -> str | None:
        """Why writes are paused, if they are."""
        if not self._evicted_at:
            return None
        return (
            f"Writes are paused: Redis has evicted keys (its policy is {self.policy}), "
            "perhaps some that keep a write from happening twice. Set maxmemory-policy noeviction, "
            f"then run `stepline replay {settings.app_reference()} --mode recover`."
        )

    async def check_guards(self) -> None:
        if self.policy.startswith("allkeys") or self._evicted_at:
            try:
                await self.measure()
            except connection.FAULTS:
                raise Held("Redis does not say what it has evicted", retry_after=1) from None
            if self.eviction:
                raise Held(self.eviction, retry_after=_RECHECK_SECONDS)

    async def forget_evictions(self) -> None:
        """A rebuild has begun, which restores what was evicted."""
        await self.measure()
        await self._batcher.command("HSET", self._key, "rebuilt_at", clock.now_ms() + 1)

    async def tend_guards(self) -> None:
        """Remove or restore their TTLs, as the policy demands, and drop those that have ended."""
        script, pattern = Script.of("now", "keeping", "guard"), f"stepline:{{{self._namespace}:*"
        pending = []
        async for raw in self._client.scan_iter(match=pattern, count=_SCANNED_AT_ONCE):
            if _GUARD.search(key := raw.decode()):
                pending.append(self._batcher.run(script, (key.removesuffix(":until"),), ()))
            if len(pending) >= _SCANNED_AT_ONCE:
                await asyncio.gather(*pending)
                pending.clear()
        await asyncio.gather(*pending)
