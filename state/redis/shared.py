"""Values that tasks share, and the memories of keys."""

import contextlib

from stepline.schemas.errors import Altered, Erased, Locked
from stepline.schemas.support import clock, exact_json
from stepline.schemas.wire import task_ids
from stepline.state.store import MemoryWrite
from stepline.state.vault import seals
from stepline.state.vault.seals import UNSEALED, Seal
from stepline.state.vault.vault import Vault

from .batching import Argument, Script
from .buckets import Buckets
from .capacity import GUARDED_NAMES


def memory_place(key: bytes) -> str:
    return task_ids.key_hash(key)


class Shared:
    def __init__(self, buckets: Buckets, vault: Vault) -> None:
        self._buckets, self._batcher = buckets, buckets.batcher
        self._vault = vault

    def _key(self, name: str) -> str:
        return f"stepline:{{{self._vault.namespace}:{name}}}:shared"

    async def _get(self, key: str, *field: str) -> bytes | None:
        value: bytes | None = await self._batcher.run(
            Script.of("now", "keeping", "get"), (key,), field
        )
        return value

    async def get(self, name: str) -> bytes | None:
        stored = await self._get(self._key(name))
        return stored and await self._vault.open(stored, name)

    async def as_stored(self, name: str) -> tuple[bytes | None, int]:
        """With the time at which it ends, or 0."""
        script = Script.of("now", "keeping", "lifetime")
        stored, until = await self._batcher.run(script, (self._key(name),), ())
        return stored, until

    async def swap(
        self,
        name: str,
        old: bytes | None,
        new: bytes | None,
        keep_ms: int = 0,
        replicas: int | None = None,
        seal: Seal = UNSEALED,
    ) -> bytes | None:
        new = new and seal.close(new, name)
        while True:
            found = await self.replace(name, old, new, keep_ms, replicas)
            opened = found and await self._vault.open(found, name)
            if found in (new, old) or opened != old:
                return opened
            old = found  # It is the value that was expected, sealed.

    async def replace(
        self,
        name: str,
        old: bytes | None,
        new: bytes | None,
        keep_ms: int = 0,
        replicas: int | None = None,
    ) -> bytes | None:
        """As `swap`, on the stored bytes."""
        script, keys = Script.of("now", "keeping", "swap"), (self._key(name),)
        arguments = (old or b"", new or b"", keep_ms, int(name.startswith(GUARDED_NAMES)))
        return await self._batcher.write(script, keys, arguments, replicas) or None

    def memory_key(self, agent_id: str, key: bytes) -> str:
        gate = task_ids.key_hash(key)
        return f"{self._buckets.prefix(agent_id, task_ids.bucket_of(gate))}m:{gate}"

    async def stored_memory(self, agent_id: str, key: bytes) -> bytes | None:
        return await self._get(self.memory_key(agent_id, key), "value")

    async def recall(self, agent_id: str, key: bytes) -> bytes | None:
        stored = await self.stored_memory(agent_id, key)
        try:
            return stored and await self._vault.open_message(stored, memory_place(key))
        except Erased:
            return None

    async def seal_of_memory(self, agent_id: str, key: bytes) -> Seal | None:
        stored = exact_json.load_stored(await self.stored_memory(agent_id, key) or b"{}")
        with contextlib.suppress(Erased, Locked, Altered):
            if "sealed" in stored:
                return await self._vault.seal_of(seals.label_of(seals.parts_of(stored)[0]))
        return None

    async def restore_memory(
        self, agent_id: str, memory: MemoryWrite, seal: Seal = UNSEALED
    ) -> None:
        # A version is the time of its write.
        left_ms = memory.version + memory.keep_ms - clock.now_ms()
        script = Script.of("now", "keeping", "holdings", "memory", "restore_memory")
        keys = (self.memory_key(agent_id, memory.key),)
        await self._batcher.run(script, keys, memory_arguments(memory, seal, left_ms))


def memory_arguments(memory: MemoryWrite, seal: Seal, keep_ms: int) -> tuple[Argument, ...]:
    value = seal.close_message(memory.value, memory_place(memory.key))
    return memory.version, value, keep_ms, memory.key, " ".join(memory.users), memory.erased
