"""One call of one tool by one task, as the parts of the gateway see it."""

import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from stepline.schemas import expressions
from stepline.schemas.app_definition import ToolExecution
from stepline.schemas.errors import StepFailed
from stepline.schemas.events import Event
from stepline.schemas.expressions import Expression
from stepline.schemas.tool_definition import Tool
from stepline.state.run import Run
from stepline.tools.invoker import CallContext, Invoker
from stepline.tools.retries import Downstream


@dataclass(slots=True)
class ReadyTool:
    definition: Tool
    invoker: Invoker
    downstream: Downstream

    def check(self, arguments: Any) -> None:
        try:
            if not isinstance(arguments, dict):
                raise ValueError("they must be one JSON object")
            self.invoker.check(arguments)
        except ValueError as error:
            raise StepFailed(f"Invalid arguments: {error}", cause="invalid_arguments") from None


@dataclass(slots=True)
class Call:
    run: Run
    event: Event
    execution: ToolExecution
    path: str
    round: int
    name: str
    arguments: Any
    idempotency_key: str
    # The latest result of each tool in this task.
    results: dict[str, Any]
    # Calls a read tool on this call's behalf: this call, a path, the tool and its arguments.
    read_with: Callable[["Call", str, str, dict[str, Any]], Awaitable[Any]]

    def variables(self, **more: Any) -> dict[str, Any]:
        """What a rule can see."""
        event, key = self.event.data, self.event.record.key_text
        given = {"event": event, "key": key, "arguments": self.arguments, "results": self.results}
        return given | {"idempotency_key": self.idempotency_key} | more

    async def ask_helper(
        self, path: str, tool: str, rules: Mapping[str, Expression], **more: Any
    ) -> Any:
        variables = self.variables(**more)
        arguments = {name: expressions.evaluate(rule, variables) for name, rule in rules.items()}
        return await self.read_with(self, path, tool, arguments)

    def context(self) -> CallContext:
        task_id = self.event.task_id
        headers = {
            "traceparent": f"00-{self.event.trace_id}-{os.urandom(8).hex()}-01",
            "X-Agent-Task-Id": task_id,
            "X-Agent-Tool": self.name,
            "X-Agent-Round": str(self.round),
            self.execution.idempotency_header: self.idempotency_key,
        }
        return CallContext(task_id, self.name, self.round, self.idempotency_key, headers)
