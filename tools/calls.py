"""One call of one tool by one task, as the parts of the gateway see it."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from stepline.schemas.definitions.agent import Agent
from stepline.schemas.definitions.app import ToolExecution
from stepline.schemas.definitions.tool import Tool
from stepline.schemas.errors import StepFailed
from stepline.schemas.support import expressions
from stepline.schemas.support.expressions import Expression
from stepline.schemas.wire.events import Event
from stepline.state.runs.run import Run
from stepline.tools.contracts.check import ContractCheck
from stepline.tools.contracts.drift import DriftWatch
from stepline.tools.downstream.breaker import CircuitBreaker
from stepline.tools.downstream.credentials import Credentials
from stepline.tools.downstream.quotas import Limiter
from stepline.tools.kinds.invoker import CallContext, Invoker
from stepline.tools.policy.screening import Screen

FALLBACK_PATH = "/fallback"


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
            self.invoker.check(arguments)
        except ValueError as error:
            raise StepFailed(f"Invalid arguments: {error}", cause="invalid_arguments") from None

    def without_bound(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value for name, value in arguments.items() if name not in self.definition.bind
        }

    @property
    def description(self) -> str:
        meanings = self.contract.null_meanings.items()
        notes = "".join(f"\nIn the result, null in {name} means: {text}" for name, text in meanings)
        return (self.definition.description or self.invoker.description) + notes

    @property
    def hidden_parameters(self) -> set[str | None]:
        """A model chooses neither bound arguments nor pages."""
        records = self.definition.records
        return {*self.definition.bind, records.next.parameter if records and records.next else None}


@dataclass(slots=True)
class Call:
    run: Run
    event: Event
    agent: Agent
    execution: ToolExecution
    screen: Screen
    path: str
    round: int
    name: str
    arguments: Any
    idempotency_key: str
    # The latest result of each tool in this task.
    results: dict[str, Any]
    # Calls a read tool on this call's behalf. Takes this call, then as `ask_helper` does.
    read_with: Callable[..., Awaitable[Any]]

    def variables(self, **more: Any) -> dict[str, Any]:
        """What a rule can see."""
        own = {"arguments": self.arguments, "idempotency_key": self.idempotency_key}
        return task_variables(self.run, self.event, self.results) | own | more

    def as_question(self) -> dict[str, Any]:
        return {"tool": self.name, "round": self.round, "arguments": self.arguments}

    async def ask_helper(
        self,
        path: str,
        tool: str,
        rules: Mapping[str, Expression],
        variables: dict[str, Any],
        **options: Any,
    ) -> Any:
        arguments = {name: expressions.evaluate(rule, variables) for name, rule in rules.items()}
        return await self.read_with(self, path, tool, arguments, **options)

    def context(self, tool: Tool) -> CallContext:
        task_id, identity = self.event.task_id, self.event.identity
        headers = {
            "traceparent": self.event.traceparent(self.run.journal.generation, self.path),
            "X-Agent-Task-Id": task_id,
            "X-Agent-Tool": self.name,
            "X-Agent-Round": str(self.round),
            self.execution.idempotency_header: self.idempotency_key,
        }
        who = (identity.user, identity.tenant, tuple(tool.scope) or identity.scope)
        return CallContext(task_id, self.name, self.round, self.idempotency_key, headers, *who)


def task_variables(run: Run, event: Event, results: dict[str, Any]) -> dict[str, Any]:
    return {
        "event": event.data,
        "key": event.record.key_text,
        "identity": event.identity.for_rules,
        "results": results,
        "memory": event.memory,
        "now": datetime.fromtimestamp(run.journal.now_ms() / 1000, UTC),
    }
