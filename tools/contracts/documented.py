"""Holds a reply against what an OpenAPI document says, and finds each field that differs."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from stepline.schemas.definitions.openapi.document import Node
from stepline.schemas.definitions.openapi.schemas import SUBTYPES, UNUSABLE, WRITE_ONLY, Schemas
from stepline.schemas.errors import ShapeError
from stepline.schemas.support import Shape, exact_json
from stepline.schemas.support.shapes import json_type
from stepline.schemas.support.withheld import MARK

Place = tuple[str | int, ...]
WITHHELD: Any = object()

# The keywords that say nothing about a value's parts, so that a validator can judge them alone.
_OF_THE_VALUE_ITSELF = re.compile(
    r"type|enum|const|format|pattern|multipleOf|uniqueItems|dependentRequired"
    r"|(exclusiveM|m)(in|ax)imum|m(in|ax)(Length|Items|Properties)"
)


class Finding(NamedTuple):
    place: Place
    expected: str
    actual: str
    kind: Literal["wrong", "missing", "unlisted", "write_only"] = "wrong"

    def under(self, step: str | int) -> "Finding":
        return self._replace(place=(step, *self.place))


@dataclass(slots=True)
class Reviewed:
    """A value without its wrong fields, or WITHHELD if it is wrong itself."""

    #: With the fields that the document does not list, which rules may read.
    whole: Any
    shown: Any
    findings: list[Finding] = field(default_factory=list)
    lists_fields: bool = False

    @property
    def faults(self) -> list[Finding]:
        return [found for found in self.findings if found.kind != "write_only"]


@lru_cache(maxsize=4096)
def _shape(schema: bytes) -> Shape:
    return Shape(exact_json.load_stored(schema))


class Reviewer:
    def __init__(self, schemas: Schemas) -> None:
        self._schemas = schemas
        # By the identity of a schema, which lives as long as the tool.
        self._shapes: dict[int, Shape | None] = {}
        self._verdicts: dict[tuple[int, int], Reviewed] = {}

    def review(self, value: Any, schema: Node) -> Reviewed:
        try:
            return self._review(value, [schema])
        finally:
            self._verdicts.clear()

    def fields_of(self, schema: Node, keyword: str = "properties") -> list[str]:
        """The names that every object of this schema lists, or requires."""
        parts = self._parts(WITHHELD, [schema], [])
        return list(dict.fromkeys(name for part in parts for name in part.get(keyword, ())))

    def _review(self, value: Any, schemas: list[Any]) -> Reviewed:
        findings: list[Finding] = []
        parts = self._parts(value, schemas, findings)
        findings += (found for part in parts for found in self._own_faults(value, part))
        if findings:
            return Reviewed(WITHHELD, WITHHELD, findings[:1])
        if isinstance(value, dict):
            return self._object(value, parts)
        return self._list(value, parts) if isinstance(value, list) else Reviewed(value, value)

    def _alone(self, value: Any, schema: Node) -> Reviewed:
        """Remembered, or unions within unions would take exponential time."""
        key = (id(value), id(schema))
        if key not in self._verdicts:
            # A union that leads back to itself adds nothing.
            self._verdicts[key] = Reviewed(value, value)
            self._verdicts[key] = self._review(value, [schema])
        return self._verdicts[key]

    def _fits(self, value: Any, schema: Any) -> bool:
        return schema is True or (schema is not False and not self._alone(value, schema).faults)

    def _parts(self, value: Any, schemas: list[Any], findings: list[Finding]) -> list[Node]:
        """All schemas that hold for this value, with each union decided."""
        parts: dict[int, Node] = {}
        pending = list(schemas)
        while pending:
            part = pending.pop(0)
            if not isinstance(part, dict) or id(part) in parts:
                continue
            parts[id(part)] = part
            pending += part.get("allOf", ())
            pending += [self._schemas.named(part["$ref"])] if "$ref" in part else []
            if value is not WITHHELD:
                pending += self._chosen(value, part, findings)
        return list(parts.values())

    def _chosen(self, value: Any, part: Node, findings: list[Finding]) -> list[Any]:
        chosen: list[Any] = []
        if "if" in part:
            chosen.append(part.get("then" if self._fits(value, part["if"]) else "else"))
        if isinstance(value, dict):
            chosen += (s for name, s in part.get("dependentSchemas", {}).items() if name in value)
            tag, subtypes = part.get(SUBTYPES, ("", {}))
            if isinstance(value.get(tag), str) and value[tag] in subtypes:
                return [*chosen, self._schemas.named(subtypes[value[tag]])]
        if alternatives := part.get("anyOf"):
            if not (fitting := self._alternatives(value, alternatives)):
                findings.append(self._none_fits(value, alternatives))
            chosen += fitting
        return chosen

    def _alternatives(self, value: Any, alternatives: list[Node]) -> list[Node]:
        """Those that fit. Else the only one that the value can be meant as, to save the rest."""
        verdicts = [(schema, self._alone(value, schema)) for schema in alternatives]
        if fitting := [schema for schema, verdict in verdicts if not verdict.faults]:
            return fitting + self._also_meant(value, fitting, verdicts)
        possible = [(schema, v) for schema, v in verdicts if v.whole is not WITHHELD]
        if fitting := [s for s, v in possible if all(f.kind == "unlisted" for f in v.faults)]:
            return fitting
        for speaks_against in (_has_another_tag, _lacks_a_field):
            if len(possible) > 1:
                possible = [(s, v) for s, v in possible if not any(map(speaks_against, v.findings))]
        if len(possible) == 1:
            return [possible[0][0]]
        # A list with a wrong item is withheld whole, but the finding says where it is wrong.
        return [s for s, v in verdicts if v.whole is WITHHELD and v.faults[0].place][:1]

    def _also_meant(
        self, value: Any, fitting: list[Node], verdicts: list[tuple[Node, Reviewed]]
    ) -> list[Node]:
        """A form that says nothing of a field must not hide that another form finds it wrong."""
        if not isinstance(value, dict):
            return []
        listed = {name for schema in fitting for name in self.fields_of(schema)}
        return [
            schema
            for schema, verdict in verdicts
            if verdict.faults
            and all(
                f.kind == "wrong" and f.place and f.place[0] not in listed for f in verdict.faults
            )
            and not any(map(_has_another_tag, verdict.faults))
        ]

    def _none_fits(self, value: Any, alternatives: list[Node]) -> Finding:
        faults = [found for s in alternatives for found in self._alone(value, s).faults[:1]]
        expected = dict.fromkeys(f.expected for f in faults if not f.place)
        if any(found.place for found in faults):
            expected = {"one of its documented forms": None}
        return Finding((), " or ".join(expected), json_type(value))

    def _own_faults(self, value: Any, part: Node) -> list[Finding]:
        if UNUSABLE in part:
            return [Finding((), f"a usable schema, but {part[UNUSABLE]}", json_type(value))]
        if "not" in part and self._fits(value, part["not"]):
            return [Finding((), "to satisfy not", json_type(value))]
        if id(part) not in self._shapes:
            own = {k: v for k, v in part.items() if _OF_THE_VALUE_ITSELF.fullmatch(k)}
            self._shapes[id(part)] = _shape(exact_json.dumps(own)) if own else None
        try:
            if shape := self._shapes[id(part)]:
                shape.parse(_without_parts(value, part))
        except ShapeError as error:
            return [Finding((), problem.expected, problem.actual) for problem in error.problems]
        return []

    def _list(self, value: list[Any], parts: list[Node]) -> Reviewed:
        reviewed = Reviewed([], [])
        for position, item in enumerate(value):
            schemas = [
                listed[position]
                if position < len(listed := part.get("prefixItems", ()))
                else part.get("items")
                for part in parts
            ]
            inner = self._review(item, schemas)
            reviewed.findings += (found.under(position) for found in inner.findings)
            reviewed.whole.append(inner.whole)
            reviewed.shown.append(inner.shown)
        # A list with a gap would pass for the whole list.
        has_gap = any(item is WITHHELD for item in reviewed.whole)
        return Reviewed(WITHHELD, WITHHELD, reviewed.findings) if has_gap else reviewed

    def _object(self, value: dict[str, Any], parts: list[Node]) -> Reviewed:
        reviewed = Reviewed({}, {}, lists_fields=any("properties" in part for part in parts))
        withheld = []
        for name, item in value.items():
            if any(name in part.get(WRITE_ONLY, ()) for part in parts):
                reviewed.findings.append(Finding((name,), "no such field", "one", "write_only"))
                continue
            schemas = _schemas_of(name, parts)
            inner = self._review(item, schemas) if schemas else Reviewed(item, item)
            reviewed.findings += (found.under(name) for found in inner.findings)
            if inner.whole is WITHHELD:
                withheld.append(name)
                continue
            reviewed.whole[name] = inner.whole
            if schemas or not reviewed.lists_fields:
                reviewed.shown[name] = inner.shown
            elif any(part.get("additionalProperties") is False for part in parts):
                reviewed.findings.append(Finding((name,), "no such field", "one", "unlisted"))
        for name in dict.fromkeys(name for part in parts for name in part.get("required", ())):
            if name not in value:
                reviewed.findings.append(Finding((name,), "a value", "missing", "missing"))
                withheld.append(name)
        if withheld:
            reviewed.whole[MARK] = reviewed.shown[MARK] = withheld
        return reviewed


def _schemas_of(name: str, parts: list[Node]) -> list[Node]:
    listed = [part["properties"][name] for part in parts if name in part.get("properties", ())]
    for part in parts:
        patterns = part.get("patternProperties", {}).items()
        listed += (schema for pattern, schema in patterns if _matches(pattern, name))
    others = (p.get(k) for p in parts for k in ("additionalProperties", "unevaluatedProperties"))
    return listed or [schema for schema in others if isinstance(schema, dict) and schema]


def _matches(pattern: str, name: str) -> bool:
    try:
        _shape(exact_json.dumps({"pattern": pattern})).parse(name)
    except (ShapeError, ValueError):
        return False
    return True


def _without_parts(value: Any, part: Node) -> Any:
    """Handing a large value to the validator at each level would take quadratic time."""
    if isinstance(value, dict | list) and part.keys().isdisjoint(("enum", "const", "uniqueItems")):
        return dict.fromkeys(value) if isinstance(value, dict) else [None] * len(value)
    return value


def _has_another_tag(found: Finding) -> bool:
    return len(found.place) == 1 and found.expected in ("to satisfy enum", "to satisfy const")


def _lacks_a_field(found: Finding) -> bool:
    return len(found.place) == 1 and found.kind == "missing"
