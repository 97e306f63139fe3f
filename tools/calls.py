"""One call of one tool by one task, as the parts of the gateway see it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Protocol

from stepline.schemas.definitions import Agent, Tool, ToolExecution
from stepline.schemas.definitions.signatures import CallContext
from stepline.schemas.errors import StepFailed
from stepline.schemas.wire import Event
from stepline.state.journal.entries import Asked
from stepline.state.runs import Run

from . import questions
from .contracts.check import ContractCheck
from .contracts.drift import DriftWatch
from .downstream.breaker import CircuitBreaker
from .downstream.credentials import Credentials
from .downstream.quotas import Limiter
from .kinds.invoker import Invoker
from .policy.screening import Screen

FALLBACK_PATH = "/fallback"
PUBLISH_PATH = "/publish"
_ANY_KEY = "0" * 32
_EVENTS_SHOWN = 20


@dataclass(slots=True)
class ReadyTool:
    definition: Tool
    execution: ToolExecution
    invoker: Invoker
    contract: ContractCheck
    credentials: Credentials | None
    limiter: Limiter
    breaker: CircuitBreaker
    drift: DriftWatch

    def check(self, arguments: Any) -> None:
        try:
            self.invoker.check(self.with_key(arguments, _ANY_KEY))
        except ValueError as error:
            raise StepFailed(f"Invalid arguments: {error}", cause="invalid_arguments") from None

    def with_key(self, arguments: Any, key: str) -> Any:
        """The arguments as they are sent, if the tool takes its idempotency key among them."""
        place = self.definition.key_place
        return _with_value(arguments, place, key) if place else arguments

    def without_bound(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value for name, value in arguments.items() if name not in self.definition.bind
        }

    @property
    def description(self) -> str:
        meanings = self.contract.null_meanings.items()
        notes = "".join(f"\nIn the result, null in {name} means: {text}" for name, text in meanings)
        return ((self.definition.description or self.invoker.description) + notes).strip()

    @property
    def hidden_parameters(self) -> set[str | None]:
        """A model chooses no bound argument, page or idempotency key."""
        tool, records = self.definition, self.definition.records
        page = records.next.parameter if records and records.next else None
        return {*tool.supplied, page, tool.described.key_header if tool.described else None}


def _with_value(within: Any, place: tuple[str, ...], value: str) -> Any:
    if not place:
        return value
    if not isinstance(within, dict | None):
        raise ValueError(f"the idempotency key needs an object to go in, as '{place[0]}'")
    within = within or {}
    return within | {place[0]: _with_value(within.get(place[0]), place[1:], value)}


class Relatives(Protocol):
    """What calls need of the key's later events and of children."""

    async def has_newer_event(self) -> bool: ...

    async def perform(self, call: "Call", tool: Tool) -> Any:
        """The result of a tool that the task serves itself."""


@dataclass(slots=True)
class Call:
    run: Run
    event: Event
    agent: Agent
    relatives: Relatives
    screen: Screen
    resources: Any
    # The latest result of each tool in this task.
    results: dict[str, Any]
    # Calls a read tool on this call's behalf. Takes this call, a path, the tool and its arguments.
    read_with: Callable[..., Awaitable[Any]]
    execution: ToolExecution
    path: str
    round: int
    name: str
    arguments: Any
    idempotency_key: str
    # Whether a person has approved these very arguments already.
    is_approved: bool = False

    @property
    def is_closing(self) -> bool:
        """Whether Stepline makes the call as a task ends, and neither a model nor a handler."""
        return self.path in (FALLBACK_PATH, PUBLISH_PATH)

    def variables(self, **more: Any) -> dict[str, Any]:
        """What a rule can see."""
        own = {"arguments": self.arguments, "idempotency_key": self.idempotency_key}
        return task_variables(self.run, self.event, self.results) | own | more

    async def ask(self, question: Asked, expires_at: int | None) -> None:
        question.tool, question.round, question.arguments = self.name, self.round, self.arguments
        if self.event.joined:
            question.joined_events = [later.data for later in self.event.joined[-_EVENTS_SHOWN:]]
        await questions.ask(self.run, question, expires_at)

    def context(self, tool: Tool) -> CallContext:
        task_id, identity = self.event.task_id, self.event.identity
        headers = {
            "traceparent": self.event.traceparent(self.run.journal.generation, self.path),
            "X-Agent-Task-Id": task_id,
            "X-Agent-Tool": self.name,
            "X-Agent-Round": str(self.round),
            **dict.fromkeys(self.execution.idempotency_headers(tool), self.idempotency_key),
        }
        who = (identity.user, identity.tenant, tuple(tool.scope) or identity.scope)
        what = (task_id, self.name, self.round, self.idempotency_key, headers)
        return CallContext(*what, *who, resources=self.resources)


def task_variables(run: Run, event: Event, results: dict[str, Any]) -> dict[str, Any]:
    return {
        "event": event.data,
        "events": event.all_data,
        "key": event.record.key_text,
        "identity": event.identity.for_rules,
        "results": results,
        "memory": event.memory,
        "now": datetime.fromtimestamp(run.journal.now_ms() / 1000, UTC),
    }
