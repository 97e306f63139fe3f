"""A tool that is a typed function. Its return type is its contract."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, create_model

from stepline.schemas import exact_json
from stepline.schemas.errors import DefinitionError
from stepline.schemas.shapes import Shape, ShapeError
from stepline.tools.faults import BrokenContract, Uncertain
from stepline.tools.functions import call_function
from stepline.tools.invoker import CallContext


class PythonTool:
    def __init__(self, name: str, function: Callable[..., Any], timeout: float) -> None:
        self._function = function
        self._timeout = timeout
        try:
            hints = get_type_hints(function, include_extras=True)
            if "return" not in hints:
                raise TypeError("it needs a return type, which is its contract")
            self._context_names = [key for key, hint in hints.items() if hint is CallContext]
            self._arguments = Shape(self._arguments_model(name, hints))
            self._result = Shape(hints["return"])
            self.parameters = self._arguments.schema
            self.result_schema = self._result.schema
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

    async def invoke(
        self,
        arguments: dict[str, Any],
        context: CallContext,
        last_check: Callable[[], None] | None = None,
    ) -> Any:
        parsed = self._arguments.parse(arguments)
        given = {key.removeprefix("given_"): value for key, value in parsed}
        given |= dict.fromkeys(self._context_names, context)
        try:
            async with asyncio.timeout(self._timeout):
                result = await call_function(self._function, (), given, last_check)
        except TimeoutError:
            raise Uncertain(f"it took longer than {self._timeout:g} s") from None
        return self.read_reply(result)

    def read_reply(self, reply: Any) -> Any:
        try:
            return self._result.listed(exact_json.loads(exact_json.dumps(reply)))
        except exact_json.JsonError as error:
            raise BrokenContract(f"its result cannot be stored as JSON: {error}") from None
        except ShapeError as error:
            raise BrokenContract(f"its result is not of the declared type: {error}") from None
