"""OpenAI's Responses API, used without any state on the server."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from stepline.schemas.definitions import Model
from stepline.schemas.wire import File
from stepline.schemas.wire.files import PDF

from . import openai_common, replies
from .prompts import Message, Prompt, Stop, ToolCall, Turn, UserMessage, make_ids_distinct

NEGOTIABLE: Mapping[str, str] = openai_common.CACHE_FIELDS | {
    "include": r"encrypted.content is not supported|\binclude\b",
    "json_schema": r"text\.format|json_schema|response_format",
}
_STOPS: dict[str, Stop] = {"max_output_tokens": "cut_off", "content_filter": "refused"}


def request(model: Model, prompt: Prompt, refused: Set[str]) -> dict[str, Any]:
    items = [item for message in prompt.messages for item in _items(message)]
    body: dict[str, Any] = {"model": model.model_id, "input": items, "store": False}
    if prompt.instructions and openai_common.marks_instructions(model, refused):
        marked = {"type": "input_text", "text": prompt.instructions} | openai_common.BREAKPOINT
        items.insert(0, {"role": "developer", "content": [marked]})
    elif prompt.instructions:
        body["instructions"] = prompt.instructions
    if "include" not in refused:
        body["include"] = ["reasoning.encrypted_content"]
    if model.max_output_tokens:
        body["max_output_tokens"] = model.max_output_tokens
    # Strict mode is this API's default, and would make every optional argument required.
    if prompt.tools:
        body["tools"] = [
            {"type": "function", **f, "strict": False}
            for f in map(openai_common.function, prompt.tools)
        ]
    # Beside tools, a format makes some compatible servers stop calling them.
    is_safe = openai_common.is_openais_own(model) or not prompt.tools
    if (schema := openai_common.answer_schema(prompt)) and is_safe and "json_schema" not in refused:
        body["text"] = {"format": {"type": "json_schema", **schema, "strict": False}}
    return body | openai_common.cache_key(model, prompt, refused)


def _items(message: Message) -> list[dict[str, Any]]:
    if isinstance(message, UserMessage):
        return [{"role": "user", "content": _content(message.text, message.files)}]
    if isinstance(message, Turn):
        # A turn that was taken on chat completions has a message here, and no list of items.
        return message.native if isinstance(message.native, list) else _plain(message)
    outputs = ({"call_id": r.call.id, "output": _content(r.text, r.files)} for r in message)
    return [{"type": "function_call_output", **output} for output in outputs]


def _content(text: str, files: Sequence[File]) -> str | list[dict[str, str]]:
    parts = [
        {"type": "input_file", "filename": f"file{number}.pdf", "file_data": file.data_uri}
        if file.media_type == PDF
        else {"type": "input_image", "image_url": file.data_uri, "detail": "auto"}
        for number, file in enumerate(files, 1)
    ]
    return [{"type": "input_text", "text": text}, *parts] if parts else text


def _plain(turn: Turn) -> list[dict[str, Any]]:
    said = [{"role": "assistant", "content": turn.text}] if turn.text else []
    calls = ({"call_id": c.id, "name": c.name, "arguments": c.arguments} for c in turn.calls)
    return said + [{"type": "function_call", **call} for call in calls]


def turn(reply: Any) -> Turn:
    # The API writes nulls that it does not take back.
    items = [{k: v for k, v in item.items() if v is not None} for item in reply["output"]]
    calls = [item for item in items if item["type"] == "function_call"]
    make_ids_distinct(calls, "call_id")
    messages = [item for item in items if item["type"] == "message"]
    # Remarks on the way to an answer are no part of it.
    answers = [item for item in messages if item.get("phase") != "commentary"]
    parts = [part for item in (messages if calls else answers) for part in item["content"]]
    counts = reply.get("usage") or {}
    cache = counts.get("input_tokens_details") or {}
    result = Turn(
        text="".join(part["text"] for part in parts if part["type"] == "output_text"),
        calls=[
            ToolCall(c["call_id"], c["name"], openai_common.arguments_text(c.get("arguments")))
            for c in calls
        ],
        stop=_stop(reply, items),
        usage=replies.usage(
            counts.get("input_tokens"),
            counts.get("output_tokens"),
            cache.get("cached_tokens"),
            cache.get("cache_write_tokens"),
        ),
        native=_to_send_back(items),
    )
    if refusals := [part["refusal"] for part in parts if part["type"] == "refusal"]:
        result.text, result.stop = " ".join(refusals), "refused"
    result.text = replies.without_thinking(result.text)
    return result


def _stop(reply: Any, items: list[dict[str, Any]]) -> Stop:
    if reply["status"] == "incomplete":
        return _STOPS.get((reply.get("incomplete_details") or {}).get("reason", ""), "unknown")
    if reply["status"] != "completed":
        raise ValueError("the response has not ended")
    return "cut_off" if any(item.get("status") == "incomplete" for item in items) else "finished"


def _to_send_back(items: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    reasoning = [item for item in items if item["type"] == "reasoning"]
    # Without its content, reasoning is only an ID, which a server that stored nothing refuses.
    if not all(item.get("encrypted_content") or item.get("content") for item in reasoning):
        return None
    says_more = any(i["type"] not in ("message", "function_call") or "phase" in i for i in items)
    return items if says_more else None


def assemble(events: list[Any]) -> dict[str, Any]:
    ends = ("response.completed", "response.incomplete", "response.failed")
    (reply,) = (event["response"] for event in events if event["type"] in ends)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    return dict(reply, output=reply.get("output") or done)
