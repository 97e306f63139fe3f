"""OpenAI's chat completions, as the many compatible servers speak it."""

from typing import Any

from stepline.agents.models.turns import Message, Prompt, Stop, Turn, make_ids_distinct
from stepline.schemas import exact_json
from stepline.schemas.model_definition import Model

DEFAULT_URL = "https://api.openai.com/v1"
KEY_VARIABLE = "OPENAI_API_KEY"

# Reasoning that its provider wants back. Other extras are dropped: strict servers refuse them.
_SENT_BACK = ("reasoning_content", "reasoning_details", "extra_content", "thought_signature")
_STOPS: dict[str, Stop] = {
    "stop": "finished",
    "tool_calls": "finished",
    "function_call": "finished",
    "eos": "finished",
    "eos_token": "finished",
    "stop_sequence": "finished",
    "": "finished",
    "content_filter": "refused",
}


def endpoint(base_url: str) -> str:
    return f"{base_url}/chat/completions"


def headers(api_key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {api_key}"} if api_key else {}


def request(model: Model, prompt: Prompt) -> dict[str, Any]:
    messages = [{"role": "system", "content": prompt.instructions}] if prompt.instructions else []
    for message in prompt.messages:
        messages += _messages(message, model)
    body: dict[str, Any] = {"model": model.name.partition(":")[2], "messages": messages}
    if model.max_output_tokens:
        body["max_completion_tokens"] = model.max_output_tokens
    if prompt.tools:
        body["tools"] = [
            {
                "type": "function",
                "function": {
                    "name": t.name,
                    "description": t.description,
                    "parameters": t.parameters,
                },
            }
            for t in prompt.tools
        ]
    elif prompt.output_schema and prompt.output_schema.get("type") == "object":
        # Beside tools, some servers refuse a response format and others stop calling tools.
        schema = {"name": "answer", "schema": prompt.output_schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return body


def _messages(message: Message, model: Model) -> list[dict[str, Any]]:
    if isinstance(message, str):
        return [{"role": "user", "content": message}]
    if isinstance(message, Turn):
        return [
            message.native if message.native and message.model == model.name else _plain(message)
        ]
    return [{"role": "tool", "tool_call_id": r.call_id, "content": r.text} for r in message]


def _plain(turn: Turn) -> dict[str, Any]:
    if not turn.calls:
        return {"role": "assistant", "content": turn.text}
    calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"], "arguments": call["arguments"]},
        }
        for call in turn.calls
    ]
    return {"role": "assistant", "content": turn.text or None, "tool_calls": calls}


def turn(reply: Any) -> Turn:
    choice = reply["choices"][0]
    message = choice["message"]
    content = message.get("content") or ""
    given_calls = message.get("tool_calls") or []
    make_ids_distinct(given_calls)
    result = Turn(
        text=content if isinstance(content, str) else _text_parts(content),
        calls=[_call(call) for call in given_calls],
        # A reason that we do not know may mean that the reply is incomplete.
        stop=_STOPS.get(choice.get("finish_reason") or "", "cut_off"),
        usage=_usage(reply.get("usage") or {}),
    )
    if message.get("refusal"):
        result.text, result.stop = message["refusal"], "refused"

    native = _plain(result) | {name: message[name] for name in _SENT_BACK if message.get(name)}
    if isinstance(content, list):
        native["content"] = content
    for kept, given in zip(native.get("tool_calls", []), given_calls, strict=True):
        kept.update({name: given[name] for name in _SENT_BACK if given.get(name)})
    result.native = None if native == _plain(result) else native
    return result


def _text_parts(parts: list[Any]) -> str:
    return "".join(part["text"] for part in parts if part["type"] == "text")


def _call(call: Any) -> dict[str, str]:
    arguments = call["function"].get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = exact_json.dumps(arguments).decode()
    return {"id": call["id"], "name": str(call["function"]["name"]), "arguments": arguments}


def _usage(usage: Any) -> dict[str, int]:
    return {
        "input_tokens": int(usage.get("prompt_tokens") or 0),
        "output_tokens": int(usage.get("completion_tokens") or 0),
        "cached_tokens": int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
    }


def assemble(events: list[Any]) -> dict[str, Any]:
    message: dict[str, Any] = {}
    calls: dict[int, dict[str, Any]] = {}
    finish_reason, usage = None, None
    for event in events:
        usage = event.get("usage") or event.get("x_groq", {}).get("usage") or usage
        for choice in event.get("choices") or []:
            finish_reason = choice.get("finish_reason") or finish_reason
            delta = choice.get("delta") or {}
            for name in ("content", "reasoning_content", "refusal"):
                message[name] = message.get(name, "") + (delta.get(name) or "")
            for part in delta.get("tool_calls") or []:
                call = calls.setdefault(part["index"], {"function": {"name": "", "arguments": ""}})
                call.update({k: part[k] for k in ("id", *_SENT_BACK) if part.get(k)})
                for name in call["function"]:
                    call["function"][name] += part.get("function", {}).get(name) or ""
    if finish_reason is None:
        raise ValueError("the stream ended early")
    message["tool_calls"] = list(calls.values())
    return {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}
