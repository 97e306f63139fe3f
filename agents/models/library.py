"""Gemini's and Bedrock's formats, which pydantic-ai writes and reads for us.

The library never reaches the network. Its request is handed to our own endpoint, so that the check
for dropped records, logins, errors and retries are the same as on every other route.
"""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import anyio.to_thread
import httpx2
from pydantic_ai import direct, messages, models
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from stepline.schemas.definitions import Model
from stepline.schemas.errors import StepFailed, Uncertain
from stepline.schemas.support import describe, exact_json

from . import anthropic_messages, replies
from .endpoints import Endpoint
from .options import with_options
from .prompts import Message, Prompt, Stop, ToolCall, ToolResult, Turn, UserMessage, files_in
from .provider_errors import values_named

_Relay = Callable[[bytes], Awaitable[bytes]]
_relay: ContextVar[tuple[_Relay, asyncio.AbstractEventLoop]] = ContextVar("relay")

_STOPS: dict[str | None, Stop] = {
    "stop": "finished",
    "tool_call": "finished",
    "length": "cut_off",
    "content_filter": "refused",
    "error": "malformed",
}
_COUNTS = ("input", "output", "cache_read", "cache_write")
_JSON = {"content-type": "application/json"}
# The clients want an address and a key. Neither is used.
_NOWHERE, _NO_KEY = "https://unused.invalid", "unused"
_MOST_THREADS = 4096


def _gemini(model: Model) -> models.Model:
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider
    from pydantic_ai.providers.google_cloud import GoogleCloudProvider

    async def hand_over(request: httpx2.Request) -> httpx2.Response:
        return httpx2.Response(200, headers=_JSON, content=await _relay.get()[0](request.content))

    client = httpx2.AsyncClient(transport=httpx2.MockTransport(hand_over), timeout=None)
    kind = GoogleCloudProvider if model.vendor == "vertex" else GoogleProvider
    provider = kind(api_key=_NO_KEY, http_client=client, base_url=_NOWHERE)
    return GoogleModel(model.model_id, provider=provider)


def _bedrock(model: Model) -> models.Model:
    import botocore.config
    import botocore.session
    from botocore.awsrequest import AWSResponse
    from pydantic_ai.models.bedrock import BedrockConverseModel
    from pydantic_ai.providers.bedrock import BedrockProvider

    class Received(AWSResponse):  # type: ignore[misc]
        content = b""

    def hand_over(request: Any, **_: Any) -> Received:
        relay, loop = _relay.get()
        reply = Received(request.url, 200, _JSON, None)
        sending: Any = relay(request.body)
        reply.content = asyncio.run_coroutine_threadsafe(sending, loop).result()
        return reply

    config = botocore.config.Config(
        signature_version=botocore.UNSIGNED,
        retries={"total_max_attempts": 1},
        defaults_mode="legacy",
    )
    client = botocore.session.get_session().create_client(
        "bedrock-runtime", model.region or "us-east-1", endpoint_url=_NOWHERE, config=config
    )
    client.meta.events.register("before-send.bedrock-runtime", hand_over)
    return BedrockConverseModel(model.model_id, provider=BedrockProvider(bedrock_client=client))


