"""Replacements for a tool's far end. Argument checks, approvals and contracts stay real."""

from collections.abc import Callable
from typing import Any

from stepline.schemas import exact_json
from stepline.tools.calls import ReadyTool
from stepline.tools.faults import Uncertain
from stepline.tools.functions import call_function
from stepline.tools.invoker import CallContext


class StandIn:
    """Calls `function` with the arguments, and treats its result as the tool's reply."""

    def __init__(
        self,
        tool: ReadyTool,
        function: Callable[..., Any],
        *,
        checked: bool = True,
        on_assertion: Callable[[AssertionError], None] = lambda _: None,
    ) -> None:
        self._on_assertion = on_assertion
        self._real = tool.invoker
        self._function = function
        self._checked = checked
        self.parameters = self._real.parameters
        self.result_schema = self._real.result_schema

    def check(self, arguments: dict[str, Any]) -> None:
        self._real.check(arguments)

    def read_reply(self, reply: Any) -> Any:
        return self._real.read_reply(exact_json.loads(exact_json.dumps(reply)))

    async def invoke(
        self,
        arguments: dict[str, Any],
        context: CallContext,
        last_check: Callable[[], None] | None = None,
    ) -> Any:
        try:
            reply = await call_function(self._function, (), arguments, last_check)
        except Uncertain as fault:
            if isinstance(fault.__cause__, AssertionError):
                self._on_assertion(fault.__cause__)
            raise
        return self.read_reply(reply) if self._checked else reply
