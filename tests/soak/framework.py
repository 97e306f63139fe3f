"""The soak's Pydantic AI agent. Its first turn makes a write, and its second answers."""

import os

import aiohttp
import pydantic_ai
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from stepline.integrations import call_context
from stepline.integrations.pydantic_ai import durable


def _post(path, body, **headers):
    return aiohttp.request("POST", f"{os.environ['SOAK_URL']}/{path}", json=body, headers=headers)


async def _turn(messages, _):
    async with _post("spare/chat/completions", {}) as reply:
        if reply.status != 200:
            raise ModelHTTPError(reply.status, "spare")
        number = (await reply.json())["choices"][0]["message"]["content"]
    if len(messages) == 1:
        arguments = {"id": messages[0].parts[-1].content, "seen": number}
        return ModelResponse([ToolCallPart("noted", arguments)])
    return ModelResponse([TextPart(f"{messages[1].parts[0].args['seen']} {number}")])


async def noted(id: str, seen: str) -> dict[str, int]:
    """Write a note."""
    key = {"X-Idempotency-Key": call_context().idempotency_key}
    async with _post("noted", {"id": id, "seen": seen}, **key) as reply:
        return await reply.json()


clerk = durable(
    pydantic_ai.Agent(FunctionModel(_turn), tools=[noted]), writes={"noted": {"approval": "never"}}
)
