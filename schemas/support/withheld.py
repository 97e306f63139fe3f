"""The mark of fields that a reply did not confirm, and whether a rule reads one of them.

An object lacks such a field, and lists its name under MARK. So the mark goes wherever the data
goes: to the journal, a cache, a handler and a model.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from stepline.schemas.errors import ReadsWithheld

from . import exact_json

MARK = "$unconfirmed"
# The variables of a rule that can hold a tool's reply.
CARRIERS = ("results", "result", "reply", "memory")

_STEP = re.compile(
    r"""\s*(?:\.\s*\??(\w+)\b(?!\s*\()|\[\??\s*(?:(\d+)|"([^"]*)"|'([^']*)')\s*\])"""
)
_CARRIER = re.compile(rf"(?<![\w.])({'|'.join(CARRIERS)})\b((?:{_STEP.pattern})*)")
_ONLY_WHETHER_THERE = re.compile(r"has\(\s*\0\s*\)|\0\s*[!=]=\s*null")
_MEMBERSHIP = re.compile(r"""["']([^"']*)["']\s+in\s+\0(?!\s*[.\[])""")


def is_in(value: Any) -> bool:
    return isinstance(value, dict | list) and MARK.encode() in exact_json.dumps(value)


def names_in(value: Any) -> Iterator[str]:
    """The withheld fields at any depth."""
    if isinstance(value, dict):
        yield from own_names(value)
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            yield from names_in(item)


def own_names(value: Any) -> list[str]:
    marked = value.get(MARK) if isinstance(value, dict) else None
    return list(map(str, marked)) if isinstance(marked, list) else []


@cache
def _reads_of(rule: str) -> list[tuple[str, list[str], bool]]:
    """Each path that a CEL rule follows, and whether it then uses what it finds."""
    found = []
    for match in _CARRIER.finditer(rule):
        steps = ["".join(step) for step in _STEP.findall(match[2])]
        around = f"{rule[: match.start()]}\0{rule[match.end() :]}"
        steps += _MEMBERSHIP.findall(around)
        is_glance = _ONLY_WHETHER_THERE.search(around) or _MEMBERSHIP.search(around)
        found.append((match[1], steps, not (is_glance or around.strip() == "\0")))
    return found


def refuse_reads(rule: str, variables: Mapping[str, Any]) -> None:
    """CEL would take a withheld field for an absent one, as in `has()`."""
    for variable, steps, is_used in _reads_of(rule):
        value = variables.get(variable)
        for step in steps:
            if step in own_names(value):
                raise ReadsWithheld(step)
            if isinstance(value, list) and step.isdecimal():
                value = value[int(step)] if int(step) < len(value) else None
            else:
                value = value.get(step) if isinstance(value, dict) else None
        if is_used and isinstance(value, dict | list):
            # A macro's own variable may read any of them, so a mention is enough.
            for name in names_in(value):
                if name in own_names(value) or re.search(rf"(?<!\w){re.escape(name)}(?!\w)", rule):
                    raise ReadsWithheld(name)


def guarded(value: Any, reads: list[str]) -> Any:
    """A copy for a Python rule, which notes in `reads` each withheld field that it asks for."""
    if isinstance(value, list):
        return [guarded(item, reads) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {name: guarded(item, reads) for name, item in value.items()}
    return _Guarded(copy, reads) if MARK in copy else copy


class _Guarded(dict[str, Any]):
    def __init__(self, fields: dict[str, Any], reads: list[str]) -> None:
        super().__init__(fields)
        self._withheld, self._reads = own_names(fields), reads

    def __contains__(self, name: object) -> bool:
        self._reads += [own for own in self._withheld if own == name]
        return super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        _ = name in self
        raise KeyError(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401
