"""Holds JSON to the TypedDicts of a provider's SDK. Unlike pydantic, it refuses unknown keys."""

import collections.abc
import types
from functools import cache
from typing import Annotated, Any, Literal, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict


@cache
def _fields(kind):
    return get_type_hints(kind, include_extras=True)


def problem(value, kind, at="body"):
    """Where the value departs from the type, or None."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (Any, object):
        return None
    if origin in (Annotated, Required):
        return problem(value, arguments[0], at)
    if origin in (Union, types.UnionType):
        found = [problem(value, choice, at) for choice in arguments]
        return max(found, key=len) if all(found) else None
    if origin is Literal:
        return None if value in arguments else f"{at} is {value!r}"
    if is_typeddict(kind):
        if not isinstance(value, dict):
            return f"{at} is no object"
        fields = _fields(kind)
        required = {name for name, field in fields.items() if get_origin(field) is Required}
        if wrong := (value.keys() - fields.keys()) | (required - value.keys()):
            return f"{at} has or lacks {wrong}"
        return _first(problem(item, fields[name], f"{at}.{name}") for name, item in value.items())
    if origin in (dict, collections.abc.Mapping):
        return None if isinstance(value, dict) else f"{at} is no object"
    if origin:
        if not isinstance(value, list):
            return f"{at} is no list"
        return _first(problem(item, arguments[0], f"{at}[{n}]") for n, item in enumerate(value))
    return (
        None if isinstance(value, (int, float) if kind is float else kind) else f"{at} is no {kind}"
    )


def _first(problems):
    return next(filter(None, problems), None)
