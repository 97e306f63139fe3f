"""A tool that is a typed function. Its return type is its contract."""

import asyncio
import contextlib
from typing import Any

from stepline.schemas.definitions import Tool
from stepline.schemas.errors import BrokenContract, DefinitionError, Uncertain, Violation
from stepline.schemas.support import Shape, exact_json, python_values

from .functions import call_function
from .invoker import Attempt, Invoker, RawReply


class PythonTool(Invoker):
    def __init__(self, name: str, tool: Tool, timeout: float) -> None:
        self._function: Any = tool.python
        self._timeout = timeout
        try:
            self._signature = tool.signature(name)
        except NameError as error:
            raise DefinitionError(f"The tool '{name}' cannot be used: {error}") from None
        self.parameters, self.returns = self._signature.parameters, self._signature.returns

    def check(self, arguments: dict[str, Any]) -> None:
        self._signature.parse(arguments)

    async def invoke(self, attempt: Attempt) -> RawReply:
        try:
            given = self._signature.parse(attempt.arguments | attempt.page)
        except ValueError as error:
            raise Uncertain(f"it does not take its page: {error}", retry=False, own=True) from None
        given |= dict.fromkeys(self._signature.context_names, attempt.context)
        try:
            async with asyncio.timeout(self._timeout):
                result = await call_function(self._function, (), given, attempt.last_check, self)
        except TimeoutError:
            raise Uncertain(f"it took longer than {self._timeout:g} s") from None
        return as_reply(result, self.returns)


def as_reply(result: Any, returns: Shape | None) -> RawReply:
    try:
        if returns and python_values.holds_models(result):
            # If they are not of the declared types, the contract says how they differ.
            with contextlib.suppress(ValueError):
                return RawReply(
                    exact_json.plain(returns.listed_from_python(result)), is_listed=True
                )
        return RawReply(exact_json.plain(_without_defaults(result)))
    except (ValueError, RecursionError):
        raise BrokenContract(Violation("", "JSON data", "what JSON cannot hold")) from None


def _without_defaults(value: Any) -> Any:
    if not python_values.holds_models(value):
        return value
    return python_values.dumped(python_values.adapter_for(Any), value, exclude_unset=True)
