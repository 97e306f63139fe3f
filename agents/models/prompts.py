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
    """A message to the model, such as the event."""

    text: str
    """The message's text."""
    files: Sequence[File] = ()
    """The images and PDFs that go with it."""


@dataclass(slots=True)
class ToolCall:
    """A model's request to call a tool."""

    id: str
    """The ID that ties the call to its result."""
    name: str
    """The tool's name."""
    arguments: str
    """The arguments as JSON text, as the model wrote them."""


@dataclass(slots=True)
class Turn:
    """One reply of a model."""

    text: str = ""
    """What the model said."""
    calls: list[ToolCall] = field(default_factory=list)
    """The tools that it wants to call. A turn without calls is the answer."""
    stop: Stop = "finished"
    """Why the reply ended: `finished`, `cut_off` at the output limit, `overflow` of the window, or
    `refused`.
    """
    usage: dict[str, int] = field(default_factory=dict)
    """The counts `input_tokens` and `output_tokens`. The first includes `cached_tokens` and
    `cache_write_tokens`, which you can also give.
    """
    native: Any = None
    """JSON data that is journaled and comes back to the same model with this turn, such as signed
    reasoning.
    """


@dataclass(slots=True)
class ToolResult:
    """What a model is told of one of its calls."""

    call: ToolCall
    """The call that this answers."""
    text: str
    """The result or the error."""
    is_error: bool = False
    """Whether the call failed."""
    files: Sequence[File] = ()
    """The files that the tool returned."""


# A list holds the results of the calls in the turn before it.
Message = UserMessage | Turn | list[ToolResult]


@dataclass(slots=True)
class ToolOffer:
    """A tool as it is offered to a model."""

    name: str
    """The tool's name."""
    description: str
    """What the tool does."""
    parameters: dict[str, Any]
    """The JSON Schema of its arguments, of the type object."""


@dataclass(slots=True)
class Prompt:
    """All that a model is given for one turn. A provider must send all of it, or raise."""

    instructions: str
    """The system prompt."""
    messages: list[Message]
    """The conversation so far. Each item is a `UserMessage`, an earlier `Turn`, or a list of
    `ToolResult` for the turn before it.
    """
    tools: Sequence[ToolOffer] = ()
    """The tools that the model may call."""
    output_schema: dict[str, Any] | None = None
    """The JSON Schema that the final answer must fit, if any. The instructions state it too, and
    Stepline checks the answer.
    """


class Provider(Protocol):
    """Reaches a model that Stepline has no route to. Give one to `Model(provider=...)`."""

    async def complete(self, prompt: Prompt) -> Turn:
        """Make one request to the model, and do not retry it.

        Raise `Unavailable` for an outage, and `Refused` for a request that can never pass. Stepline
        retries after any other exception.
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
        if not (call.get(key) and isinstance(call[key], str)) or call[key] in seen:
            call[key] = f"call_at_{position}"
        seen.add(call[key])
