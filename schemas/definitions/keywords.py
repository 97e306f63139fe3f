"""The keys of the definitions as a type checker sees them, with the short forms that they take.

pydantic alone would allow only what a key is once it has been read. A test keeps both in step.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Required, TypedDict

from pydantic import BaseModel

if TYPE_CHECKING:
    from .agent import Agent
    from .model import Model
    from .tool import Tool

Block = Mapping[str, Any] | BaseModel
Rule = str | Callable[..., Any]
Schema = Mapping[str, Any] | type[BaseModel] | str


class ModelKeys(TypedDict, total=False):
    name: Required[str]
    api: Literal["responses", "chat"] | None
    base_url: str | None
    api_key: Any
    token: Callable[[], str | Awaitable[str]] | str | None
    headers: Mapping[str, str]
    region: str | None
    project: str | None
    provider: object
    context_tokens: int | None
    max_output_tokens: int | None
    timeout_seconds: float
    max_retries: int
    detect_truncation: bool
    prompt_caching: bool
    downstream: str | None
    prices: Block | None
    options: Mapping[str, Any]


class AgentKeys(TypedDict, total=False):
    topics: Sequence[str]
    schedule: str | None
    timezone: str
    missed_ticks: Literal["latest", "all", "skip"]
    overlapping_ticks: Literal["queue", "skip", "run"]
    id: str | None
    version: str | float | None
    start: str | date | None
    value_schema: str | Path | None
    key_schema: str | Path | None
    decoder: Callable[..., Any] | str | None
    debezium: bool
    event_id: Sequence[str]
    event_schema: Schema | Path | None
    filter: Rule | None
    identity: Block
    task_type: Rule | None
    records: Block | None
    attachments: Rule | None
    latest_only: bool
    max_age_seconds: float | None
    debounce_seconds: float | None
    debounce_max_seconds: float | None
    debounce_max_events: int
    stop_stale_writes: bool | Sequence[str]
    memory: Block | None
    instructions: str
    model: "Model | Mapping[str, Any] | str | Sequence[Model | Mapping[str, Any] | str] | None"
    tools: Sequence[str]
    handler: Callable[[Any], Awaitable[Any]] | str | None
    output_schema: Schema | None
    verdict_schema: Schema | None
    fallback: Block | None
    publish: Block | None
    capture: bool
    max_output_retries: int
    max_tool_calls: int | None
    max_writing_tasks_per_hour: int | None
    budgets: Sequence[Block]
    max_in_flight: int
    max_event_bytes: int
    max_key_queue: int
    max_parked_in_outage: int
    hold_key_while_waiting: bool
    deduplicate_seconds: float
    keep_journal_seconds: float


class FunctionKeys(TypedDict, total=False):
    """Those that `@tool` takes beside the effect."""

    name: str | None
    description: str
    contract: Block | Literal["unchecked"]
    records: Block | None
    optional: bool
    auth: Block | None
    scope: Sequence[str]
    bind: Mapping[str, Rule]
    requires: Sequence[str]
    instead: str | None
    cache: float | None
    downstream: str | None
    timeout_seconds: float | None
    header_timeout_seconds: float | None
    max_retries: int | None
    retry_backoff: Sequence[float] | None
    max_outage_seconds: float | None
    idempotent: bool
    idempotent_for_seconds: float
    idempotency_header: str | None
    idempotency_parameter: str | None
    lookup: Block | None
    business_key: Rule | None
    business_key_seconds: float
    approval: Block | Literal["always", "never"]
    job: Block | None


class ToolKeys(FunctionKeys, total=False):
    effect: Literal["read", "write"]
    http: str | None
    openapi: Block | None
    python: Callable[..., Any] | str | None
    mcp: Block | str | None
    smtp: Block | None
    publish: Block | None
    delegate: str | None
    next_event: Block | None
    parameters: Mapping[str, Any] | None
    headers: Mapping[str, str]
    query: Mapping[str, Any]
    body: Any
    form: Any
    reply: Literal["json", "text", "file"]


class AppKeys(TypedDict, total=False):
    agents: "Required[Mapping[str, Agent | Mapping[str, Any]]]"
    tools: "Mapping[str, Tool | Mapping[str, Any]] | Sequence[Tool]"
    imports: Mapping[str, Block]
    lifespan: Callable[[], Any] | str | None
    allowed_hosts: Sequence[str]
    mcp_servers: Mapping[str, Block]
    quotas: Sequence[Block]
    screening: Block
    webhooks: Mapping[str, Block]
    streams: Mapping[str, Block]
    console: Block
    approval_webhook: Block | None
    plain_topics: Sequence[Literal["outcomes", "approvals"]]
    tool_execution: Block
    agent_session: Block
    worker: Block
