"""Puts the types and defaults of pydantic's fields into words."""

import inspect
import json
from collections.abc import Iterator, Mapping
from datetime import date, datetime
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import IPvAnyNetwork, PlainValidator
from pydantic.fields import FieldInfo

from stepline.schemas.definitions import access, parts

from .markdown import listed

# Aliases, which are known by their validators.
_ALIASES: list[tuple[Any, str]] = [
    (parts.Seconds, "seconds"),
    (parts.Pointer, "pointer"),
    (parts.Name, "name"),
    (parts.Secret, "secret"),
    (access.AnySecret, "secret"),
    (parts.Function, "function"),
    (parts.ShapeSource, "schema"),
    (parts.ShapeOrFile, "schema or its file"),
    (parts.CodecFile, "path"),
    (parts.LocalPath, "path"),
    (parts.HttpUrl, "URL"),
]
_PLAIN: dict[Any, str] = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "boolean",
    date: "date",
    datetime: "time",
    IPvAnyNetwork: "network",
    Any: "any value",
}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most"}
_UNITS = {"_seconds": {"day": parts.DAY}, "_bytes": {"MiB": 2**20, "KiB": 2**10}}


def walk(hint: Any) -> Iterator[Any]:
    """The hint, and each type and annotation within it."""
    yield hint
    for inner in get_args(hint):
        yield from walk(inner)


def rule_variables(mark: Any) -> tuple[str, ...]:
    """What a rule sees, if this is a validator that `parts.rule` made."""
    if not (isinstance(mark, PlainValidator) and inspect.isfunction(mark.func)):
        return ()
    return tuple(inspect.getclosurevars(mark.func).nonlocals.get("variables", ()))


def kinds(hint: Any, blocks: Mapping[Any, str]) -> list[str]:
    """The forms that a value may take. `blocks` has the words for nested models."""
    origin, inner = get_origin(hint), get_args(hint)
    if origin is Annotated:
        if any(map(rule_variables, inner)):
            return ["[rule](#rules)"]
        for alias, word in _ALIASES:
            if any(mark is get_args(alias)[1] for mark in inner):
                return [word]
        return kinds(inner[0], blocks)
    if origin in (Union, UnionType):
        return [kind for part in inner if part is not NoneType for kind in kinds(part, blocks)]
    if origin is Literal:
        return [f"`{choice}`" for choice in inner]
    if origin in (list, tuple):
        return [f"list of {listed(kinds(inner[0], blocks), 'or')}"]
    if origin is dict:
        values = listed(kinds(inner[1], blocks), "or")
        return ["map" if values == _PLAIN[Any] else f"map of {values}"]
    return [blocks[hint] if hint in blocks else _PLAIN[hint]]


def bounds(field: FieldInfo) -> str:
    limits = {key: getattr(m, key) for m in field.metadata for key in _BOUNDS if hasattr(m, key)}
    # Every duration has these, and the page says so once.
    if limits.get("le") == parts.MAX_SECONDS:
        return ""
    return "".join(f", {_BOUNDS[key]} {limit}" for key, limit in limits.items())


def default(name: str, field: FieldInfo) -> str:
    value = field.default
    if field.is_required():
        return "required"
    if field.default_factory or not isinstance(value, int | float | str | list):
        return ""
    if value in ("", []):
        return ""
    shown = f"`{value if isinstance(value, str) else json.dumps(value)}`"
    units = next((units for ending, units in _UNITS.items() if name.endswith(ending)), {})
    for unit, size in units.items():
        if isinstance(value, int) and value and value % size == 0:
            return f"{shown} ({value // size} {unit}{'s' * (unit == 'day' and value > size)})"
    return shown
