"""How an agent's memory per key is declared."""

from typing import Annotated, Any

from pydantic import Field

from stepline.schemas.support import Expression

from .parts import DAY, EVENT_VARIABLES, Definition, Json, Seconds, rule

MemoryRule = Annotated[Expression, rule(*EVENT_VARIABLES, "memory")]
AfterTaskRule = Annotated[Expression, rule(*EVENT_VARIABLES, "events", "memory", "output")]


class Memory(Definition):
    initial: dict[str, Json] = {}
    filter: MemoryRule | None = None
    each_event: dict[str, MemoryRule] = {}
    each_task: dict[str, MemoryRule] = {}
    after_task: dict[str, AfterTaskRule] = {}
    keep_last: int = Field(default=20, ge=1)
    max_bytes: int = Field(default=64 * 1024, ge=2, le=512 * 1024)
    keep_seconds: Seconds = 30 * DAY

    def trimmed(self, data: dict[str, Any]) -> dict[str, Any]:
        return {k: v[-self.keep_last :] if isinstance(v, list) else v for k, v in data.items()}
