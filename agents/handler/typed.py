"""Steps and calls whose result has its function's return type, on the first run as on any other."""

from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from stepline.schemas.definitions import Tool, signatures
from stepline.schemas.errors import DefinitionError, JsonError, StepFailed
from stepline.schemas.support import exact_json, python_values

from .steps import HandlerSteps, Options

_UNSTATED = object()


async def step(
    steps: HandlerSteps,
    options: Options,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    name = signatures.name_of(function)
    try:
        returns = signatures.hints_of(function).get("return", _UNSTATED)
    except NameError as error:
        raise DefinitionError(f"The return type of '{name}' cannot be found: {error}.") from None

    def to_json(result: Any) -> Any:
        data = exact_json.round_trip(result)[1]
        if returns is _UNSTATED and data != result:
            raise JsonError("the function states no return type to read it back as")
        try:
            is_same = returns is _UNSTATED or python_values.rebuilt(returns, data) == result
        except ValueError as error:
            raise JsonError(f"it cannot be read back as its return type: {_why(error)}") from None
        if not is_same:
            raise JsonError("it would come back changed. Name the step, to get it as JSON data")
        return data

    data = await steps.step(options, name, function, args, kwargs, to_json)
    return data if returns is _UNSTATED else _as_type(returns, data, name)


async def call(
    steps: HandlerSteps, options: Options, tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    program = steps.context.program
    tools = program.app.tools.items()
    name = next(
        (n for n, own in tools if isinstance(tool, Tool) and own.python is tool.python), None
    )
    if name is None:
        raise DefinitionError(
            "task.call takes a tool's name and keywords, or one of the app's @tool functions."
        )
    if tool.records or tool.job or (tool.contract and tool.contract.lists_fields):
        raise DefinitionError(f"The result of '{name}' is not of its return type. Call it by name.")
    signature = program.signature(name)
    if len(args) > len(signature.sent_as):
        raise DefinitionError(
            f"'{name}' takes only these arguments: {', '.join(signature.sent_as)}."
        )
    given = dict(zip(signature.sent_as, args, strict=False), **kwargs)
    data = await steps.call(
        options, name, {signature.sent_as.get(k, k): v for k, v in given.items()}
    )
    return _as_type(signature.return_type, data, name)


def _as_type(returns: Any, data: Any, name: str) -> Any:
    try:
        return python_values.rebuilt(returns, data)
    except ValueError as error:
        if isinstance(data, dict) and "not_sent" in data:  # A trial only pretended to write.
            return returns.model_construct(**data) if hasattr(returns, "model_construct") else data
        reason = f"The journaled result of '{name}' does not fit its return type: {_why(error)}."
        raise StepFailed(reason, cause="unreadable_result") from None


def _why(error: ValueError) -> str:
    """pydantic's own text would quote the value."""
    return error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
