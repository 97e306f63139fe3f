"""How an app is declared, in YAML or in Python."""

import contextlib
import graphlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from pydantic import Field, ValidationInfo, field_validator, model_validator

from stepline.schemas.settings import KafkaNames, namespace
from stepline.schemas.support import exact_json, hosts, secrets

from . import foreign
from .access import Screening
from .agent import Agent
from .console import Console
from .ingest import Route, Stream
from .keywords import AppKeys
from .limits import Quota
from .openapi.imports import Import
from .parts import (
    DAY,
    Backoff,
    Definition,
    Function,
    HeaderName,
    Name,
    Seconds,
    Secret,
    SigningSecret,
)
from .publishing import Destination
from .sources import McpServer
from .tool import Tool

_TOOL_OVERRIDES = ("header_timeout_seconds", "max_retries", "retry_backoff", "max_outage_seconds")


class ToolExecution(Definition):
    """The timeouts and retries of all tools. A tool's own key of the same name wins."""

    timeout_seconds: Seconds = 5
    """How long one attempt of a read may take."""
    header_timeout_seconds: Seconds = 3
    """How long a call may take to connect."""
    write_timeout_seconds: Seconds = 30
    """How long one attempt of a write may take."""
    max_retries: int = Field(default=2, ge=0)
    """How often a failed tool call, handler or step is tried again. A write that may have arrived
    is sent again only if its tool is `idempotent`.
    """
    retry_backoff: Backoff = [1, 5]
    """The seconds to wait before each retry. The last number repeats."""
    max_outage_seconds: Seconds | None = None
    """After waiting this long for a service that is down, a call, step or model turn fails with the
    cause `outage`. By default it waits until the service is back. This never applies to a write
    whose result is unknown.
    """
    idempotency_header: HeaderName = "X-Idempotency-Key"
    """The header that carries each call's idempotency key. By default a write sends the key as
    `Idempotency-Key` too. If you set this key, your header replaces both.
    """
    max_reply_bytes: int = Field(default=10 * 1024 * 1024, gt=0)
    """The largest reply that a tool may give, both before and after decompression."""
    recheck_grant_seconds: Seconds = 60
    """How often a task looks again when it is waiting because its user has not granted access."""
    send_within_seconds: Seconds = 5
    """How soon a write must leave after its intent was journaled. A worker that was frozen for
    longer sends nothing.
    """
    settle_seconds: Seconds = 30
    """How long a write with an unknown result may take to show on its server. Stepline accepts "it
    did not happen" only this long after the deadline for sending, or after the fault if that was
    later. Raise it for a slow server.
    """
    wait_for_replicas: int = Field(default=0, ge=0)
    """How many Redis replicas must have a write's intent before the write is sent, however long
    that takes. With 0, a write waits for one replica if Redis has any, and goes on without one 30
    seconds after the last has gone.
    """

    def backoff_ms(self, attempt: int) -> int:
        return int(1000 * self.retry_backoff[min(attempt, len(self.retry_backoff)) - 1])

    def idempotency_headers(self, tool: Tool) -> list[str]:
        own = [tool.idempotency_header] if tool.idempotency_header else []
        is_named = own or "idempotency_header" in self.model_fields_set
        # This is the one that Stripe and the IETF draft read.
        standard = ["Idempotency-Key"] if tool.effect == "write" and not is_named else []
        return [self.idempotency_header, *own, *standard]

    def for_tool(self, tool: Tool) -> Self:
        """These settings with the tool's own in their place. `timeout_seconds` fits its effect."""
        timeout = self.write_timeout_seconds if tool.effect == "write" else self.timeout_seconds
        own = {name: value for name, value in tool if name in _TOOL_OVERRIDES and value is not None}
        return self.model_copy(update=own | {"timeout_seconds": tool.timeout_seconds or timeout})


class AgentSession(Definition):
    """The limits of each task."""

    max_tool_calls: int = Field(default=10, ge=0)
    """How many tool calls the model loop may make in one task. A turn that would go past this fails
    the task with `too_many_tool_calls`.
    """
    max_parallel_calls: int = Field(default=8, ge=1)
    """How many of a task's calls may run at once."""
    max_children: int = Field(default=1000, ge=0)
    """How many child tasks one task may start. Delegating beyond this fails with
    `too_many_children`.
    """
    max_delegation_depth: int = Field(default=5, ge=0)
    """How deeply child tasks may nest. Delegating beyond this fails with `too_deep`."""
    repeat_window_seconds: float = Field(default=60, ge=0, le=DAY)
    """For this long, a model's second call with the same tool and arguments is refused. A read may
    still be repeated after a write. With 0, a model may repeat its calls.
    """
    idle_ttl_seconds: Seconds = 600
    """A running task that has finished no step for this long is reported as `stalled`."""
    state_backend: Literal["redis"] = "redis"
    """Where tasks are kept. Redis is the only choice."""


