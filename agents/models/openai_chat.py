"""OpenAI's chat completions, as the many compatible servers speak it."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from stepline.schemas.definitions import Model
from stepline.schemas.wire import File
from stepline.schemas.wire.files import PDF

from . import openai_common, replies
from .prompts import Message, Prompt, Stop, ToolCall, Turn, UserMessage, make_ids_distinct

NEGOTIABLE: Mapping[str, str] = openai_common.CACHE_FIELDS | {
    "output_limit": r"max_(completion_)?tokens",
    "json_schema": r"response.format|json.schema",
    "json_object": r"response.format|json.object|json mode",
    "stream_options": r"stream_options",
    "cache_control": r"cache_control|content.{0,20} string",
}
# Reasoning that its provider wants back. Other extras are dropped: strict servers refuse them.
_SENT_BACK = ("reasoning_content", "reasoning_details", "extra_content", "thought_signature")
_STREAMED_TEXTS = ("content", "reasoning_content", "refusal")
_STOPS: dict[str, Stop] = {
    **dict.fromkeys(("stop", "tool_calls", "function_call", "stop_sequence"), "finished"),
    **dict.fromkeys(("eos", "eos_token", ""), "finished"),
    **dict.fromkeys(("content_filter", "sensitive"), "refused"),
    **dict.fromkeys(("model_length", "model_context_window_exceeded"), "overflow"),
    "length": "cut_off",
}
_SERVER_FAULTS = ("error", "network_error", "insufficient_system_resource")


def request(model: Model, prompt: Prompt, refused: Set[str]) -> dict[str, Any]:
    messages = _system(model, prompt.instructions, refused) if prompt.instructions else []
    messages += [part for message in prompt.messages for part in _messages(message)]
    body: dict[str, Any] = {"model": model.model_id, "messages": messages}
    limits = model.options.get("max_tokens") or model.options.get("max_completion_tokens")
    if model.max_output_tokens and not limits:
        # OpenAI's models refuse the older name. Other servers refuse the newer, or ignore it.
        is_newer = openai_common.is_openais_own(model) != ("output_limit" in refused)
        body["max_completion_tokens" if is_newer else "max_tokens"] = model.max_output_tokens
    if prompt.tools:
        body["tools"] = [
            {"type": "function", "function": openai_common.function(tool)} for tool in prompt.tools
        ]
    # Beside tools, some servers refuse a response format and others stop calling tools.
    elif schema := openai_common.answer_schema(prompt):
        if "json_schema" not in refused:
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        elif "json_object" not in refused:
            body["response_format"] = {"type": "json_object"}
    if model.options.get("stream") and "stream_options" not in refused:
        body["stream_options"] = {"include_usage": True}
    if _caches_as_claude(model, refused):
        body["cache_control"] = {"type": "ephemeral"}
    return body | openai_common.cache_key(model, prompt, refused)


def _caches_as_claude(model: Model, refused: Set[str]) -> bool:
    """Routers pass these marks on."""
    return model.prompt_caching and model.is_claude and "cache_control" not in refused


def _system(model: Model, text: str, refused: Set[str]) -> list[dict[str, Any]]:
    mark: dict[str, Any] = {}
    if _caches_as_claude(model, refused):
        mark = {"cache_control": {"type": "ephemeral"}}
    elif openai_common.marks_instructions(model, refused):
        mark = openai_common.BREAKPOINT
    return [
        {"role": "system", "content": [{"type": "text", "text": text} | mark] if mark else text}
    ]


def _messages(message: Message) -> list[dict[str, Any]]:
    if isinstance(message, UserMessage):
        return [_user(message.text, message.files)]
    if isinstance(message, Turn):
        # A turn that was taken on Responses has a list of items here, and no message.
        return [message.native if isinstance(message.native, dict) else _plain(message)]
    results = [{"role": "tool", "tool_call_id": r.call.id, "content": r.text} for r in message]
    # A tool's message holds only text.
    return results + [
        _user(f"The files in the result of call {result.call.id}:", result.files)
        for result in message
        if result.files
    ]


def _user(text: str, files: Sequence[File]) -> dict[str, Any]:
    parts = [
        {"type": "file", "file": {"filename": f"file{number}.pdf", "file_data": file.data_uri}}
        if file.media_type == PDF
        else {"type": "image_url", "image_url": {"url": file.data_uri}}
        for number, file in enumerate(files, 1)
    ]
    return {"role": "user", "content": [{"type": "text", "text": text}, *parts] if parts else text}


def _plain(turn: Turn) -> dict[str, Any]:
    if not turn.calls:
        return {"role": "assistant", "content": turn.text}
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in turn.calls
    ]
    return {"role": "assistant", "content": turn.text or None, "tool_calls": calls}


def turn(reply: Any) -> Turn:
    choice = reply["choices"][0]
    message, reason = choice["message"], choice.get("finish_reason") or ""
    if reason in _SERVER_FAULTS:
        raise ValueError("the server broke off")
    content = message.get("content") or ""
    given_calls = message.get("tool_calls") or []
    make_ids_distinct(given_calls)
    result = Turn(
        text=replies.without_thinking(
            content if isinstance(content, str) else _text_parts(content), may_be_open=True
        ),
        calls=[_call(call) for call in given_calls],
        stop="malformed" if "malformed" in reason.lower() else _STOPS.get(reason, "unknown"),
        usage=_usage(reply.get("usage") or {}),
    )
    if message.get("refusal"):
        result.text, result.stop = message["refusal"], "refused"

    native = _plain(result) | {name: message[name] for name in _SENT_BACK if message.get(name)}
    if content and content != result.text:
        native["content"] = content
    for kept, given in zip(native.get("tool_calls", []), given_calls, strict=True):
        kept.update({name: given[name] for name in _SENT_BACK if given.get(name)})
    result.native = None if native == _plain(result) else native
    return result


def _text_parts(parts: list[Any]) -> str:
    return "".join(part["text"] for part in parts if part["type"] == "text")


def _call(call: Any) -> ToolCall:
    function = call["function"]
    arguments = openai_common.arguments_text(function.get("arguments"))
    return ToolCall(call["id"], str(function["name"]), arguments)


def _usage(counts: Any) -> dict[str, int]:
    inputs, cache = int(counts.get("prompt_tokens") or 0), counts.get("prompt_tokens_details") or {}
    # Some servers count thinking only in the total, and charge for it as output.
    rest = int(counts.get("total_tokens") or 0) - inputs if inputs > 0 else 0
    return replies.usage(
        inputs,
        max(int(counts.get("completion_tokens") or 0), rest),
        cache.get("cached_tokens") or counts.get("prompt_cache_hit_tokens"),
        cache.get("cache_write_tokens") or counts.get("cache_creation_input_tokens"),
    )


def assemble(events: list[Any]) -> dict[str, Any]:
    message: dict[str, Any] = {}
    calls: dict[object, dict[str, Any]] = {}
    finish_reason, usage = None, None
    for event in events:
        usage = event.get("usage") or (event.get("x_groq") or {}).get("usage") or usage
        for choice in event.get("choices") or []:
            if choice.get("index"):
                continue
            finish_reason = choice.get("finish_reason") or finish_reason
            delta = choice.get("delta") or {}
            _add_to_message(message, delta)
            for part in delta.get("tool_calls") or []:
                _add_to_calls(calls, part)
    if finish_reason is None:
        raise ValueError("the stream ended early")
    message["tool_calls"] = list(calls.values())
    return {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}


def _add_to_message(message: dict[str, Any], delta: dict[str, Any]) -> None:
    for name, part in delta.items():
        if not part:
            continue
        if name == "reasoning_details":
            for detail in part:
                _add_to_details(message.setdefault(name, []), detail)
        elif name in _STREAMED_TEXTS and name in message:
            if isinstance(part, list) or isinstance(message[name], list):
                message[name], part = _as_parts(message[name]), _as_parts(part)
            message[name] += part
        elif name in (*_STREAMED_TEXTS, *_SENT_BACK):
            message[name] = part


def _as_parts(content: str | list[Any]) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _add_to_details(details: list[dict[str, Any]], part: dict[str, Any]) -> None:
    """Text comes in pieces and its signature last. Encrypted reasoning comes whole."""
    last = details[-1] if details else {}
    is_same = all(last.get(name) == part.get(name) for name in ("type", "index"))
    if not (last and is_same) or "data" in part or last.get("signature"):
        details.append(dict(part))
        return
    for name, value in part.items():
        if value:
            last[name] = (last.get(name) or "") + value if name in ("text", "summary") else value


def _add_to_calls(calls: dict[object, dict[str, Any]], part: dict[str, Any]) -> None:
    function, place = part.get("function") or {}, part.get("index")
    known = calls.get(place)
    # Some servers give whole calls no index, or all the same one.
    if (
        known
        and function.get("name")
        and (place is None or part.get("id") not in (None, "", known.get("id")))
    ):
        calls[object()] = calls.pop(place)
    call = calls.setdefault(place, {"function": {"name": "", "arguments": ""}})
    call.update({name: part[name] for name in ("id", *_SENT_BACK) if part.get(name)})
    call["function"]["name"] = call["function"]["name"] or function.get("name") or ""
    if arguments := function.get("arguments"):
        call["function"]["arguments"] += openai_common.arguments_text(arguments)
