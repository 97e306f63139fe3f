"""How an app and its agents are declared, in YAML or in Python."""

import inspect
from collections.abc import Sequence
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PlainValidator, field_validator, model_validator

from stepline.schemas import exact_json
from stepline.schemas.definition_parts import (
    DAY,
    Definition,
    Function,
    Name,
    Pointer,
    Seconds,
    Secret,
    ShapeSource,
    SigningSecret,
    rule,
)
from stepline.schemas.expressions import Expression
from stepline.schemas.tool_definition import Tool

TopicName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")]


class ToolExecution(Definition):
    timeout_seconds: Seconds = 5
    header_timeout_seconds: Seconds = 3
    write_timeout_seconds: Seconds = 30
    max_retries: int = Field(default=2, ge=0)
    retry_backoff: list[Annotated[float, Field(ge=0, le=DAY)]] = Field(default=[1, 5], min_length=1)
    idempotency_header: str = Field(default="X-Idempotency-Key", pattern=r"^[A-Za-z0-9_-]+$")
    send_within_seconds: Seconds = 5
    settle_seconds: Seconds = 30
    wait_for_replicas: int = Field(default=0, ge=0)

    def backoff_ms(self, attempt: int) -> int:
        return int(1000 * self.retry_backoff[min(attempt, len(self.retry_backoff)) - 1])


class AgentSession(Definition):
    max_tool_calls: int = Field(default=10, ge=0)
    idle_ttl_seconds: Seconds = 600
    state_backend: Literal["redis"] = "redis"


class WorkerOptions(Definition):
    session_timeout_seconds: float = Field(default=10, ge=1, le=300)
    drain_seconds: Seconds = 60


class Webhook(Definition):
    url: Secret
    secret: SigningSecret | None = None

    @model_validator(mode="after")
    def _is_http(self) -> Self:
        _check_url(self.url.get_secret_value())
        return self


def _check_url(text: str) -> None:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("expected a URL that starts with http:// or https://")


class Model(Definition):
    """A chat model. The name is `openai:MODEL` or `anthropic:MODEL`."""

    name: str
    base_url: str | None = None
    api_key: Secret | None = None
    context_tokens: int | None = Field(default=None, gt=0)
    max_output_tokens: int | None = Field(default=None, gt=0)
    timeout_seconds: Seconds = 120
    max_retries: int = Field(default=2, ge=0)
    detect_truncation: bool = True
    options: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @field_validator("name")
    @classmethod
    def _has_provider(cls, name: str) -> str:
        provider, _, model = name.partition(":")
        if provider not in ("openai", "anthropic") or not model:
            raise ValueError(
                "expected openai:MODEL or anthropic:MODEL; "
                "for any compatible server, use openai:MODEL with base_url"
            )
        return name

    @field_validator("base_url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        if url is not None:
            _check_url(url)
        return url


def _start(given: Any) -> Any:
    if given in ("earliest", "latest"):
        return given
    try:
        moment = datetime.fromisoformat(given.isoformat() if isinstance(given, date) else given)
    except (TypeError, ValueError):
        raise ValueError("expected earliest, latest, or a time like 2026-01-31T09:00:00Z") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


class Agent(Definition):
    """What to do with each event of some topics: a model loop, or a handler function."""

    topics: list[TopicName] = Field(min_length=1)
    id: Name | None = None
    version: str | None = Field(default=None, coerce_numbers_to_str=True)
    start: Annotated[str | datetime, PlainValidator(_start)] | None = None
    event_id: list[Pointer] = []
    event_schema: ShapeSource | None = None
    filter: Annotated[Expression, rule("event", "key", "attributes")] | None = None
    instructions: str = ""
    model: Model | None = None
    tools: list[Name] = []
    handler: Function | None = None
    output_schema: ShapeSource | None = None
    max_output_retries: int = Field(default=2, ge=0)
    max_tool_calls: int | None = Field(default=None, ge=0)
    max_in_flight: int = Field(default=100, ge=1)
    max_event_bytes: int = Field(default=1024 * 1024, ge=1)
    max_key_queue: int = Field(default=1000, ge=1)
    hold_key_while_waiting: bool = True
    deduplicate_seconds: Seconds = 7 * DAY
    keep_journal_seconds: Seconds = DAY

    @field_validator("event_id", "topics", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("tools", mode="before")
    @classmethod
    def _names_only(cls, given: Any) -> Any:
        if isinstance(given, list) and any(isinstance(item, Tool) for item in given):
            raise ValueError("list tools by name here, and give the tools themselves to the App")
        return given

    @model_validator(mode="after")
    def _has_something_to_run(self) -> Self:
        if self.handler is None and not (self.model and self.instructions):
            raise ValueError("an agent needs 'instructions' and 'model', or a 'handler'")
        if self.handler and not inspect.iscoroutinefunction(self.handler):
            raise ValueError("the handler must be declared as `async def name(task)`")
        return self


class App(Definition):
    """Agents and the tools that they share."""

    agents: dict[Name, Agent] = Field(min_length=1)
    tools: dict[Name, Tool] = {}
    allowed_hosts: list[str] = []
    approval_webhook: Webhook | None = None
    tool_execution: ToolExecution = Field(default_factory=ToolExecution)
    agent_session: AgentSession = Field(default_factory=AgentSession)
    worker: WorkerOptions = Field(default_factory=WorkerOptions)

    @field_validator("tools", mode="before")
    @classmethod
    def _by_name(cls, given: Any) -> Any:
        if not isinstance(given, Sequence) or isinstance(given, str):
            return given
        if not all(isinstance(item, Tool) and item.name for item in given):
            raise ValueError("expected tools by name, or a list of functions marked with @tool")
        return {item.name: item for item in given}

    @model_validator(mode="after")
    def _references_resolve(self) -> Self:
        known = ", ".join(self.tools) or "none"
        for name, agent in self.agents.items():
            for wanted in agent.tools:
                if wanted not in self.tools:
                    raise ValueError(f"agent '{name}' lists the tool '{wanted}'; defined: {known}")
        if len({self.agent_id(name) for name in self.agents}) < len(self.agents):
            raise ValueError("two agents have the same 'id'; give each its own")
        allowed = {host.lower() for host in self.allowed_hosts}
        if any("/" in host for host in allowed):
            raise ValueError("allowed_hosts takes HOST or HOST:PORT, without a scheme or path")
        for name, item in self.tools.items():
            for helper in item.helpers:
                if helper not in self.tools or self.tools[helper].effect != "read":
                    raise ValueError(
                        f"tool '{name}' relies on '{helper}', which must be a read tool"
                    )
            url = urlsplit(item.request_line[1]) if item.http else None
            if url and not allowed & {url.hostname, url.netloc.lower()}:
                raise ValueError(f"tool '{name}' calls {url.hostname}; add it to allowed_hosts")
        return self

    def agent_id(self, name: str) -> str:
        return self.agents[name].id or name

    def agent_version(self, name: str) -> str:
        agent = self.agents[name]
        if agent.version:
            return agent.version
        tools = [
            (tool, self.tools[tool].description, self.tools[tool].effect) for tool in agent.tools
        ]
        handler = getattr(agent.handler, "__qualname__", None)
        model = agent.model.name if agent.model else None
        return exact_json.digest(agent.instructions, model, tools, handler)[:8]

    def may_write(self, name: str) -> bool:
        """A handler's steps can do anything, so it counts as writing."""
        agent = self.agents[name]
        return bool(agent.handler) or any(self.tools[t].effect == "write" for t in agent.tools)
