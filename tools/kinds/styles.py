"""Writes a value as text for a URL, a header or a form, in each of OpenAPI's styles."""

from collections.abc import Callable, Iterator
from typing import Any

from stepline.schemas.definitions.openapi.operations import Parameter
from stepline.schemas.support import exact_json
from stepline.schemas.support.templates import as_text

Escape = Callable[[str], str]
_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}


def bracketed(values: dict[str, Any], parent: str = "") -> Iterator[tuple[str, str]]:
    """A list repeats its name, and an object's fields go in brackets, as in `card[number]`."""
    for key, value in values.items():
        name = f"{parent}[{key}]" if parent else key
        for position, item in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(item, dict):
                yield from bracketed(
                    item, f"{name}[{position}]" if isinstance(value, list) else name
                )
            elif item is not None:
                yield name, as_text(item)


def _deep(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Servers that take `deepObject` number a list's items too."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _deep(f"{name}[{key}]", item)
    elif value is not None:
        yield name, as_text(value)


def pairs(parameter: Parameter, value: Any, escape: Escape) -> list[tuple[str, str]]:
    """For a query, a cookie or a form. The names and values are escaped, the delimiters not."""
    name, style = parameter.name, parameter.style
    if value is None:
        return []
    if style == "json":
        found = [(name, exact_json.dumps(value).decode())]
    elif style == "deepObject":
        found = list(_deep(name.removesuffix("[]") if isinstance(value, dict) else name, value))
    elif parameter.explode:
        found = list(bracketed(value if isinstance(value, dict) else {name: value}))
    else:
        joined = _DELIMITERS.get(style, ",").join(_items(value, escape))
        return [(escape(name), joined)] if value not in ([], {}) else []
    return [(escape(key), escape(text)) for key, text in found]


def single(parameter: Parameter, value: Any, escape: Escape) -> str:
    """For a path or a header."""
    if parameter.style == "json":
        return escape(exact_json.dumps(value).decode())
    explode = parameter.explode
    items = _items(value, escape, "=" if explode else "")
    if parameter.style == "label":
        return "." + ("." if explode else ",").join(items)
    if parameter.style != "matrix":
        return ",".join(items)
    if explode and isinstance(value, dict):
        return "".join(f";{item}" for item in items)
    name = escape(parameter.name)
    return "".join(f";{name}={item}" for item in (items if explode else [",".join(items)]))


def _items(value: Any, escape: Escape, between: str = "") -> list[str]:
    """An object's names and values are items of their own, unless something is `between` them."""
    if not isinstance(value, dict):
        return [escape(as_text(item)) for item in (value if isinstance(value, list) else [value])]
    fields = [(escape(k), escape(as_text(v))) for k, v in value.items() if v is not None]
    if between:
        return [between.join(field) for field in fields]
    return [text for field in fields for text in field]
