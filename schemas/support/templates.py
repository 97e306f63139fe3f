"""JSON with `{name}` placeholders, from which a tool's request is built."""

import re
from collections.abc import Mapping
from typing import Any

from . import exact_json

PLACEHOLDER = re.compile(r"\{([A-Za-z_][\w.-]*)\}")
_ABSENT: Any = object()


def names_in(template: Any) -> set[str]:
    if isinstance(template, dict | list):
        parts = template.values() if isinstance(template, dict) else template
        return set().union(*map(names_in, parts))
    return set(PLACEHOLDER.findall(template)) if isinstance(template, str) else set()


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else exact_json.dumps(value).decode()


def fill(template: Any, arguments: Mapping[str, Any]) -> Any:
    """A placeholder on its own keeps its type. What names an absent argument is left out."""
    filled = _fill(template, arguments)
    return None if filled is _ABSENT else filled


def _fill(template: Any, arguments: Mapping[str, Any]) -> Any:
    if isinstance(template, dict):
        pairs = ((key, _fill(item, arguments)) for key, item in template.items())
        return {key: item for key, item in pairs if item is not _ABSENT}
    if isinstance(template, list):
        return [item for part in template if (item := _fill(part, arguments)) is not _ABSENT]
    if not isinstance(template, str):
        return template
    if whole := PLACEHOLDER.fullmatch(template):
        return arguments.get(whole[1], _ABSENT)
    if not names_in(template) <= arguments.keys():
        return _ABSENT
    return PLACEHOLDER.sub(lambda name: as_text(arguments[name[1]]), template)
