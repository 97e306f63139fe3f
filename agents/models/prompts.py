"""A conversation in terms that no provider owns, so that a task outlives a change of model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from stepline.schemas.wire import File

Stop = Literal[
    "finished",
    "refused",
    "cut_off",  # By the limit on output.
    "overflow",  # By the window.
    "malformed",  # The provider threw a broken answer away. Another try may go better.
    "paused",  # The provider goes on when it is sent this turn back.
    "empty",
    "unknown",
]


@dataclass(slots=True)
class UserMessage:
    text: str
    files: Sequence[File] = ()


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    #: JSON text, as the model wrote it.
    arguments: str


@dataclass(slots=True)
class Turn:
    """One reply of a model."""

    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    stop: Stop = "finished"
    #: `input_tokens`, which includes `cached_tokens` and `cache_write_tokens`, and `output_tokens`.
    usage: dict[str, int] = field(default_factory=dict)
    #: JSON data that is journaled and comes back to the same model, such as signed reasoning.
    native: Any = None


@dataclass(slots=True)
class ToolResult:
    call: ToolCall
    text: str
    is_error: bool = False
    files: Sequence[File] = ()


# A list holds the results of the calls in the turn before it.
Message = UserMessage | Turn | list[ToolResult]


@dataclass(slots=True)
class ToolOffer:
    name: str
    description: str
    #: A JSON Schema of type object.
    parameters: dict[str, Any]


@dataclass(slots=True)
class Prompt:
    instructions: str
    messages: list[Message]
    tools: Sequence[ToolOffer] = ()
    #: The instructions state it too, and Stepline checks the answer.
    output_schema: dict[str, Any] | None = None


class Provider(Protocol):
    """A way to a model that Stepline does not know. Give one to `Model(provider=...)`."""

    async def complete(self, prompt: Prompt) -> Turn:
        """Make one request, and do not retry it.

        Raise `Unavailable` for an outage, and `Refused` for a request that can never pass.
        """


@dataclass(slots=True)
class JournaledTurn(Turn):
    model: str = ""
    # The digest of all that came before it, and how many earlier turns had no reasoning then.
    prefix: str = ""
    turns_without_reasoning: int = 0


@dataclass(slots=True)
class ShownList:
    """Records by ID, which the request must hold exactly so."""

    name: str
    records: dict[str, Any]


@dataclass(slots=True)
class CheckedPrompt(Prompt):
    """A prompt with what the checks on its way to the model need."""

    lists: list[ShownList] = field(default_factory=list)
    # Token bounds by text, so that each turn measures only what is new.
    measured: dict[str, tuple[int, int]] = field(default_factory=dict)


def outside_parts(message: Message) -> Sequence[UserMessage | ToolResult]:
    return () if isinstance(message, Turn) else message if isinstance(message, list) else [message]


def texts_of(message: Message) -> list[str]:
    if isinstance(message, Turn):
        return [message.text, *(call.name + call.arguments for call in message.calls)]
    return [part.text for part in outside_parts(message)]


def files_in(prompt: Prompt) -> list[File]:
    return [f for message in prompt.messages for part in outside_parts(message) for f in part.files]


def make_ids_distinct(calls: list[dict[str, Any]], key: str = "id") -> None:
    """Some servers send empty or repeated call IDs, and then refuse them in the next request."""
    seen = set()
    for position, call in enumerate(calls, 1):
        if not call.get(key) or call[key] in seen:
            call[key] = f"call_at_{position}"
        seen.add(call[key])
