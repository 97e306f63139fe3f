"""One tool of an MCP server."""

import asyncio
import base64
import difflib
from collections.abc import Iterator
from typing import Any

import httpx2
from mcp.types import (
    AudioContent,
    CallToolResult,
    EmbeddedResource,
    ImageContent,
    TextContent,
    TextResourceContents,
)

from stepline.schemas import errors
from stepline.schemas.definitions import Tool, ToolExecution
from stepline.schemas.support import brief, describe, exact_json, shapes
from stepline.schemas.wire import File
from stepline.schemas.wire.files import SIGNATURES

from .invoker import Attempt, Invoker, RawReply, closed_shape
from .mcp_servers import Connector, Observed


class McpTool(Invoker):
    def __init__(
        self, name: str, tool: Tool, connector: Connector, execution: ToolExecution
    ) -> None:
        self._name = name
        self._tool = tool
        self._connector = connector
        self._execution = execution
        self._take(tool.parameters if isinstance(tool.parameters, dict) else {})

    def _take(self, parameters: dict[str, Any]) -> None:
        self.parameters = parameters or {"type": "object", "additionalProperties": True}
        self._shape = closed_shape(self.parameters, *self._tool.supplied)

    async def start(self) -> None:
        if self._tool.parameters:
            return
        server = f"The MCP server '{self._connector.name}'"
        try:
            listed = await self._connector.tools()
        except Exception as error:
            raise errors.SteplineError(
                f"{server} cannot list its tools: {describe(_innermost(error))}. Check "
                "mcp_servers, or give the tool its 'parameters' so that no list is needed."
            ) from None
        if self._name not in listed:
            nearest = difflib.get_close_matches(self._name, listed, n=5, cutoff=0)
            raise errors.DefinitionError(
                f"{server} has no tool '{self._name}'. It has: {', '.join(nearest)}."
            )
        try:
            shapes.check_schema(listed[self._name].input_schema)
        except ValueError as error:
            raise errors.DefinitionError(
                f"{server} describes '{self._name}' wrongly: {error}"
            ) from None
        self.description = listed[self._name].description or ""
        self._take(listed[self._name].input_schema)

    def check(self, arguments: dict[str, Any]) -> None:
        self._shape.parse(arguments)

    async def invoke(self, attempt: Attempt) -> RawReply:
        context, observed = attempt.context, Observed()
        meta: Any = {
            "traceparent": context.headers["traceparent"],
            "stepline/task-id": context.task_id,
            "stepline/idempotency-key": context.idempotency_key,
            "stepline/user": context.user,
            "stepline/tenant": context.tenant,
        }
        sent, result = False, None
        try:
            async with (
                asyncio.timeout(self._execution.timeout_seconds),
                self._connector.connected(context.headers, observed) as client,
            ):
                if attempt.last_check:
                    attempt.last_check()
                sent = True
                observed.responses.clear()
                arguments = attempt.arguments | attempt.page
                result = await client.call_tool(self._name, arguments, meta=meta)
        except Exception as error:
            if result is None and sent and observed.has_overflowed:
                raise errors.ReplyTooLarge(self._execution.max_reply_bytes) from None
            if result is None:
                return _without_result(_innermost(error), sent, observed.responses)
        # A text resource is data like any other, so a contract that lists fields keeps it out.
        lists_fields = self._tool.contract and self._tool.contract.lists_fields
        shown = (f for f in _files_in(result) if f.media_type in SIGNATURES or not lists_fields)
        body, attached = self._read(result), [file.model_dump() for file in shown]
        if self._tool.reply == "file" and len(attached) == 1 and not body:
            return RawReply(attached[0])
        return RawReply(body, files=attached)

    def _read(self, result: CallToolResult) -> Any:
        text = "\n".join(part.text for part in result.content if isinstance(part, TextContent))
        if result.is_error:
            # No contract covers the error's text.
            detail = f": {brief(text)}" if self._tool.is_unchecked else ""
            raise errors.Uncertain(f"it reported an error{detail}", retry=False, own=True)
        if not text and result.structured_content is None and any(_files_in(result)):
            return None
        structured = result.structured_content is not None and self._tool.reply == "json"
        try:
            content = exact_json.dumps(result.structured_content if structured else text)
            if len(content) > (limit := self._execution.max_reply_bytes):
                raise errors.ReplyTooLarge(limit)
            return exact_json.loads(content if structured or self._tool.reply != "json" else text)
        except errors.JsonError:
            raise errors.BrokenContract(
                errors.Violation("", "JSON, unless `reply: text`", "not JSON")
            ) from None


def _files_in(result: CallToolResult) -> Iterator[File]:
    for part in result.content:
        if isinstance(part, ImageContent | AudioContent):
            yield _decoded(part.data, part.mime_type, "")
        elif isinstance(part, EmbeddedResource):
            resource, name = part.resource, str(part.resource.uri).rpartition("/")[2]
            if isinstance(resource, TextResourceContents):
                yield File(data=resource.text.encode(), name=name, media_type="text/plain")
            else:
                yield _decoded(resource.blob, resource.mime_type, name)


def _decoded(encoded: str, media_type: str | None, name: str) -> File:
    try:
        return File(data=base64.b64decode(encoded), name=name, media_type=media_type or "")
    except ValueError:
        raise errors.BrokenContract(
            errors.Violation("", "a file in base64", "other text")
        ) from None


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _without_result(error: BaseException, sent: bool, responses: list[httpx2.Response]) -> RawReply:
    if isinstance(error, errors.TooLateToSend):
        raise error
    last = responses[-1] if responses else None
    if last is not None and last.status_code in (401, 402, 403, 429):
        return RawReply(None, last.status_code, last.headers)
    if not sent:
        raise errors.Unavailable(f"cannot reach its MCP server: {describe(error)}")
    raise errors.Uncertain(f"its MCP server gave no result ({type(error).__name__})")
