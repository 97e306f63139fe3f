"""A tool that is a typed function. Its return type is its contract."""

import asyncio
import inspect
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model

from stepline.schemas.definitions import Tool
from stepline.schemas.errors import BrokenContract, DefinitionError, JsonError, Uncertain, Violation
from stepline.schemas.support import Shape, exact_json

from .functions import call_function
from .invoker import Attempt, CallContext, Invoker, RawReply


class PythonTool(Invoker):
    def __init__(self, name: str, tool: Tool, timeout: float) -> None:
        self._function: Any = tool.python
        self._timeout = timeout
        try:
            hints = get_type_hints(self._function, include_extras=True)
            if "return" not in hints:
                raise TypeError("it needs a return type, which is its contract")
            self._context_names = [key for key, hint in hints.items() if hint is CallContext]
            self._arguments = Shape(self._arguments_model(name, hints))
            self.parameters = self._arguments.schema
            self.returns = Shape(hints["return"])
            has_contract = tool.is_unchecked or (tool.contract and tool.contract.lists_fields)
            if _allows_anything(self.returns.schema) and not has_contract:
                raise TypeError(
                    "its return type lists no fields. Return a pydantic model or a TypedDict, "
                    "or set `contract` to its fields or to unchecked"
                )
        except (NameError, TypeError, PydanticUserError) as error:
            raise DefinitionError(f"The tool '{name}' cannot be used: {error}") from None

    def _arguments_model(self, name: str, hints: dict[str, Any]) -> Any:
        fields: dict[str, Any] = {}
        for key, parameter in inspect.signature(self._function).parameters.items():
            named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if key not in hints or not named:
                raise TypeError(f"its parameter '{key}' must have a type and be passable by name")
            if key not in self._context_names:
                default = ... if parameter.default is parameter.empty else parameter.default
                # The prefix keeps names such as `json` or `copy` clear of BaseModel's own.
                fields[f"given_{key}"] = (hints[key], Field(default, alias=key))
        return create_model(name, __config__=ConfigDict(extra="forbid"), **fields)

    def check(self, arguments: dict[str, Any]) -> None:
        self._arguments.parse(arguments)

    async def invoke(self, attempt: Attempt) -> RawReply:
        try:
            parsed = self._arguments.parse(attempt.arguments | attempt.page)
        except ValueError as error:
            raise Uncertain(f"it does not take its page: {error}", retry=False, own=True) from None
        given = {key.removeprefix("given_"): value for key, value in parsed}
        given |= dict.fromkeys(self._context_names, attempt.context)
        try:
            async with asyncio.timeout(self._timeout):
                result = await call_function(self._function, (), given, attempt.last_check)
        except TimeoutError:
            raise Uncertain(f"it took longer than {self._timeout:g} s") from None
        return as_reply(result)


def as_reply(result: Any) -> RawReply:
    try:
        return RawReply(exact_json.loads(exact_json.dumps(_without_defaults(result))))
    except (JsonError, RecursionError):
        raise BrokenContract(Violation("", "JSON data", "what JSON cannot hold")) from None


def _without_defaults(value: Any) -> Any:
    """A model's default, such as 0, must not pass for something that the source said."""
    if isinstance(value, list | tuple):
        return list(map(_without_defaults, value))
    if isinstance(value, dict):
        return {key: _without_defaults(item) for key, item in value.items()}
    is_model = isinstance(value, BaseModel)
    return value.model_dump(by_alias=True, exclude_unset=True) if is_model else value


def _allows_anything(schema: dict[str, Any]) -> bool:
    if "anyOf" in schema or "items" in schema:
        return any(map(_allows_anything, schema.get("anyOf") or [schema["items"]]))
    return not schema or (schema.get("additionalProperties") is True and "properties" not in schema)
