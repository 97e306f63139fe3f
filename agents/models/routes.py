"""The ways from a prompt to a turn. Each makes one attempt, and leaves retries to its caller."""

import asyncio
import dataclasses
import re
from collections.abc import Awaitable, Callable, Mapping, Set
from typing import Any, Protocol, get_args

from stepline.schemas.definitions import Model
from stepline.schemas.errors import JsonError, NoReply, Refused, Rejected, StepFailed, Uncertain
from stepline.schemas.support import brief, exact_json, extras
from stepline.tools.downstream.transport import Reply, Transport
from stepline.tools.kinds.functions import call_function

from . import anthropic_messages, openai_chat, openai_responses, replies
from .endpoints import Endpoint
from .options import with_options
from .prompts import Prompt, Provider, Stop, ToolCall, Turn, files_in
from .provider_errors import OVERFLOW

# Is given a request's body just before it leaves, and raises to stop it.
Inspect = Callable[[bytes], object]
Route = Callable[[Prompt, Inspect], Awaitable[Turn]]
# Answers in a model's place. It is given the prompt, and the body that would have been sent.
StandIn = Callable[[Prompt, bytes], Awaitable[Turn]]


class Dialect(Protocol):
    """A wire format that Stepline writes and reads itself."""

    #: Fields that some servers refuse and we can do without, and how a refusal names each.
    NEGOTIABLE: Mapping[str, str]

    def request(self, model: Model, prompt: Prompt, refused: Set[str]) -> dict[str, Any]: ...

    def assemble(self, events: list[Any]) -> dict[str, Any]:
        """The reply that a stream of events adds up to."""

    def turn(self, reply: Any) -> Turn: ...


_DIALECTS: dict[str, Dialect] = {
    "responses": openai_responses,
    "chat": openai_chat,
    "messages": anthropic_messages,
}


def connect(model: Model, transport: Transport) -> Route:
    if model.provider:
        return through_provider(model, model.provider)
    if model.wire_format in _DIALECTS:
        return _HttpRoute(model, Endpoint(model, transport))
    if model.wire_format == "gemini":
        extras.require("pydantic_ai.models.google", "google", model.name)
    else:
        extras.require("pydantic_ai.models.bedrock", "bedrock", model.name)
    from .library import LibraryRoute

    return LibraryRoute(model, Endpoint(model, transport))


def encode(model: Model, prompt: Prompt, refused: Set[str] = frozenset()) -> bytes:
    """The request's body. For a format that others write, one of chat completions stands in."""
    if dialect := _DIALECTS.get(model.wire_format):
        return with_options(dialect.request(model, prompt, refused), model.options)
    plain = [Turn(m.text, m.calls) if isinstance(m, Turn) else m for m in prompt.messages]
    return exact_json.dumps(
        openai_chat.request(model, dataclasses.replace(prompt, messages=plain), refused)
    )


def read_turn(dialect: Dialect, reply: Reply, *, has_files: bool = False) -> Turn:
    """Raises Unavailable for an outage, StepFailed for this request's fault, else Uncertain."""
    documents = replies.documents_in(reply, has_files=has_files)
    try:
        whole = dialect.assemble(documents) if replies.is_stream(reply) else documents[0]
        turn = dialect.turn(whole)
        if not (isinstance(turn.text, str) and all(isinstance(c.name, str) for c in turn.calls)):
            raise TypeError
        return replies.noting_emptiness(turn)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Uncertain(replies.UNREADABLE) from None


class _HttpRoute:
    def __init__(self, model: Model, endpoint: Endpoint) -> None:
        self._model = model
        self._endpoint = endpoint
        self._dialect = _DIALECTS[model.wire_format]
        self._refused: frozenset[str] = frozenset()

    async def __call__(self, prompt: Prompt, inspect: Inspect) -> Turn:
        refused = self._refused
        while True:
            body = encode(self._model, prompt, refused)
            inspect(body)
            reply = await self._endpoint.post(body)
            try:
                turn = read_turn(self._dialect, reply, has_files=bool(files_in(prompt)))
            except (Rejected, StepFailed) as fault:
                # A prompt that overflows may fit beside a lower limit on output.
                complaint = fault.complaint if isinstance(fault, Rejected) else str(fault)
                may_pass = isinstance(fault, Rejected) or (
                    fault.cause == OVERFLOW and self._model.is_claude
                )
                if not (field := may_pass and self._to_give_up(prompt, refused, body, complaint)):
                    raise
                refused |= {field}
            else:
                self._refused |= refused  # Only a success shows that the field was the cause.
                return turn

    def _to_give_up(self, prompt: Prompt, refused: Set[str], body: bytes, complaint: str) -> str:
        named = (f for f, words in self._dialect.NEGOTIABLE.items() if re.search(words, complaint))
        return next((f for f in named if encode(self._model, prompt, {*refused, f}) != body), "")


def through_stand_in(model: Model, stand_in: StandIn) -> Route:
    async def route(prompt: Prompt, inspect: Inspect) -> Turn:
        inspect(body := encode(model, prompt))
        return await stand_in(prompt, body)

    return route


def through_provider(model: Model, provider: Provider) -> Route:
    async def complete(prompt: Prompt) -> Turn | StepFailed:
        try:
            return _checked(await provider.complete(prompt))
        except StepFailed as failure:
            return failure

    async def ask(prompt: Prompt, _body: bytes) -> Turn:
        try:
            async with asyncio.timeout(model.timeout_seconds):
                result: Turn | StepFailed = await call_function(complete, (prompt,), {})
        except TimeoutError:
            raise NoReply(f"it took longer than {model.timeout_seconds:g} s") from None
        except Refused as refusal:
            raise Uncertain(brief(str(refusal)), retry=False, own=True) from None
        if isinstance(result, StepFailed):
            raise StepFailed(brief(str(result)), cause=result.cause)
        return result

    return through_stand_in(model, ask)


def _checked(turn: Any) -> Turn:
    """A provider's mistake must show here, and not as a journal that cannot be read."""
    if not (isinstance(turn, Turn) and isinstance(turn.text, str)):
        raise TypeError("complete() must return a Turn whose text is a string")
    for call in turn.calls:
        if not (isinstance(call, ToolCall) and isinstance(call.arguments, str)):
            raise TypeError("each of a Turn's calls must be a ToolCall with JSON text as arguments")
    try:
        exact_json.dumps([turn.text, turn.calls, turn.native])
    except JsonError as error:
        raise TypeError(f"a Turn must be JSON data, also its `native`: {error}") from None
    if turn.stop not in get_args(Stop) or turn.usage.keys() - {*replies.TOKEN_COUNTS}:
        stops, counts = ", ".join(get_args(Stop)), ", ".join(replies.TOKEN_COUNTS)
        raise TypeError(f"a Turn's stop is one of {stops}, and its usage has only {counts}")
    usage = {name: int(turn.usage.get(name) or 0) for name in replies.TOKEN_COUNTS}
    return replies.noting_emptiness(dataclasses.replace(turn, usage=usage))
