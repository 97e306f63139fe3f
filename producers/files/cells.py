"""Gives a table's cells the names and types that a JSON Schema lists. Nothing is guessed."""

import re
from typing import Any

from stepline.schemas.support import exact_json

_NUMBER = re.compile(r"([+-]?)0*(\d+(?:\.\d+)?(?:[eE][+-]?\d+)?)", re.ASCII)
# Such as a date, of which empty text is none.
_FORMATTED = "formatted"
_BOOLEANS = {"true": True, "false": False}
_HOW_TO_WRITE = {
    "integer": "a whole number, without separators",
    "number": "a number, with a point for decimals and no other separator",
    "boolean": "true or false",
}


class Typing:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._required = set(schema.get("required", ()))
        properties = dict.fromkeys(self._required) | schema.get("properties", {})
        self._columns = {name.lower(): (name, _types(p)) for name, p in properties.items()}

    def apply(self, row: dict[str, str]) -> dict[str, Any]:
        """Raises ValueError."""
        event: dict[str, Any] = {}
        for column, cell in row.items():
            name, types = self._columns.get(column, (column, set()))
            if types >= {"null", _FORMATTED} and not cell.strip():
                event[name] = None
            elif "string" in types or not types & _HOW_TO_WRITE.keys():
                event[name] = cell
            elif cell.strip():
                event[name] = _typed(name, cell.strip(), types)
            elif "null" in types:
                event[name] = None
            elif name in self._required:
                raise ValueError(f"'{name}' is empty, but the schema requires it")
        return event


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    stated = schema.get("type", [])
    own = {*([stated] if isinstance(stated, str) else stated)}
    own |= {"null"} if schema.get("nullable") else set()
    own |= {_FORMATTED} if "format" in schema else set()
    return own.union(*map(_types, schema.get("anyOf", ())))


def _typed(name: str, cell: str, types: set[str]) -> Any:
    if "boolean" in types and cell.lower() in _BOOLEANS:
        return _BOOLEANS[cell.lower()]
    # In an integer, a point may be a separator of thousands.
    if (match := _NUMBER.fullmatch(cell)) and (
        "number" in types or ("integer" in types and match[2].isdecimal())
    ):
        return exact_json.loads(match[1].strip("+") + match[2])
    expected = " or ".join(text for kind, text in _HOW_TO_WRITE.items() if kind in types)
    raise ValueError(f"'{name}' is {cell[:40]!r}, but must be {expected}")
