"""What the gateway needs from any kind of tool."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepline.schemas.definitions.signatures import CallContext
from stepline.schemas.errors import Violation
from stepline.schemas.support import Shape

NO_PARAMETERS: dict[str, Any] = {"type": "object", "properties": {}}


@dataclass(slots=True)
class Attempt:
    arguments: dict[str, Any]
    context: CallContext
    # The parameter that names a page, or a URL that a reply gave in place of the tool's own.
    page: dict[str, Any] = field(default_factory=dict)
    url: str | None = None
    # A write passes this, to be called just before anything is sent.
    last_check: Callable[[], None] | None = None
    # What a rule of the tool can see, and the key of the task's event.
    variables: Callable[[], dict[str, Any]] = dict
    event_key: bytes | None = None


@dataclass(slots=True)
class RawReply:
    body: Any
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    url: str = ""
    # Files that came beside the body, as JSON. They are no fields, so no contract hides them.
    files: Sequence[Any] = ()
    # Whether the body was written from instances of the return type, which need no second check.
    is_listed: bool = False
    # What its contract found wrong and withheld, without refusing the reply.
    withheld: Sequence[Violation] = ()


class Invoker:
    #: The JSON Schema of the arguments.
    parameters: dict[str, Any] = NO_PARAMETERS
    description = ""
    #: A Python function's return type.
    returns: Shape | None = None

    async def start(self) -> None:
        """Learn what only the far end knows, before any call."""

    def check(self, arguments: dict[str, Any]) -> None:
        """Raise ValueError if the tool cannot take these arguments."""
        raise NotImplementedError

    async def invoke(self, attempt: Attempt) -> RawReply:
        """Raise Unavailable or Refused only if the call had no effect, and else Uncertain."""
        raise NotImplementedError


def closed_shape(parameters: dict[str, Any], *also: str) -> Shape:
    """Every argument is sent, so one that the model made up must not pass by default."""
    properties = {name: {} for name in also} | parameters.get("properties", {})
    return Shape({"unevaluatedProperties": False, **parameters, "properties": properties})
