"""Anthropic's Messages API."""

import re
from typing import Any

from stepline.agents.models.turns import Message, Prompt, Stop, Turn, make_ids_distinct
from stepline.schemas import exact_json
from stepline.schemas.model_definition import Model

DEFAULT_URL = "https://api.anthropic.com"
KEY_VARIABLE = "ANTHROPIC_API_KEY"

_DEFAULT_MAX_TOKENS = 4096
_STOPS: dict[str, Stop] = {
    "end_turn": "finished",
    "tool_use": "finished",
    "stop_sequence": "finished",
    "refusal": "refused",
}
_DELTA_FIELDS = ("text", "thinking", "signature", "partial_json")


def endpoint(base_url: str) -> str:
    return f"{base_url.removesuffix('/v1')}/v1/messages"


def headers(api_key: str | None) -> dict[str, str]:
    return {"anthropic-version": "2023-06-01"} | ({"x-api-key": api_key} if api_key else {})


def request(model: Model, prompt: Prompt) -> dict[str, Any]:
    body: dict[str, Any] = {
        "model": model.name.partition(":")[2],
        "max_tokens": model.max_output_tokens or _DEFAULT_MAX_TOKENS,
        "messages": [m for item in prompt.messages if (m := _message(item, model))["content"]],
    }
    if prompt.instructions:
        body["system"] = prompt.instructions
    if prompt.tools:
        body["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in prompt.tools
        ]
    return body


def _message(message: Message, model: Model) -> dict[str, Any]:
    if isinstance(message, str):
        return {"role": "user", "content": message}
    if isinstance(message, Turn):
        own = message.native and message.model == model.name
        return {"role": "assistant", "content": message.native if own else _plain(message)}
    results = [
        {
            "type": "tool_result",
            "tool_use_id": _portable(result.call_id),
            "content": result.text,
            "is_error": result.is_error,
        }
        for result in message
    ]
    return {"role": "user", "content": results}


def _portable(call_id: str) -> str:
    # Another provider's ID may hold characters that this one refuses.
    return re.sub(r"[^A-Za-z0-9_-]", "_", call_id)


def _plain(turn: Turn) -> list[dict[str, Any]]:
    blocks: list[dict[str, Any]] = [{"type": "text", "text": turn.text}] if turn.text else []
    for call in turn.calls:
        try:
            arguments = exact_json.loads(call["arguments"])
        except exact_json.JsonError:
            arguments = None
        blocks.append(
            {
                "type": "tool_use",
                "id": _portable(call["id"]),
                "name": call["name"],
                "input": arguments if isinstance(arguments, dict) else {},
            }
        )
    return blocks


def turn(reply: Any) -> Turn:
    blocks = reply["content"]
    uses = [block for block in blocks if block["type"] == "tool_use"]
    make_ids_distinct(uses)
    usage = reply.get("usage") or {}
    cached = int(usage.get("cache_read_input_tokens") or 0)
    # Unlike OpenAI, Anthropic counts the cache on top of input_tokens.
    written = int(usage.get("cache_creation_input_tokens") or 0)
    result = Turn(
        text="".join(block["text"] for block in blocks if block["type"] == "text"),
        calls=[
            {"id": u["id"], "name": u["name"], "arguments": exact_json.dumps(u["input"]).decode()}
            for u in uses
        ],
        stop=_STOPS.get(reply["stop_reason"], "cut_off"),
        usage={
            "input_tokens": int(usage.get("input_tokens") or 0) + cached + written,
            "output_tokens": int(usage.get("output_tokens") or 0),
            "cached_tokens": cached,
        },
    )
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
                    block[name] = block.get(name, "") + event["delta"][name]
            case "message_delta":
                reply["stop_reason"] = event["delta"]["stop_reason"]
                reply["usage"] |= {k: v for k, v in event.get("usage", {}).items() if v is not None}
    for block in reply["content"]:
        if (text := block.pop("partial_json", "")) and reply["stop_reason"] in _STOPS:
            block["input"] = exact_json.loads(text)
    return reply