class LibraryRoute:
    def __init__(self, model: Model, endpoint: Endpoint) -> None:
        self._model = model
        self._endpoint = endpoint
        self._codec = _gemini(model) if model.wire_format == "gemini" else _bedrock(model)
        self._settings = ModelSettings()
        # Without a limit, the library would stream Claude's replies in Amazon's binary framing.
        if model.max_output_tokens or self._codec.profile.get("anthropic_max_output_tokens"):
            self._settings["max_tokens"] = anthropic_messages.output_limit(model)
        if model.prompt_caching and model.wire_format == "converse":  # Gemini caches by itself.
            self._settings["cache"] = True

    async def __call__(self, prompt: Prompt, inspect: Callable[[bytes], object]) -> Turn:
        faults: list[Exception] = []
        answered: list[Any] = []

        async def relay(written: bytes) -> bytes:
            try:
                fields = exact_json.load_stored(written)
                inspect(body := with_options(fields, self._model.options))
                reply = await self._endpoint.post(body)
                documents = replies.documents_in(reply, has_files=bool(files_in(prompt)))
            except Exception as fault:
                faults.append(fault)  # The library may wrap it.
                raise
            answered.append(documents)
            return reply.body

        # Each call to Bedrock waits in a thread, and anyio's 40 would cap max_in_flight.
        anyio.to_thread.current_default_thread_limiter().total_tokens = _MOST_THREADS
        token = _relay.set((relay, asyncio.get_running_loop()))
        try:
            return _turn(await self._request(prompt), answered)
        except Exception as error:
            if faults:
                raise faults[0] from None
            if answered:
                raise Uncertain(replies.UNREADABLE) from None
            reason = f"The request cannot be written for this model: {describe(error)}"
            raise StepFailed(reason, cause="model_failed") from None
        finally:
            _relay.reset(token)

    async def _request(self, prompt: Prompt) -> messages.ModelResponse:
        history = list(map(_message, prompt.messages))
        if prompt.instructions:
            history.insert(
                0, messages.ModelRequest([messages.SystemPromptPart(prompt.instructions)])
            )
        offer = partial(ToolDefinition, strict=False)
        tools = [
            offer(
                name=t.name,
                description=t.description or t.name,
                parameters_json_schema=t.parameters,
            )
            for t in prompt.tools
        ]
        offered = models.ModelRequestParameters(function_tools=tools)
        request = partial(direct.model_request, model_settings=self._settings, instrument=False)
        return await request(self._codec, history, model_request_parameters=offered)


def _message(message: Message) -> messages.ModelMessage:
    if isinstance(message, UserMessage):
        return messages.ModelRequest([messages.UserPromptPart(_content(message))])
    if isinstance(message, Turn):
        if message.native:
            return messages.ModelMessagesTypeAdapter.validate_python([message.native])[0]
        said = [messages.TextPart(message.text)] if message.text.strip() else []
        calls = [
            messages.ToolCallPart(call.name, anthropic_messages.arguments_of(call), call.id)
            for call in message.calls
        ]
        return messages.ModelResponse([*said, *calls])
    return messages.ModelRequest(
        [messages.ToolReturnPart(r.call.name, _content(r), r.call.id) for r in message]
    )


def _content(part: UserMessage | ToolResult) -> str | list[str | messages.BinaryContent]:
    files = [messages.BinaryContent(file.data, media_type=file.media_type) for file in part.files]
    return [part.text, *files] if files else part.text


def _turn(response: messages.ModelResponse, documents: list[Any]) -> Turn:
    seen: set[str] = set()
    for position, call in enumerate(response.tool_calls, 1):
        if call.tool_call_id in seen:
            call.tool_call_id = f"call_at_{position}"
        seen.add(call.tool_call_id)
    reason, counts = (response.provider_details or {}).get("finish_reason"), response.usage
    if reason is None and response.finish_reason is None:
        raise ValueError("the reply has not ended")
    texts = (part.content for part in response.parts if isinstance(part, messages.TextPart))
    stop: Stop | None = (
        "overflow" if "context_window" in str(reason) else _STOPS.get(response.finish_reason)
    )
    usage = replies.usage(*(getattr(counts, f"{name}_tokens") for name in _COUNTS))
    text = replies.without_thinking("".join(texts))
    turn = Turn(text, _calls(response, documents), stop or "unknown", usage)
    if any(isinstance(p, messages.ThinkingPart) or p.provider_details for p in response.parts):
        bare = dataclasses.replace(response, provider_details=None, provider_url=None)
        (turn.native,) = messages.ModelMessagesTypeAdapter.dump_python(
            [bare], mode="json", exclude_none=True, exclude={0: {"usage", "timestamp"}}
        )
    return replies.noting_emptiness(turn)


def _calls(response: messages.ModelResponse, documents: list[Any]) -> list[ToolCall]:
    calls = [
        ToolCall(c.tool_call_id, c.tool_name, c.args_as_json_str()) for c in response.tool_calls
    ]
    # The library reads numbers as doubles, which would round an amount.
    exact = [call.get("args") for call in values_named(documents, "functionCall")]
    exact += [call.get("input") for call in values_named(documents, "toolUse")]
    if len(exact) != len(calls) or not exact_json.has_spelled_floats(exact):
        return calls
    texts = (exact_json.dumps(arguments or {}).decode() for arguments in exact)
    return [ToolCall(call.id, call.name, text) for call, text in zip(calls, texts, strict=True)]
