"""Providers that refuse what the real ones refuse.

Each holds a request to the types of the provider's SDK, and writes its reply through them. It signs
its reasoning, and demands it back. A script gives the turns: text, or a dict of calls by tool.
"""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field

from tests.agents.models import sdk_types
from tests.support.world import status

USAGE = {"input_tokens": 9000, "output_tokens": 70, "cached_tokens": 5000}
WRITTEN = 3000


class Refusal(Exception):
    pass


def demand(condition, message):
    if not condition:
        raise Refusal(message)


def conforms(value, kind):
    found = sdk_types.problem(value, kind)
    demand(found is None, found)


def sign(*parts):
    """Cache marks may move without changing a conversation."""
    text = re.sub(r', "cache_control": {[^}]*}', "", json.dumps(parts))
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def nodes(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from nodes(item)


def decoded(encoded):
    return base64.urlsafe_b64decode(encoded.rpartition(",")[2])


@dataclass
class Seen:
    """What the model got from one request."""

    body: dict
    turns: int
    signatures: list
    files: list
    schemas: list


@dataclass
class StandIn:
    script: list
    seen: list = field(default_factory=list)
    refusals: list = field(default_factory=list)
    given: list = field(default_factory=list)
    listed: list = field(default_factory=list)

    def serve(self, world):
        world.routes["model"] = lambda request: self._answer(request)
        return self

    def _answer(self, request):
        if request.method == "GET":
            return {"data": self.listed}
        try:
            seen = self.read(request)
            for schema in seen.schemas:
                self._check_tool(schema)
        except Refusal as refusal:
            self.refusals.append(str(refusal))
            error = {"type": "invalid_request_error", "message": str(refusal)}
            return status(400, error if isinstance(self, Bedrock) else {"error": error})
        self.seen.append(seen)
        turn, signature = self.script[seen.turns], self.signature(seen)
        self.given.append(signature)
        calls = [] if isinstance(turn, str) else list(turn.items())
        calls = [(f"call_{seen.turns}_{name}", name, arguments) for name, arguments in calls]
        return self.write(None if calls else turn, calls, signature)

    def _check_tool(self, schema):
        demand(schema.get("type") == "object", "a tool's schema must have the type object")
        demand(
            not {"oneOf", "anyOf", "allOf", "enum", "not"} & schema.keys(), "no union at the top"
        )
        for name in schema.get("properties", ()):
            demand(
                re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name), "property keys should match pattern"
            )
        for node in nodes(schema):
            demand(node.get("type") != "array" or "items" in node, "array schema missing items")

    def signature(self, seen):
        return sign(seen.turns)


class Responses(StandIn):
    def read(self, request):
        from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

        body = request.json
        demand(request.path.endswith("/responses"), "no such path")
        conforms(body, ResponseCreateParamsNonStreaming)
        demand(body["store"] is False, "this account keeps nothing")
        demand("reasoning.encrypted_content" in body["include"], "no reasoning was asked for")
        items = body["input"]
        kinds = [item.get("type") for item in items]
        for place, item in enumerate(items):
            if kinds[place] == "reasoning":
                demand(item.get("encrypted_content"), f"Item with id '{item['id']}' not found.")
            elif kinds[place] == "function_call":
                demand("id" not in item or "reasoning" in kinds[:place], "no 'reasoning' item")
        asked, answered = (
            [item["call_id"] for item in items if item.get("type") == kind]
            for kind in ("function_call", "function_call_output")
        )
        demand(asked == answered, "No tool output found for function call.")
        is_own = [
            k in ("reasoning", "function_call") or i.get("role") == "assistant"
            for k, i in zip(kinds, items, strict=True)
        ]
        return Seen(
            body,
            sum(own and not before for before, own in zip([False, *is_own], is_own, strict=False)),
            [item["encrypted_content"] for item in items if "encrypted_content" in item],
            [decoded(n[k]) for n in nodes(items) for k in ("image_url", "file_data") if k in n],
            [tool["parameters"] for tool in body.get("tools", ())],
        )

    def write(self, text, calls, signature):
        from openai.types.responses import Response

        output = [
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": signature}
        ]
        output += [
            {
                "type": "function_call",
                "id": "fc_1",
                "call_id": i,
                "name": name,
                "arguments": json.dumps(a),
            }
            for i, name, a in calls
        ]
        if text is not None:
            content = [{"type": "output_text", "text": text, "annotations": []}]
            about = {"id": "msg_1", "role": "assistant", "status": "completed"}
            output.append({"type": "message", "content": content, **about})
        usage = {
            "input_tokens": 9000,
            "input_tokens_details": {"cached_tokens": 5000, "cache_write_tokens": WRITTEN},
            "output_tokens": 70,
            "output_tokens_details": {"reasoning_tokens": 50},
            "total_tokens": 9070,
        }
        about = {"id": "resp_1", "created_at": 1, "model": "m", "object": "response", "tools": []}
        about |= {"parallel_tool_calls": True, "tool_choice": "auto", "status": "completed"}
        return Response.model_validate(about | {"output": output, "usage": usage}).model_dump(
            mode="json", by_alias=True
        )


