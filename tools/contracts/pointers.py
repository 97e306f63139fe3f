"""Finds a reply's fields by JSON Pointer, and names them in reports."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from jsonpointer import JsonPointer

from stepline.schemas.errors import BrokenContract, Violation
from stepline.schemas.support import withheld

MISSING: Any = object()
# Other keys are taken for data, such as IDs or addresses, which no report may hold.
_FIELD_NAME = re.compile(r"(?!.*\d{3})[A-Za-z_$@][\w$-]{0,39}")


@lru_cache(maxsize=4096)
def parts_of(pointer: str) -> list[str]:
    return list(JsonPointer(pointer).parts)


def find(value: Any, pointer: str) -> Any:
    """What a JSON Pointer names, or MISSING."""
    for part in parts_of(pointer):
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return MISSING
    return value


def find_confirmed(value: Any, pointer: str, at: str = "") -> Any:
    """The same, but a field that was withheld is not taken for an absent one."""
    found = find(value, pointer)
    while found is MISSING and pointer:
        parent, _, name = pointer.rpartition("/")
        if parts_of(f"/{name}")[0] in withheld.own_names(find(value, parent)):
            raise BrokenContract(Violation(at + pointer, "a confirmed value", "a withheld one"))
        pointer = parent
    return found


def require(value: Any, pointer: str, at: str = "") -> Any:
    found = find_confirmed(value, pointer, at)
    if found is MISSING:
        raise BrokenContract(Violation(at + pointer, "a value", "missing"))
    return found


def reportable(parts: Iterable[str | int]) -> str:
    return "".join(f"/{part if _FIELD_NAME.fullmatch(str(part)) else '*'}" for part in parts)