class WorkerOptions(Definition):
    """How workers hand over tasks, stop, and recover from a loss of Redis."""

    session_timeout_seconds: float = Field(default=10, ge=1, le=300)
    """How long a worker may be silent before others take its tasks and partitions. It is both
    Kafka's session timeout and the lease on tasks. Brokers usually demand 6 or more.
    """
    drain_seconds: Seconds = 60
    """How long a worker waits for its calls in flight after SIGTERM."""
    rebuild_redis: Literal["automatic", "manual"] = "automatic"
    """Who starts the rebuild after Redis has lost data. With `automatic` a worker does. With
    `manual`, a person runs `stepline replay APP --mode recover`.
    """


class Webhook(Definition):
    """Where Stepline posts each request for a person. A post that fails is tried again, at most
    five minutes apart, while the request is open.
    """

    url: Secret
    """The HTTP or HTTPS URL to post to."""
    secret: SigningSecret | None = None
    """Signs each post as in Standard Webhooks. It is 16 or more bytes in base64."""

    @model_validator(mode="after")
    def _is_http(self) -> Self:
        hosts.check_url(self.url.get_secret_value())
        return self


class App(Definition):
    """An app is a set of agents, the tools that they share, and the settings of both."""

    imports: dict[Name, Import] = {}
    """Each entry makes tools from many operations of an OpenAPI document. In an agent's `tools`,
    the entry's name stands for all of its tools.
    """
    agents: dict[Name, Agent] = Field(min_length=1)
    """The agents, by name. An app needs at least one."""
    tools: dict[Name, Tool] = Field({}, validate_default=True)
    """The tools that agents may list, by name. In Python this can also be a list of `@tool`
    functions. An entry replaces an imported tool of the same name.
    """
    lifespan: Function | None = None
    """A function that opens what tools and handlers share, such as a database pool. It is sync or
    async and yields once, or it returns a context manager. A worker enters it before it reads any
    event, and leaves it when it has drained.
    """
    allowed_hosts: list[str] = []
    """The hosts that tools may reach and that files may come from, each as `HOST` or `HOST:PORT`.
    The list also covers redirects, links to the next page and the URLs of jobs. It cannot restrain
    the code of a Python tool or an MCP server.
    """
    mcp_servers: dict[Name, McpServer] = {}
    """The MCP servers that tools may name, by name. They need the extra `mcp`."""
    quotas: list[Quota] = []
    """Limits on how fast all workers together may call a service or a model."""
    screening: Screening = Field(default_factory=Screening)
    """What Stepline masks or flags in outside text before a model reads it."""
    webhooks: dict[Name, Route] = {}
    """The webhooks that `stepline ingest` receives, each at `POST /webhooks/NAME`."""
    streams: dict[Name, Stream] = {}
    """The event streams and WebSockets that `stepline ingest` copies to topics, by name."""
    console: Console = Field(default_factory=Console)
    """Who may use the web console."""
    approval_webhook: Webhook | None = None
    """Where Stepline posts each request for a person, in addition to publishing it on
    `AGENT.approvals`.
    """
    plain_topics: list[Literal["outcomes", "approvals"]] = []
    """The topics that stay in plain text when encryption is on. Erasing a customer does not reach
    their records.
    """
    tool_execution: ToolExecution = Field(default_factory=ToolExecution)
    """The timeouts and retries of all tools."""
    agent_session: AgentSession = Field(default_factory=AgentSession)
    """The limits of each task."""
    worker: WorkerOptions = Field(default_factory=WorkerOptions)
    """How workers hand over tasks, stop, and recover from a loss of Redis."""

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[AppKeys]) -> None: ...

    @field_validator("tools", mode="before")
    @classmethod
    def _by_name(cls, given: Any) -> Any:
        if not isinstance(given, Sequence) or isinstance(given, str):
            return given
        if not all(isinstance(item, Tool) and item.name for item in given):
            raise ValueError("expected tools by name, or a list of functions marked with @tool")
        return {item.name: item for item in given}

    @field_validator("tools")
    @classmethod
    def _with_imported(cls, own: dict[str, Tool], info: ValidationInfo) -> dict[str, Tool]:
        """An entry of `tools` replaces the imported tool of its name."""
        imports, imported = info.data.get("imports", {}), dict[str, Tool]()
        for name, source in imports.items():
            for taken in sorted(imported.keys() & source.tools.keys()):
                raise ValueError(f"two imports have a tool '{taken}'; give '{name}' a prefix")
            imported |= source.tools
        for taken in imports.keys() & (imported | own).keys():
            raise ValueError(f"'{taken}' names both an import and a tool; rename the import")
        return imported | own

    @field_validator("agents")
    @classmethod
    def _with_imports_named(cls, agents: dict[str, Agent], info: ValidationInfo) -> Any:
        """Among an agent's tools, the name of an import stands for all of its tools."""
        groups = {name: source.tools for name, source in info.data.get("imports", {}).items()}

        def expanded(agent: Agent) -> Agent:
            tools = (tool for name in agent.tools for tool in groups.get(name, [name]))
            return agent.model_copy(update={"tools": list(dict.fromkeys(tools))})

        return {name: expanded(agent) if groups else agent for name, agent in agents.items()}

    @model_validator(mode="after")
    def _agents_have_their_tools(self) -> Self:
        secrets.remember_environment()
        known = ", ".join(self.tools) or "none"
        for name, agent in self.agents.items():
            for wanted in self._callable_by(agent):
                if wanted not in self.tools:
                    raise ValueError(f"agent '{name}' lists the tool '{wanted}'; defined: {known}")
                for other in set(self.tools[wanted].requires) - set(agent.tools):
                    raise ValueError(f"'{wanted}' requires '{other}', which '{name}' does not list")
                for used in self.tools.keys() & {wanted, *self.tools[wanted].helpers}:
                    for scope in set(self.tools[used].scope) - set(agent.identity.scope):
                        raise ValueError(
                            f"'{used}' needs the scope '{scope}'; "
                            f"add it to identity.scope of agent '{name}'"
                        )
            has_records = agent.records or any(self.tools[t].records for t in agent.tools)
            if agent.verdict_schema and not has_records:
                raise ValueError(f"agent '{name}' asks for verdicts, but nothing has 'records'")
        if len({self.agent_id(name) for name in self.agents}) < len(self.agents):
            raise ValueError("two agents have the same 'id'; give each its own")
        return self

    @model_validator(mode="after")
    def _agents_get_work(self) -> Self:
        children = {tool.delegate: name for name, tool in self.tools.items() if tool.delegate}
        for child in sorted(children.keys() - self.agents.keys()):
            known = ", ".join(self.agents)
            raise ValueError(f"tool '{children[child]}' delegates to '{child}'; agents: {known}")
        for name, agent in self.agents.items():
            has_parent = name in children or any(
                other.handler for own, other in self.agents.items() if own != name
            )
            if not (agent.topics or agent.schedule or has_parent):
                raise ValueError(
                    f"agent '{name}' needs 'topics', a 'schedule' or an agent that delegates to it"
                )
            tools = {tool: self.tools[tool] for tool in agent.tools}
            if agent.handler and any(tool.delegate or tool.next_event for tool in tools.values()):
                raise ValueError(
                    f"agent '{name}' has a handler or a durable agent; in a handler, use "
                    "task.delegate and task.next_event in place of such tools"
                )
            stops = agent.stop_stale_writes
            for stopped in stops if isinstance(stops, list) else ():
                tool = tools.get(stopped) or foreign.DECLARED.get(stopped)
                if tool is None or tool.effect != "write":
                    raise ValueError(f"stop_stale_writes names '{stopped}', no write of '{name}'")
        return self

    @model_validator(mode="after")
    def _tools_have_what_they_name(self) -> Self:
        for name, item in self.tools.items():
            for helper in item.helpers:
                if helper not in self.tools or self.tools[helper].effect != "read":
                    raise ValueError(
                        f"tool '{name}' relies on '{helper}', which must be a read tool"
                    )
            with contextlib.suppress(NameError):  # A type may be defined later in its module.
                if item.python:
                    item.signature(name)
            check = item.job.check if item.job else None
            if check and check.url and not self.tools[check.tool].http:
                raise ValueError(f"tool '{name}' checks a URL, which takes an HTTP tool")
            if item.mcp and item.mcp.server not in self.mcp_servers:
                raise ValueError(f"tool '{name}' names '{item.mcp.server}'; add it to mcp_servers")
            if item.mcp and item.auth and not self.mcp_servers[item.mcp.server].url:
                raise ValueError(f"tool '{name}' has 'auth', but a command takes 'env' instead")
        try:
            graphlib.TopologicalSorter({n: t.requires for n, t in self.tools.items()}).prepare()
        except graphlib.CycleError as error:
            raise ValueError(
                f"tools require each other: {' and '.join(error.args[1][1:])}"
            ) from None
        return self

    @model_validator(mode="after")
    def _hosts_are_allowed(self) -> Self:
        if any("/" in host for host in self.allowed_hosts):
            raise ValueError("allowed_hosts takes HOST or HOST:PORT, without a scheme or path")
        allowed = hosts.AllowedHosts(self.allowed_hosts)
        for name, item in self.tools.items():
            oauth = item.auth.oauth if item.auth else None
            server = self.mcp_servers[item.mcp.server] if item.mcp else None
            for url in (
                item.url,
                oauth.token_url if oauth else None,
                server.url if server else None,
            ):
                if url and url not in allowed:
                    host = hosts.origin(url)[1]
                    raise ValueError(f"tool '{name}' calls {host}; add it to allowed_hosts")
        return self

    @model_validator(mode="after")
    def _quotas_apply(self) -> Self:
        models = {m.downstream_name for agent in self.agents.values() for m in agent.models}
        known = models | set(map(self.downstream_of, self.tools))
        known |= {tool.downstream or name for name, tool in foreign.DECLARED.items()}
        for quota in self.quotas:
            # Another framework's model is known only once it is called.
            if ":" in quota.downstream and foreign.IS_IN_USE:
                continue
            if quota.downstream not in known:
                choices = ", ".join(sorted(known))
                raise ValueError(f"a quota names '{quota.downstream}'; downstreams are: {choices}")
            if quota.tokens and quota.downstream not in models:
                raise ValueError(f"'{quota.downstream}' is no model, so count its 'calls'")
        return self

    @staticmethod
    def _callable_by(agent: Agent) -> list[str]:
        return [*agent.tools, *([agent.fallback.tool] if agent.fallback else [])]

    def tools_used_by(self, name: str) -> list[str]:
        """The agent's own tools, and those that Stepline calls on their behalf."""
        own = self._callable_by(self.agents[name])
        return [*own, *(helper for tool in own for helper in self.tools[tool].helpers)]

    def destinations(self, name: str) -> list[Destination]:
        """The user's own topics that an agent writes."""
        by_tools = (self.tools[tool].publish for tool in self.tools_used_by(name))
        return [to for to in (self.agents[name].publish, *by_tools) if to]

    def downstream_of(self, name: str, tool: Tool | None = None) -> str:
        """The service whose quotas and Retry-After a tool shares."""
        tool = tool or self.tools[name]
        own = hosts.host_and_port(tool.url) if tool.url else tool.mcp.server if tool.mcp else name
        return tool.downstream or own

    def agent_id(self, name: str) -> str:
        return self.agents[name].id or name

    def kafka_names(self, name: str) -> KafkaNames:
        return KafkaNames.of(namespace(), name, self.agent_id(name))

    def sources(self, name: str) -> list[str]:
        """The topics that an agent reads.

        One without any reads a topic of its own too, as its group's offsets show a loss of Redis.
        """
        agent = self.agents[name]
        has_own = agent.schedule or not agent.topics
        return [*agent.topics, self.kafka_names(name).ticks] if has_own else agent.topics

    def agent_version(self, name: str) -> str:
        agent = self.agents[name]
        if agent.version:
            return agent.version
        tools = [
            (tool, self.tools[tool].description, self.tools[tool].effect) for tool in agent.tools
        ]
        handler = getattr(agent.handler, "__qualname__", None)
        # A fallback changes no task's steps, so adding one keeps the version.
        model = next(((first.name, first.options) for first in agent.preferred_models), None)
        return exact_json.digest(agent.instructions, model, tools, handler)[:8]

    def may_write(self, name: str) -> bool:
        """A handler's steps and a child can do anything, so they count as writing."""
        tools = [self.tools[tool] for tool in self.tools_used_by(name)]
        writes = any(tool.effect == "write" or tool.delegate for tool in tools)
        return bool(self.agents[name].handler or self.agents[name].publish) or writes
