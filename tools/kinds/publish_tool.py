"""A write to a Kafka topic. Its message carries the call's idempotency key as its ID."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from stepline.schemas.definitions import Tool
from stepline.schemas.definitions.publishing import Destination, OutputDestination
from stepline.schemas.definitions.signatures import CallContext
from stepline.schemas.errors import ExpressionError, Refused
from stepline.schemas.support import Shape, exact_json, expressions
from stepline.schemas.wire.events import MAX_KEY_BYTES

from .invoker import Attempt, Invoker, RawReply, closed_shape

_ANY_FIELDS: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": True}


@dataclass(frozen=True)
class Message:
    destination: Destination
    key: bytes | None
    data: Any
    context: CallContext


# Takes a message, and what to call just before it leaves. Raises as `Invoker.invoke` does.
Outlet = Callable[[Message, Callable[[], None]], Awaitable[None]]


class PublishTool(Invoker):
    """A tool's arguments are its message. An agent's output is the argument `output`."""

    def __init__(self, tool: Tool, destination: Destination, outlet: Outlet) -> None:
        self._destination, self._outlet = destination, outlet
        self._is_output = isinstance(destination, OutputDestination)
        self._shape: Shape | None = None
        self.description = f"Publish a message to {destination.topic}."
        self.parameters = _ANY_FIELDS
        if isinstance(tool.parameters, dict):
            self._shape = closed_shape(tool.parameters, *tool.bind)
            self.parameters = self._shape.schema
        elif destination.codec and not self._is_output:
            self.parameters = destination.codec.json_schema

    def _data(self, arguments: dict[str, Any]) -> Any:
        return arguments.get("output") if self._is_output else arguments

    def check(self, arguments: dict[str, Any]) -> None:
        if not isinstance(arguments, dict):
            raise ValueError("expected an object")
        if self._shape:
            self._shape.parse(arguments)
        if self._destination.codec:
            self._destination.codec.encode(self._data(arguments))

    async def invoke(self, attempt: Attempt) -> RawReply:
        data, destination = self._data(attempt.arguments), self._destination
        key = attempt.event_key
        if destination.key:
            key = _key_by(destination.key, attempt.variables() | {"output": data})
        message = Message(destination, key, data, attempt.context)
        await self._outlet(message, attempt.last_check or (lambda: None))
        return RawReply({"topic": destination.topic, "id": attempt.context.idempotency_key})


def _key_by(rule: Any, variables: dict[str, Any]) -> bytes | None:
    try:
        key = expressions.evaluate(rule, variables)
    except ExpressionError as error:
        raise Refused(f"The rule for the message's key failed: {error}.") from None
    if key is None:
        return None
    encoded = key.encode() if isinstance(key, str) else exact_json.dumps(key)
    if type(key) not in (str, int) or len(encoded) > MAX_KEY_BYTES:
        raise Refused(f"The key must be a whole number, or text of at most {MAX_KEY_BYTES} bytes.")
    return encoded
