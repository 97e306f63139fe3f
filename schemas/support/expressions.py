"""Rules in a definition: CEL text, or a Python function that names the variables it wants."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from typing import Any

from stepline.schemas.errors import ExpressionError, ReadsWithheld

from . import clock, withheld
from .secrets import describe

Expression = str | Callable[..., Any]
_CEL_TYPES = ("bool", "bytes", "double", "int", "list", "map", "null_type", "string", "uint")


@cache
def _compile(expression: Expression) -> tuple[Callable[[dict[str, Any]], Any], list[str]]:
    if not isinstance(expression, str):
        return partial(_call, expression), list(inspect.signature(expression).parameters)
    import cel  # Slow to import, and many apps have no rule.

    program = cel.compile(expression)
    return program.execute, list(program.variables())


def _call(function: Callable[..., Any], variables: dict[str, Any]) -> Any:
    reads: list[str] = []
    try:
        return function(**withheld.guarded(variables, reads))
    finally:
        if reads:
            raise ReadsWithheld(reads[0])


def check(expression: Expression, variables: Collection[str]) -> None:
    """Raise ValueError if the rule is malformed or names a variable that it will not get."""
    if inspect.iscoroutinefunction(expression):
        raise ValueError("a rule must be a plain function, not an async one")
    _, wanted = _compile(expression)
    # CEL lists the loop variables of its macros too, as in `items.all(item, item.ok)`.
    local = expression.replace(" ", "") if isinstance(expression, str) else ""
    for name in wanted:
        if name not in (*variables, "now", *_CEL_TYPES) and f"({name}," not in local:
            known = ", ".join([*variables, "now"])
            raise ValueError(f"the rule uses '{name}', but it can only see: {known}")


def variables_of(expression: Expression) -> list[str]:
    return _compile(expression)[1]


def evaluate(
    expression: Expression, variables: Mapping[str, Any], *, may_have_gaps: bool = False
) -> Any:
    """With `may_have_gaps`, the value may be a part of a reply from which fields were withheld."""
    run, wanted = _compile(expression)
    available = {"now": clock.now(), **variables}
    try:
        if isinstance(expression, str):
            withheld.refuse_reads(expression, variables)
        value = run({name: available[name] for name in wanted if name in available})
        if isinstance(value, dict | list) and not may_have_gaps:
            for name in withheld.names_in(value):
                raise ReadsWithheld(name)
        return value
    except ReadsWithheld:
        raise
    except KeyError as error:
        failure = ExpressionError(f"the field {error} is missing")
        failure.is_missing_field = True
        if isinstance(expression, str) and f".{error.args[0]}" in expression:
            failure.missing = str(failure)
        raise failure from None
    except Exception as error:
        raise ExpressionError(describe(error)) from None


def evaluate_all(rules: Mapping[str, Expression], variables: Mapping[str, Any]) -> dict[str, Any]:
    return {name: evaluate(rule, variables) for name, rule in rules.items()}


def holds(expression: Expression, variables: Mapping[str, Any]) -> bool:
    verdict = evaluate(expression, variables)
    if not isinstance(verdict, bool):
        raise ExpressionError(f"it gave a {type(verdict).__name__}, not true or false")
    return verdict
