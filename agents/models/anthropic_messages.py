"""Anthropic's Messages API."""

import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

from stepline.schemas.definitions import Model
from stepline.schemas.errors import JsonError
from stepline.schemas.support import exact_json
from stepline.schemas.wire import File
from stepline.schemas.wire.files import PDF

from . import replies
from .prompts import Message, Prompt, Stop, ToolCall, Turn, UserMessage, make_ids_distinct
from .provider_errors import values_named

NEGOTIABLE: Mapping[str, str] = {
    "output_limit": "max_tokens",
    "cache_control": "cache_control",
    "system": "cache_control",
}

# The limit is required, and covers thinking too. Every model allows the smaller one.
_OUTPUT_TOKENS, _FEWEST_OUTPUT_TOKENS = 16_384, 4096
_CACHED = {"cache_control": {"type": "ephemeral"}}
_STOPS: dict[str, Stop] = {
    **dict.fromkeys(("end_turn", "tool_use", "stop_sequence"), "finished"),
    "refusal": "refused",
    "max_tokens": "cut_off",
    "model_context_window_exceeded": "overflow",
    "pause_turn": "paused",
    "schema_enforcement_failed": "malformed",
}
_DELTA_FIELDS = ("text", "thinking", "signature", "partial_json")


def output_limit(model: Model) -> int:
    if model.max_output_tokens:
        return model.max_output_tokens
    share = (model.context_tokens or 4 * _OUTPUT_TOKENS) // 4
    thinking = max(values_named(model.options, "budget_tokens"), default=0)
    return max(min(_OUTPUT_TOKENS, share), _FEWEST_OUTPUT_TOKENS + int(thinking))


def request(model: Model, prompt: Prompt, refused: Set[str]) -> dict[str, Any]:
    is_lowered = "output_limit" in refused and not model.max_output_tokens
    body: dict[str, Any] = (
        {"anthropic_version": "vertex-2023-10-16"}
        if model.vendor == "vertex"
        else {"model": model.model_id}
    )
    body["max_tokens"] = _FEWEST_OUTPUT_TOKENS if is_lowered else output_limit(model)
    body["messages"] = [m for item in prompt.messages if (m := _message(item))["content"]]
    if prompt.instructions:
        # This mark serves all tasks of the agent, and the one on the request a task's next turn.
        marked = [{"type": "text", "text": prompt.instructions} | _CACHED]
        body["system"] = (
            marked if model.prompt_caching and "system" not in refused else prompt.instructions
        )
    if model.prompt_caching and "cache_control" not in refused:
        body |= _CACHED
    if prompt.tools:
        body["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in prompt.tools
        ]
    return body


def _message(message: Message) -> dict[str, Any]:
    if isinstance(message, UserMessage):
        return {"role": "user", "content": _content(message.text, message.files)}
    if isinstance(message, Turn):
        return {"role": "assistant", "content": message.native or _plain(message)}
    results = [
        {
            "type": "tool_result",
            "tool_use_id": _portable(result.call.id),
            "content": _content(result.text, result.files),
            "is_error": result.is_error,
        }
        for result in message
    ]
    return {"role": "user", "content": results}


def _content(text: str, files: Sequence[File]) -> str | list[dict[str, Any]]:
    blocks = [
        {
            "type": "document" if file.media_type == PDF else "image",
            "source": {"type": "base64", "media_type": file.media_type, "data": file.base64},
        }
        for file in files
    ]
    return [*blocks, {"type": "text", "text": text}] if blocks else text


def _portable(call_id: str) -> str:
    # Another provider's ID may hold characters that this one refuses.
    return re.sub(r"[^A-Za-z0-9_-]", "_", call_id)


def _plain(turn: Turn) -> list[dict[str, Any]]:
    said = [{"type": "text", "text": turn.text}] if turn.text.strip() else []
    return said + [
        {"type": "tool_use", "id": _portable(c.id), "name": c.name, "input": arguments_of(c)}
        for c in turn.calls
    ]


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Another provider's model may have written what is no JSON object."""
    try:
        arguments = exact_json.loads(call.arguments)
    except JsonError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def turn(reply: Any) -> Turn:
    # The API writes empty text blocks that it does not take back.
    blocks = [block for block in reply["content"] if block["type"] != "text" or block["text"]]
    uses = [block for block in blocks if block["type"] == "tool_use"]
    make_ids_distinct(uses)
    counts = reply.get("usage") or {}
    read, written = (int(counts.get(f"cache_{n}_input_tokens") or 0) for n in ("read", "creation"))
    # Unlike OpenAI, Anthropic counts the cache on top of input_tokens.
    inputs = int(counts.get("input_tokens") or 0) + read + written
    result = Turn(
        text="".join(block["text"] for block in blocks if block["type"] == "text"),
        calls=[ToolCall(u["id"], u["name"], exact_json.dumps(u["input"]).decode()) for u in uses],
        stop=_STOPS.get(reply["stop_reason"], "unknown"),
        usage=replies.usage(inputs, counts.get("output_tokens"), read, written),
    )
    if result.stop == "refused":
        result.text = (reply.get("stop_details") or {}).get("explanation") or result.text
    result.native = None if blocks == _plain(result) else blocks
    return result


def assemble(events: list[Any]) -> dict[str, Any]:
    reply: dict[str, Any] = {"content": [], "usage": {}}
    for event in events:
        match event["type"]:
            case "message_start":
                reply["usage"] = event["message"]["usage"]
            case "content_block_start":
                reply["content"].append(event["content_block"])
            case "content_block_delta":
                block = reply["content"][event["index"]]
                for name in event["delta"].keys() & _DELTA_FIELDS:
                    block[name] = (block.get(name) or "") + event["delta"][name]
                if citation := event["delta"].get("citation"):
                    block["citations"] = [*(block.get("citations") or ()), citation]
            case "message_delta":
                reply |= event["delta"]
                reply["usage"] |= {k: v for k, v in event.get("usage", {}).items() if v is not None}
    is_whole = _STOPS.get(reply["stop_reason"]) in ("finished", "paused")
    for block in reply["content"]:
        if (text := block.pop("partial_json", "")) and is_whole:
            block["input"] = exact_json.loads(text)
    return reply
