"""Derives, from one good sample, the seven ways in which a reply changes."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from stepline.schemas.definitions import ContractField
from stepline.schemas.definitions.rehearsal import Sample
from stepline.schemas.support.shapes import json_type
from stepline.tools.contracts.pointers import MISSING, find, parts_of

KINDS = ("missing", "null", "zero", "type", "meaning", "addition", "business error")
CANARY = "unlisted-7f3a"
# What to expect in place of data: the contract's failure path, or that or a declared error.
UNCONFIRMED: Any = object()
NO_SUCCESS: Any = object()

_PLACE_OR_UNIT = re.compile(r"unit$|uom|currency|warehouse|^site|^plant|^org|tenant", re.IGNORECASE)
_AS_OF = re.compile(r"as_?of|^timestamp$|snapshot|generated", re.IGNORECASE)
_STATUS = re.compile(r"^(status|state)$", re.IGNORECASE)
_LONG_AGO = "2001-01-01T00:00:00Z"
_OTHER_TYPE = {"string": 7, "boolean": "true", "array": "none", "object": "none"}

Place = tuple[str, ...]


@dataclass(slots=True)
class Case:
    kind: str
    name: str
    reply: Any
    data: Any
    sample: Sample = field(repr=False)


@dataclass(slots=True)
class _Spot:
    """A listed field: where it is in the reply, and where in what the model sees."""

    in_reply: Place
    in_data: Place
    terms: ContractField
    value: Any

    @property
    def pointer(self) -> str:
        return _pointer(self.in_reply)


def _pointer(place: Place) -> str:
    return "".join(f"/{part.replace('~', '~0').replace('/', '~1')}" for part in place)


def _changed(document: Any, place: Place, value: Any, rename: str = "") -> Any:
    if not place:
        return None if value is MISSING else value
    document = copy.deepcopy(document)
    parent: Any = find(document, _pointer(place[:-1]))
    if isinstance(parent, dict | list):
        key: Any = int(place[-1]) if isinstance(parent, list) else place[-1]
        if value is MISSING or rename:
            parent.pop(key, None) if isinstance(parent, dict) else parent.pop(key)
        if value is not MISSING and not (rename and isinstance(parent, list)):
            key = rename or key
            parent[key] = value
    return document


def _spots(
    fields: Mapping[str, ContractField], value: Any, at: Place, shown: Place
) -> Iterator[_Spot]:
    for name, terms in fields.items():
        if (found := find(value, terms.path)) is not MISSING:
            spot = _Spot((*at, *parts_of(terms.path)), (*shown, name), terms, found)
            yield spot
            if terms.fields and isinstance(found, list) and found:
                yield from _spots(
                    terms.fields, found[0], (*spot.in_reply, "0"), (*spot.in_data, "0")
                )
            elif terms.fields:
                yield from _spots(terms.fields, found, spot.in_reply, spot.in_data)


def _leaves(value: Any, at: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*at, key))
    elif isinstance(value, list):
        yield from _leaves(value[0], (*at, "0")) if value else ()
    elif at:
        yield at, value


def _with_additions(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_additions(item) for key, item in value.items()} | {"addedLater": CANARY}
    return list(map(_with_additions, value)) if isinstance(value, list) else value


def probed_fields(
    sample: Sample, items: str | None, accepts: Callable[[Any], bool]
) -> dict[str, ContractField]:
    """The fields that a sample expects, for a contract that only its verdicts describe."""
    at = () if items is None else (*parts_of(items), "0")
    given, shown = find(sample.reply, _pointer(at)), find(sample.expect.data, "/0" * bool(at))
    names = (
        given.keys() & shown.keys() if isinstance(given, dict) and isinstance(shown, dict) else ()
    )
    return {
        name: ContractField(
            path=_pointer((name,)),
            optional=accepts(_changed(sample.reply, (*at, name), MISSING)),
            null_means="null" if accepts(_changed(sample.reply, (*at, name), None)) else None,
        )
        for name in sorted(names)
    }


class Derivation:
    def __init__(
        self,
        sample: Sample,
        fields: Mapping[str, ContractField],
        arguments: Mapping[str, Any],
        items: str | None,
    ) -> None:
        """With `items`, the reply is a list of records, of which the first is changed."""
        self._sample = sample
        self._arguments = arguments
        at, shown = ((), ()) if items is None else ((*parts_of(items), "0"), ("0",))
        self._spots = list(_spots(fields, find(sample.reply, _pointer(at)), at, shown))

    def _case(self, kind: str, name: str, reply: Any, data: Any = UNCONFIRMED) -> Case:
        return Case(kind, name, reply, data, self._sample)

    def _refused(self, kind: str, name: str, place: Place, value: Any, rename: str = "") -> Case:
        return self._case(kind, name, _changed(self._sample.reply, place, value, rename))

    def _accepted(self, kind: str, name: str, spot: _Spot, value: Any) -> Case:
        reply = _changed(self._sample.reply, spot.in_reply, value)
        return self._case(
            kind, name, reply, _changed(self._sample.expect.data, spot.in_data, value)
        )

    def cases(self) -> list[Case]:
        meaningful = dict(self._meaningful())
        found = [case for spot in self._spots for case in self._for_field(spot, meaningful)]
        found += self._for_reply(meaningful)
        return sorted(found, key=lambda case: KINDS.index(case.kind))

    def _meaningful(self) -> Iterator[tuple[Place, Any]]:
        """What says which object, place, unit or time the reply is about, and a wrong value."""
        named = self._sample.meaning
        for place, value in _leaves(self._sample.reply):
            is_time = isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\dT", value)
            guessed = (
                _PLACE_OR_UNIT.search(place[-1])
                or _AS_OF.search(place[-1])
                or (value in self._arguments.values() and not isinstance(value, bool | None))
            )
            if value is not None and (guessed if named is None else _pointer(place) in named):
                other = value - 10**9 if isinstance(value, int | float) else f"other-{value}"
                yield place, _LONG_AGO if is_time else other

    def _for_field(self, spot: _Spot, meaningful: Mapping[Place, Any]) -> Iterator[Case]:
        place, pointer, kind = spot.in_reply, spot.pointer, json_type(spot.value)
        if not spot.terms.optional and place:
            yield self._refused("missing", f"without {pointer}", place, MISSING)
            renamed = f"{place[-1]}Renamed"
            yield self._refused("addition", f"{pointer} renamed", place, spot.value, renamed)
        elif place and place not in meaningful:
            yield self._accepted("missing", f"without optional {pointer}", spot, MISSING)
        if spot.terms.null_means:
            yield self._accepted("null", f"allowed null in {pointer}", spot, None)
        else:
            yield self._refused("null", f"forbidden null in {pointer}", place, None)
        is_number = kind in ("integer", "number")
        if is_number and place not in meaningful and pointer not in self._sample.never_zero:
            yield self._accepted("zero", f"0 in {pointer}", spot, 0)
        if kind != "null":
            other = str(spot.value) if is_number else _OTHER_TYPE[kind]
            yield self._refused("type", f"{pointer} as {json_type(other)}", place, other)

    def _for_reply(self, meaningful: Mapping[Place, Any]) -> Iterator[Case]:
        reply = self._sample.reply
        for place, value in _leaves(reply):
            if _STATUS.match(place[-1]) and isinstance(value, str):
                yield self._refused("type", f"unknown {_pointer(place)}", place, "unheard_of")
        for place, wrong in meaningful.items():
            yield self._refused("meaning", f"wrong {_pointer(place)}", place, wrong)
        yield self._case("addition", "new fields", _with_additions(reply), self._sample.expect.data)
        error = {"error": {"code": "REHEARSAL", "message": CANARY}}
        yield self._case("business error", "an error alone", error, NO_SUCCESS)
        if isinstance(reply, dict):
            yield self._case(
                "business error", "an error beside the data", reply | error, NO_SUCCESS
            )
