"""The tools that a task serves itself: delegating to an agent, and waiting for the next event."""

from typing import Any

from stepline.schemas.definitions import Tool

from .invoker import NO_PARAMETERS, Invoker, closed_shape

_REQUEST: dict[str, Any] = {
    "type": "object",
    "required": ["request"],
    "properties": {"request": {"type": "string", "description": "All that it needs to know."}},
}
_WAIT = (
    "Wait for the next message of this conversation. Ask your question first. "
    "The result's event is null if none has come."
)


class TaskTool(Invoker):
    def __init__(self, tool: Tool) -> None:
        parameters, self.description = NO_PARAMETERS, _WAIT
        if tool.delegate:
            parameters = tool.parameters if isinstance(tool.parameters, dict) else _REQUEST
            self.description = f"Hand work to the agent '{tool.delegate}', and get its answer."
        properties = {name: {} for name in tool.bind} | parameters.get("properties", {})
        self.parameters = parameters | {"properties": properties}
        self._shape = closed_shape(self.parameters)

    def check(self, arguments: dict[str, Any]) -> None:
        self._shape.parse(arguments)
