"""Replacements for a tool's far end. Argument checks, approvals and contracts stay real."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stepline.schemas.errors import Uncertain
from stepline.schemas.support import exact_json
from stepline.tools.calls import ReadyTool
from stepline.tools.contracts.check import ContractCheck
from stepline.tools.kinds.functions import call_function
from stepline.tools.kinds.invoker import Attempt, Invoker, RawReply
from stepline.tools.kinds.python_tool import as_reply


@dataclass
class StandIn(Invoker):
    """Calls `function` with the arguments, and treats its result as the tool's reply."""

    _real: Invoker
    _function: Callable[..., Any]
    _on_assertion: Callable[[AssertionError], None]

    def __post_init__(self) -> None:
        self.parameters, self.description = self._real.parameters, self._real.description

    def check(self, arguments: dict[str, Any]) -> None:
        self._real.check(arguments)

    async def invoke(self, attempt: Attempt) -> RawReply:
        try:
            arguments = exact_json.copy(attempt.arguments | attempt.page)
            reply = await call_function(self._function, (), arguments, attempt.last_check)
        except Uncertain as fault:
            if isinstance(fault.__cause__, AssertionError):
                self._on_assertion(fault.__cause__)
            raise
        return reply if isinstance(reply, RawReply) else as_reply(reply, self._real.returns)


def replace(
    tool: ReadyTool,
    function: Callable[..., Any],
    on_assertion: Callable[[AssertionError], None] = lambda _: None,
) -> None:
    tool.invoker, tool.credentials = StandIn(tool.invoker, function, on_assertion), None


def withhold(tool: ReadyTool) -> None:
    """Let a write seem to succeed."""
    fields = tool.contract.placeholder
    note = {"not_sent": "This is a trial run. Go on as if the write had succeeded."}
    replace(tool, lambda **_: fields | note)
    tool.contract = ContractCheck(None)
    tool.definition = tool.definition.model_copy(update={"job": None})
