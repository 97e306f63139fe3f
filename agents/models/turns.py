"""A conversation in terms that no provider owns, so that a task outlives a change of model."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from stepline.schemas.model_definition import Model

Stop = Literal["finished", "cut_off", "refused"]


@dataclass(slots=True)
class Turn:
    """One reply. Each call has an `id`, a `name`, and `arguments` as JSON text."""

    text: str = ""
    calls: list[dict[str, str]] = field(default_factory=list)
    stop: Stop = "finished"
    usage: dict[str, int] = field(default_factory=dict)
    # The provider's own form, kept where it holds more, such as signed thinking.
    native: Any = None
    model: str = ""

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"text": self.text, "calls": self.calls}
        return stored if self.native is None else stored | {"native": self.native}


@dataclass(slots=True)
class CallResult:
    call_id: str
    text: str
    is_error: bool


# The user's text, a turn of the model, or the results of that turn's calls.
Message = str | Turn | list[CallResult]


@dataclass(slots=True)
class ToolOffer:
    name: str
    description: str
    parameters: dict[str, Any]
    most_tokens: int = 0


@dataclass(slots=True)
class ShownList:
    """Records by ID, which the request must hold exactly so."""

    name: str
    records: dict[str, Any]


@dataclass(slots=True)
class Prompt:
    instructions: str
    messages: list[Message]
    tools: list[ToolOffer] = field(default_factory=list)
    output_schema: dict[str, Any] | None = None
    lists: list[ShownList] = field(default_factory=list)
    # Token bounds by text, so that each turn measures only what is new.
    measured: dict[str, tuple[int, int]] = field(default_factory=dict)


class Dialect(Protocol):
    """One provider's wire format."""

    DEFAULT_URL: str
    KEY_VARIABLE: str

    def endpoint(self, base_url: str) -> str: ...

    def headers(self, api_key: str | None) -> dict[str, str]: ...

    def request(self, model: Model, prompt: Prompt) -> dict[str, Any]: ...

    def assemble(self, events: list[Any]) -> dict[str, Any]:
        """The reply that a stream of events adds up to."""

    def turn(self, reply: Any) -> Turn: ...


def make_ids_distinct(calls: list[dict[str, Any]]) -> None:
    """Some servers send empty or repeated call IDs, and then refuse them in the next request."""
    seen = set()
    for position, call in enumerate(calls, 1):
        if not call.get("id") or call["id"] in seen:
            call["id"] = f"call_at_{position}"
        seen.add(call["id"])
