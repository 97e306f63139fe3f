"""The JSON records that Stepline publishes, in format version 1."""

from typing import Any, Literal

from pydantic import BaseModel

from .records import JsonBytes

FORMAT_VERSION = 1

Status = Literal["completed", "insufficient_information", "failed", "cancelled"]


class Position(BaseModel):
    topic: str
    partition: int
    offset: int


class Usage(BaseModel):
    """Input tokens include those that were read from the cache, and those written to it."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    lost_calls: int = 0


class RecordCounts(BaseModel):
    """How many records of one list were found at each hop."""

    source: str
    step: str
    at_source: int
    after_contract: int
    in_requests: int
    in_answer: int
    shown_as: Literal["whole", "slim", "batches"] | None


class Verdict(BaseModel):
    source: str
    id: str
    verdict: Any


class Outcome(BaseModel):
    """Ends one generation of a task."""

    version: int = FORMAT_VERSION
    task_id: str
    generation: int
    agent: str
    agent_version: str
    replay: str | None = None
    event_id: str
    key: JsonBytes
    position: Position
    trace_id: str
    user: str | None = None
    tenant: str | None = None
    task_type: str | None = None
    parent_task_id: str | None = None
    joined_event_ids: list[str] = []
    status: Status
    output: Any = None
    cause: str | None = None
    reason: str | None = None
    usage: Usage
    unknown_writes: list[str] = []
    records: list[RecordCounts] = []
    verdicts: list[Verdict] | None = None
    finished_at: str
    omitted: str | None = None


class Skip(BaseModel):
    """An event that was passed over because of its neighbours, or joined another's task."""

    version: int = FORMAT_VERSION
    task_id: str
    generation: int
    agent: str
    event_id: str
    key: JsonBytes
    position: Position
    trace_id: str
    status: Literal["skipped"] = "skipped"
    cause: Literal["filtered", "superseded", "too_old", "joined"]
    joined_task_id: str | None = None
    reason: str
    finished_at: str


class Gap(BaseModel):
    """Messages of a stream that its source did not, or may not have, delivered."""

    version: int = FORMAT_VERSION
    stream: str
    at: str
    reason: str
    after_cursor: Any = None
    first_missing: int | None = None
    last_missing: int | None = None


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
    """A question that only a person can answer, such as whether a write may go."""

    version: int = FORMAT_VERSION
    id: str
    kind: Literal["approval", "unknown_write", "confirmation", "budget"]
    task_id: str
    agent: str
    event_id: str
    key: str | None
    event: Any
    joined_events: list[Any] = []
    tool: str | None = None
    round: int | None = None
    arguments: Any = None
    data: Any = None
    reason: str
    asked_at: str
    group: str | None = None
    expires_at: str | None = None
    idempotency_key: str | None = None
    settles_at: str | None = None
    answer_schema: dict[str, Any] | None = None
    omitted: str | None = None


class Decision(BaseModel):
    """A person's answer. `happened` is for a write in doubt, and `approved` for the rest."""

    by: str
    approved: bool = False
    happened: bool | None = None
    reason: str | None = None
    # What the person gave in place of a write's arguments, a read's reply or a write's result.
    arguments: Any = None
    data: Any = None
    result: Any = None


class AuditRecord(BaseModel):
    """One call, refusal, question, decision or erasure. It holds no arguments and no data."""

    version: int = FORMAT_VERSION
    id: str
    at: str
    action: Literal["call", "refusal", "request", "decision", "erasure"]
    task_id: str
    agent: str
    trace_id: str
    user: str | None
    tenant: str | None
    scope: list[str]
    step: str
    tool: str | None
    round: int | None
    result: str
    by: str | None = None


class ErasureRecord(AuditRecord):
    """On the audit topic. It concerns no one task, so `task_id` is empty."""

    receipt: dict[str, Any]
