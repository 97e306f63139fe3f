"""The JSON records that Stepline publishes, in format version 1."""

from typing import Any, Literal

from pydantic import BaseModel

from stepline.schemas.records import JsonBytes

FORMAT_VERSION = 1

Status = Literal["completed", "insufficient_information", "failed", "cancelled"]


class Position(BaseModel):
    topic: str
    partition: int
    offset: int


class Usage(BaseModel):
    """Input tokens include the cached ones."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0


class Outcome(BaseModel):
    """Ends one generation of a task."""

    version: int = FORMAT_VERSION
    task_id: str
    generation: int
    agent: str
    agent_version: str
    event_id: str
    key: JsonBytes
    position: Position
    trace_id: str
    status: Status
    output: Any = None
    cause: str | None = None
    reason: str | None = None
    usage: Usage
    unknown_writes: list[str] = []
    finished_at: str
    omitted: str | None = None


class DeadLetter(BaseModel):
    """A record that could not be handled, with its original bytes."""

    version: int = FORMAT_VERSION
    agent: str
    cause: str
    reason: str
    position: Position
    task_id: str | None = None
    generation: int | None = None
    event_id: str | None = None
    record: dict[str, Any] | None
    omitted: str | None = None


class ParkedTask(BaseModel):
    """Keeps on Kafka an event whose offset is committed while its task is still in Redis."""

    version: int = FORMAT_VERSION
    agent: str
    task_id: str
    event_id: str
    position: Position
    record: dict[str, Any] | None
    omitted: str | None = None


class Request(BaseModel):
    """A question that only a person can answer: may this write go, or did it happen?"""

    version: int = FORMAT_VERSION
    id: str
    kind: Literal["approval", "unknown_write"]
    task_id: str
    agent: str
    event_id: str
    key: str | None
    event: Any
    tool: str
    arguments: Any
    reason: str
    asked_at: str
    group: str | None = None
    expires_at: str | None = None
    idempotency_key: str | None = None
    settles_at: str | None = None
    answer_schema: dict[str, Any] | None
    omitted: str | None = None
