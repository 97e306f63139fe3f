"""What each tool's replies have looked like: contract violations, and new fields."""

from collections.abc import Collection, Sequence
from typing import Any

from stepline.schemas.support import clock, exact_json

from .batching import Argument, Batcher, Script

MAX_FIELDS = 1000
_MAX_FINDINGS = 100
_MAX_TASKS = 100_000
_KEEP_MS = 30 * 86_400_000


class Drift:
    def __init__(self, batcher: Batcher, client: Any, namespace: str) -> None:
        self._batcher = batcher
        self._client = client
        self._prefix = f"stepline:{{{namespace}:drift}}:"

    def _keys(self, tool: str) -> list[str]:
        return [f"{self._prefix}{part}:{tool}" for part in ("fields", "findings", "tasks")]

    async def _register(self, tool: str) -> None:
        await self._batcher.command("SADD", f"{self._prefix}tools", tool)

    async def note_fields(self, tool: str, paths: Collection[str]) -> None:
        arguments: list[Argument] = [clock.now_ms(), MAX_FIELDS, *paths]
        await self._batcher.run(Script.of("note_fields"), self._keys(tool)[:1], arguments)
        await self._register(tool)

    async def note_violation(
        self, tool: str, findings: Collection[Sequence[str]], task_id: str, trace_id: str
    ) -> None:
        names = {exact_json.dumps(list(finding)) for finding in findings}
        arguments: list[Argument] = [clock.now_ms(), task_id, trace_id]
        arguments += [_MAX_FINDINGS, _MAX_TASKS, _KEEP_MS, *names]
        await self._batcher.run(Script.of("note_violation"), self._keys(tool)[1:], arguments)
        await self._register(tool)

    async def tools(self) -> list[str]:
        return sorted(name.decode() for name in await self._client.smembers(f"{self._prefix}tools"))

    async def report(self, tool: str) -> dict[str, Any]:
        fields, findings, tasks = self._keys(tool)
        noted = {k.decode(): v.decode() for k, v in (await self._client.hgetall(findings)).items()}
        names = [key.removeprefix("count ") for key in noted if key.startswith("count ")]
        seen = sorted(
            (int(at), p.decode()) for p, at in (await self._client.hgetall(fields)).items()
        )
        return {
            "tool": tool,
            "violations": [_violation(name, noted) for name in sorted(names)],
            "affected_tasks": await self._client.zcard(tasks),
            "new_fields": [
                {"path": path, "first_at": clock.to_text(at)} for at, path in seen if at
            ],
        }

    async def affected(self, tool: str) -> list[str]:
        """Oldest first, so that retrying them keeps the order of each key."""
        return [task.decode() for task in await self._client.zrange(self._keys(tool)[2], 0, -1)]

    async def forget_task(self, tool: str, task_id: str) -> None:
        await self._client.zrem(self._keys(tool)[2], task_id)

    async def acknowledge(self, tool: str) -> None:
        """Forget the violations, and make every field seen so far part of the baseline."""
        fields, findings, tasks = self._keys(tool)
        await self._client.delete(findings, tasks)
        if paths := await self._client.hkeys(fields):
            await self._client.hset(fields, mapping=dict.fromkeys(paths, 0))


def _violation(name: str, noted: dict[str, str]) -> dict[str, Any]:
    last_at, task_id, trace_id = noted[f"last {name}"].split()
    return dict(zip(("path", "expected", "actual"), exact_json.loads(name), strict=True)) | {
        "count": int(noted[f"count {name}"]),
        "first_at": clock.to_text(int(noted[f"first {name}"])),
        "last_at": clock.to_text(int(last_at)),
        "last_task_id": task_id,
        "correlation_id": trace_id,
    }
