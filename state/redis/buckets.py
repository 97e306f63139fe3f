"""Where an agent's keys are, and how a script is run on one bucket of them."""

import asyncio
from functools import cache
from typing import Any

from stepline.schemas.wire import task_ids

from .batching import Argument, Batcher, Late, Script

_HELPERS = {
    "claim": ("intact", "witnessed", "keeping", "markers", "holdings", "creation", "relatives"),
    **dict.fromkeys(("release", "signal", "newcomers"), ("relatives",)),
    "reserve": ("keeping", "markers"),
    "restore": ("keeping", "markers", "holdings", "creation"),
    "close": ("intact", "witnessed", "keeping", "markers", "holdings", "costs"),
    "read": ("keeping", "markers"),
    "status": ("keeping", "markers"),
    "mark": ("keeping", "markers", "holdings"),
    **dict.fromkeys(("adopt", "note_holding"), ("holdings",)),
    "attest": ("intact", "witnessed"),
    "verify": ("intact",),
    "add_costs": ("costs",),
}


@cache
def _script(name: str) -> Script:
    return Script.of("now", "prelude", *_HELPERS.get(name, ()), name)


class Buckets:
    def __init__(self, batcher: Batcher, namespace: str) -> None:
        self.batcher = batcher
        self._namespace = namespace

    def prefix(self, agent_id: str, bucket: str) -> str:
        return f"stepline:{{{self._namespace}:{agent_id}:{bucket}}}:"

    def run(
        self, name: str, agent_id: str, bucket: str, *arguments: Argument, late: Late = tuple
    ) -> Any:
        prefix = self.prefix(agent_id, bucket)
        return self.batcher.run(_script(name), (prefix, f"{prefix}due"), arguments, late)

    def on_task(self, name: str, task_id: str, *arguments: Argument, late: Late = tuple) -> Any:
        agent_id, bucket, local_id = task_ids.split(task_id)
        prefix = self.prefix(agent_id, bucket)
        keys = (prefix, f"{prefix}t:{local_id}")
        return self.batcher.run(_script(name), keys, (local_id, *arguments), late)

    async def on_all(self, name: str, agent_id: str, *arguments: Argument) -> list[Any]:
        runs = (self.run(name, agent_id, bucket, *arguments) for bucket in task_ids.BUCKETS)
        return await asyncio.gather(*runs)

    def command(self, name: str, agent_id: str, bucket: str, key: str, *arguments: Argument) -> Any:
        return self.batcher.command(name, self.prefix(agent_id, bucket) + key, *arguments)

    async def command_all(
        self, name: str, agent_id: str, key: str, *arguments: Argument
    ) -> dict[str, Any]:
        runs = (self.command(name, agent_id, b, key, *arguments) for b in task_ids.BUCKETS)
        return dict(zip(task_ids.BUCKETS, await asyncio.gather(*runs), strict=True))
