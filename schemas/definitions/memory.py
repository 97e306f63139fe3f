"""How an agent's memory per key is declared."""

from typing import Annotated, Any

from pydantic import Field

from stepline.schemas.support import Expression

from .parts import DAY, EVENT_VARIABLES, Definition, Json, Seconds, rule

MemoryRule = Annotated[Expression, rule(*EVENT_VARIABLES, "memory")]
AfterTaskRule = Annotated[Expression, rule(*EVENT_VARIABLES, "events", "memory", "output")]


class Memory(Definition):
    """A small JSON object for each key, kept in Redis and on `AGENT.memory`. The model, a handler
    and most rules see it as it was before the event.
    """

    initial: dict[str, Json] = {}
    """The fields that a new key starts with."""
    filter: MemoryRule | None = None
    """If this is false, the event is skipped and no model is called. It runs after the agent's own
    `filter`.
    """
    each_event: dict[str, MemoryRule] = {}
    """Sets each named field for every event, whether it is skipped or not."""
    each_task: dict[str, MemoryRule] = {}
    """Sets each named field for every event that is not skipped."""
    after_task: dict[str, AfterTaskRule] = {}
    """Sets each named field once a task has completed."""
    keep_last: int = Field(default=20, ge=1)
    """Each list in the memory keeps only this many of its last items."""
    max_bytes: int = Field(default=64 * 1024, ge=2, le=512 * 1024)
    """The largest memory, as JSON. A larger one fails the task."""
    keep_seconds: Seconds = 30 * DAY
    """A key's memory is forgotten this long after its last change."""

    def trimmed(self, data: dict[str, Any]) -> dict[str, Any]:
        return {k: v[-self.keep_last :] if isinstance(v, list) else v for k, v in data.items()}