class Chat(StandIn):
    """With reasoning as DeepSeek has it, beside the fields that OpenAI knows."""

    def read(self, request):
        from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming

        body = request.json
        demand(request.path.endswith("/chat/completions"), "no such path")
        signatures = [
            m.pop("reasoning_content") for m in body["messages"] if "reasoning_content" in m
        ]
        conforms(body, CompletionCreateParamsNonStreaming)
        owed = []
        for message in body["messages"]:
            demand(
                message.get("tool_call_id") == (owed.pop(0) if owed else None), "a result is due"
            )
            owed += [call["id"] for call in message.get("tool_calls", ())]
        return Seen(
            body,
            sum(message["role"] == "assistant" for message in body["messages"]),
            signatures,
            [
                decoded(n[k])
                for n in nodes(body["messages"])
                for k in ("url", "file_data")
                if k in n
            ],
            [tool["function"]["parameters"] for tool in body.get("tools", ())],
        )

    def write(self, text, calls, signature):
        from openai.types.chat import ChatCompletion

        message = {"role": "assistant", "content": text, "reasoning_content": signature}
        message["tool_calls"] = [
            {"id": i, "type": "function", "function": {"name": name, "arguments": json.dumps(a)}}
            for i, name, a in calls
        ]
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if calls else "stop",
        }
        usage = {"prompt_tokens": 9000, "completion_tokens": 70, "total_tokens": 9070}
        usage["prompt_tokens_details"] = {"cached_tokens": 5000, "cache_write_tokens": WRITTEN}
        about = {"id": "c", "created": 1, "model": "m", "object": "chat.completion"}
        reply = ChatCompletion.model_validate(about | {"choices": [choice], "usage": usage})
        return reply.model_dump(mode="json")


class Claude(StandIn):
    """Thinking is bound to the instructions, the tools and all messages before it."""

    account = "first"

    def read(self, request):
        from anthropic.types.message_create_params import MessageCreateParamsNonStreaming

        body = request.json
        if request.path.endswith(":rawPredict"):
            demand(body.pop("anthropic_version") == "vertex-2023-10-16", "no version")
            demand("model" not in body, "model: Extra inputs are not permitted")
            body["model"] = "in the path"
        else:
            demand(request.path.endswith("/v1/messages"), "no such path")
            demand(request.headers.get("anthropic-version"), "no version")
        conforms(body, MessageCreateParamsNonStreaming)
        messages, signatures = body["messages"], []
        for place, message in enumerate(messages):
            demand(message["content"], "messages must have non-empty content")
            for block in (n for n in nodes(message) if n.get("type") == "thinking"):
                signatures.append(block["signature"])
                demand(
                    block["signature"] == self._bound_to(body, messages[:place]),
                    "Invalid `signature` in `thinking` block. It is bound to another conversation.",
                )
        return Seen(
            body,
            sum(message["role"] == "assistant" for message in messages),
            signatures,
            [decoded(n["data"]) for n in nodes(messages) if n.get("type") == "base64"],
            [tool["input_schema"] for tool in body.get("tools", ())],
        )

    def _bound_to(self, body, earlier):
        return sign(self.account, body.get("system"), body.get("tools"), earlier)

    def signature(self, seen):
        return self._bound_to(seen.body, seen.body["messages"])

    def write(self, text, calls, signature):
        from anthropic.types import Message

        content = [{"type": "thinking", "thinking": "", "signature": signature}]
        content += [{"type": "tool_use", "id": i, "name": name, "input": a} for i, name, a in calls]
        content += [{"type": "text", "text": text}] if text else []
        usage = {"input_tokens": 1000, "output_tokens": 70, "cache_read_input_tokens": 5000}
        usage["cache_creation_input_tokens"] = WRITTEN
        about = {"id": "m", "model": "m", "role": "assistant", "type": "message", "usage": usage}
        about["stop_reason"] = "tool_use" if calls else "end_turn"
        return Message.model_validate(about | {"content": content}).model_dump(exclude_none=True)


class Gemini(StandIn):
    def read(self, request):
        from google.genai import types
        from pydantic import TypeAdapter, ValidationError

        body = request.json
        demand(request.path.endswith(":generateContent"), "no such path")
        kinds = {
            "contents": list[types.Content],
            "systemInstruction": types.Content,
            "tools": list[types.Tool],
            "toolConfig": types.ToolConfig,
            "generationConfig": types.GenerationConfig,
        }
        try:
            parsed = {
                k: TypeAdapter(kinds[k]).validate_json(json.dumps(v)) for k, v in body.items()
            }
        except (KeyError, ValidationError) as error:
            raise Refusal(f"Invalid JSON payload: {error}") from None
        own = [content.parts for content in parsed["contents"] if content.role == "model"]
        for parts in own:
            first = next((part for part in parts if part.function_call), None)
            demand(not first or first.thought_signature, "Function call lacks a thought_signature")
        parts = [part for content in parsed["contents"] for part in content.parts]
        inner = [q for p in parts if p.function_response for q in p.function_response.parts or ()]
        declared = [f for tool in parsed.get("tools", ()) for f in tool.function_declarations]
        return Seen(
            body,
            len(own),
            [base64.b64encode(p.thought_signature).decode() for p in parts if p.thought_signature],
            [part.inline_data.data for part in (*parts, *inner) if part.inline_data],
            [function.parameters_json_schema for function in declared],
        )

    finish_reason = "STOP"

    def write(self, text, calls, signature):
        from google.genai import types

        parts = [{"functionCall": {"name": n, "args": a}} for _, n, a in calls] or [{"text": text}]
        parts[0]["thoughtSignature"] = signature
        usage = {"promptTokenCount": 9000, "cachedContentTokenCount": 5000, "totalTokenCount": 9070}
        usage |= {"candidatesTokenCount": 20, "thoughtsTokenCount": 50}
        candidate = {
            "content": {"role": "model", "parts": parts},
            "finishReason": self.finish_reason,
        }
        reply = json.dumps({"candidates": [candidate], "usageMetadata": usage})
        parsed = types.GenerateContentResponse.model_validate_json(reply)
        return parsed.model_dump(mode="json", by_alias=True, exclude_none=True)


class Bedrock(StandIn):
    """Converse, with Claude's binding of thinking."""

    def _conforms(self, value, shape):
        import botocore.session
        from botocore.validate import ParamValidator

        service = botocore.session.get_session().get_service_model("bedrock-runtime")
        report = ParamValidator().validate(value, service.shape_for(shape))
        demand(not report.has_errors(), report.generate_report())

    def read(self, request):
        body = request.json
        demand(request.path.endswith("/converse"), "no such path")
        self._conforms(body | {"modelId": "in the path"}, "ConverseRequest")
        messages, signatures = body["messages"], []
        roles = [message["role"] for message in messages]
        demand(roles == (["user", "assistant"] * len(roles))[: len(roles)], "roles must alternate")
        for place, message in enumerate(messages):
            for block in (n["reasoningText"] for n in nodes(message) if "reasoningText" in n):
                signatures.append(block["signature"])
                is_valid = block["signature"] == self._bound_to(body, messages[:place])
                demand(is_valid, "Invalid `signature` in `thinking` block.")
        return Seen(
            body,
            roles.count("assistant"),
            signatures,
            [decoded(node["bytes"]) for node in nodes(messages) if "bytes" in node],
            [node["inputSchema"]["json"] for node in nodes(body) if "inputSchema" in node],
        )

    def _bound_to(self, body, earlier):
        blocks = [block for m in earlier for block in m["content"] if "cachePoint" not in block]
        return sign(body.get("system"), body.get("toolConfig"), blocks)

    def signature(self, seen):
        return self._bound_to(seen.body, seen.body["messages"])

    def write(self, text, calls, signature):
        content = [{"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": signature}}}]
        content += [{"toolUse": {"toolUseId": i, "name": name, "input": a}} for i, name, a in calls]
        content += [{"text": text}] if text else []
        usage = {"inputTokens": 1000, "outputTokens": 70, "totalTokens": 9070}
        reply = {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": "tool_use" if calls else "end_turn",
            "usage": usage | {"cacheReadInputTokens": 5000, "cacheWriteInputTokens": WRITTEN},
            "metrics": {"latencyMs": 1},
        }
        self._conforms(reply, "ConverseResponse")
        return reply


_KEY = {"api_key": "model-key-1234"}
_ON_VERTEX = {"project": "shop", "token": lambda: "vertex-token-1234"}
ROUTES = {
    "responses": (Responses, {"name": "openai:gpt-6-luna", "api": "responses"} | _KEY),
    "chat": (Chat, {"name": "openai:deepseek-reasoner"} | _KEY),
    "azure": (Responses, {"name": "azure:support"} | _KEY),
    "anthropic": (Claude, {"name": "anthropic:claude-sonnet-5-6"} | _KEY),
    "claude on vertex": (Claude, {"name": "vertex:claude-sonnet-5-6"} | _ON_VERTEX),
    "gemini": (Gemini, {"name": "gemini:gemini-3.8-flash"} | _KEY),
    "gemini on vertex": (Gemini, {"name": "vertex:gemini-3.8-flash"} | _ON_VERTEX),
    "bedrock": (
        Bedrock,
        {"name": "bedrock:global.anthropic.claude-sonnet-5-5", "region": "eu-west-1"} | _KEY,
    ),
}


def serve(world, route, *script):
    """The stand-in, and the keys of a model that reaches it."""
    kind, model = ROUTES[route]
    return kind(list(script)).serve(world), model
