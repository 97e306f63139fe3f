"""Turns the schemas of an OpenAPI document, 3.0 or 3.1, into JSON Schema 2020-12."""

import contextlib
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from stepline.schemas.support import json_schemas, shapes

from .document import Dangling, Document, Node

# In a reply's schema: why nothing can be confirmed here, the subtype that a tag names, and the
# properties that no reply should have.
UNUSABLE, SUBTYPES, WRITE_ONLY = "x-unusable", "x-subtypes", "x-write-only"
Place = tuple[str, ...]

_FILE_OR_TEXT = {
    "description": "A file, or its content as text.",
    "anyOf": [{"type": "string"}, {"type": "object", "required": ["$file"]}],
}
# Many servers leave out the offset that RFC 3339 demands.
_TIME = r"\d\d:\d\d(:\d\d(\.\d+)?)?([Zz]|[+-]\d\d(:?\d\d)?)?$"
_LOOSER_FORMATS = {"date-time": r"^\d{4}-\d\d-\d\d[Tt ]" + _TIME, "time": "^" + _TIME}
_TYPES = {"null", "boolean", "integer", "number", "string", "array", "object"}
_COUNTS = ("Length", "Items", "Properties", "Contains")
# The keywords that hold no schema, each with the type of its value.
_PLAIN: dict[str, Any] = {
    **dict.fromkeys(("description", "format", "pattern"), str),
    **dict.fromkeys(("const", "default"), object),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), int | float),
    **{bound + count: int for bound in ("min", "max") for count in _COUNTS},
    **{"type": str | list, "enum": list, "required": list, "multipleOf": int | float},
    **{"uniqueItems": bool, "deprecated": bool, "dependentRequired": dict},
}
_INNER = (
    *("items", "contains", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("not", "if", "then", "else"),
)
_COMPOSED = ("allOf", "anyOf", "oneOf")


class Schemas:
    """Those of one document, as they hold for requests or as they hold for replies."""

    def __init__(self, document: Document, *, of_requests: bool) -> None:
        self._document = document
        self._of_requests = of_requests
        self._other_way = "readOnly" if of_requests else "writeOnly"
        self._references: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._converted: dict[str, Node] = {}

    def named(self, reference: str) -> Node:
        """What a converted schema's `$ref` leads to."""
        name = reference.removeprefix("#/$defs/")
        if name not in self._converted:
            reference = self._references[name]
            try:
                self._converted[name] = self.convert(self._document.target(reference))
            except (LookupError, TypeError, AttributeError):
                if self._of_requests:
                    raise
                # A reply's schemas are converted once the call has been made, too late to refuse.
                self._converted[name] = {UNUSABLE: f"{reference} is not a well-formed schema"}
        return self._converted[name]

    def standalone(self, schema: Node) -> Node:
        """A converted schema with all that it refers to under `$defs`."""
        library: Node = {}
        pending = [schema]

        def collect(part: Node) -> Node:
            if "$ref" in part and (name := part["$ref"].removeprefix("#/$defs/")) not in library:
                library[name] = self.named(name)
                pending.append(library[name])
            return part

        while pending:
            json_schemas.rewrite(pending.pop(), collect)
        return schema | ({"$defs": library} if library else {})

    def parts(self, schema: Any, *, of_unions: bool = False) -> Iterator[Node]:
        """A schema of the document, and those that it is composed of at any depth."""
        pending, seen = [schema], set()
        while pending:
            if not isinstance(part := pending.pop(0), dict) or id(part) in seen:
                continue
            seen.add(id(part))
            yield part
            for keyword in _COMPOSED if of_unions else ("allOf",):
                pending += part.get(keyword) or []
            if isinstance(part.get("$ref"), str):
                with contextlib.suppress(Dangling):
                    pending.append(self._document.target(part["$ref"]))

    def convert(self, schema: Any, left_out: frozenset[Place] = frozenset()) -> Node:
        """`left_out` has the places of properties that are neither listed nor required."""
        if not isinstance(schema, dict):
            return {"not": {}} if schema is False else {}
        if self._of_requests and is_binary(schema):
            return _FILE_OR_TEXT | {k: v for k, v in schema.items() if k == "description"}
        left_out |= self._sent_the_other_way(schema)
        try:
            node = self._plain(schema) | self._inner(schema, left_out)
            node = self._composed(node, schema, left_out)
        except Dangling as error:
            # The server will judge a request. A reply's field cannot be confirmed by anyone.
            node = {UNUSABLE: str(error)}
        if required := [n for n in node.pop("required", ()) if (n,) not in left_out]:
            node["required"] = list(dict.fromkeys(map(str, required)))
        if left_out and not self._of_requests:
            node[WRITE_ONLY] = sorted(name for name, *_ in left_out)
        is_nullable = True in (schema.get("nullable"), schema.get("x-nullable"))
        return _or_null(node) if is_nullable else node

    def _sent_the_other_way(self, schema: Node) -> set[Place]:
        return {
            (name,)
            for part in self.parts(schema)
            for name, child in (part.get("properties") or {}).items()
            if any(p.get(self._other_way) is True for p in self.parts(child))
        }

    def _plain(self, schema: Node) -> Node:
        """Examples and extensions go, and so does what would make the schema invalid."""
        schema = json_schemas.with_numeric_bounds(schema)
        node = {k: v for k, v in schema.items() if k in _PLAIN and _is_valid(k, v)}
        types = node.get("type", [])
        for unknown in set(map(str, [types] if isinstance(types, str) else types)) - _TYPES:
            raise Dangling(f"'{unknown}' is not a type")
        for keyword in schema.keys() & {"$dynamicRef", "$recursiveRef"}:
            raise Dangling(f"{keyword} is not supported")
        if "pattern" in node and not _is_pattern(node["pattern"]):
            node["x-unchecked"] = f"the pattern {node.pop('pattern')} is not checked"
        if node.get("format") in _LOOSER_FORMATS:
            name = node.pop("format")
            node["anyOf"] = [{"format": name}, {"pattern": _LOOSER_FORMATS[name]}]
        return node

    def _inner(self, schema: Node, left_out: frozenset[Place]) -> Node:
        node: Node = {
            keyword: value if isinstance(value, bool) else self.convert(value)
            for keyword, value in schema.items()
            if keyword in _INNER and isinstance(value, dict | bool)
        }
        for keyword in ("items", "prefixItems"):
            if isinstance(schema.get(keyword), list):
                node["prefixItems"] = list(map(self.convert, schema[keyword]))
        for keyword in schema.keys() & {"patternProperties", "dependentSchemas"}:
            node[keyword] = {name: self.convert(item) for name, item in schema[keyword].items()}
        if properties := schema.get("properties"):
            # A closed object would refuse a property that it does not list.
            lists_all = self._of_requests and node.get("additionalProperties", True) is not True
            node["properties"] = {
                name: {"description": "Leave this out."}
                if (name,) in left_out
                else self.convert(child, _below(left_out, name))
                for name, child in properties.items()
                if lists_all or (name,) not in left_out
            }
        return node

    def _composed(self, node: Node, schema: Node, left_out: frozenset[Place]) -> Node:
        groups = {
            keyword: [self.convert(part, left_out) for part in schema[keyword]]
            for keyword in _COMPOSED
            if schema.get(keyword)
        }
        every = groups.pop("allOf", [])
        # Vendors' alternatives often overlap, and a value that fits two is as good as any.
        for alternatives in groups.values():
            every += [{"anyOf": node["anyOf"]}] if "anyOf" in node else []
            node["anyOf"] = alternatives
        if isinstance(reference := schema.get("$ref"), str):
            target = self._document.target(reference)
            beyond_its_own = left_out - self._sent_the_other_way(schema={"$ref": reference})
            if beyond_its_own and self._mentions(target, beyond_its_own):
                every.append(self.convert(target, left_out))
            else:
                node["$ref"] = self._link(reference)
        if not self._of_requests and isinstance(schema.get("discriminator"), dict):
            node[SUBTYPES] = self._subtypes(schema)
        return node | ({"allOf": every} if every else {})

    def _mentions(self, schema: Any, places: frozenset[Place]) -> bool:
        names = {place[0] for place in places}
        return any(
            isinstance(listed := part.get(keyword), list | dict) and not names.isdisjoint(listed)
            for part in self.parts(schema, of_unions=True)
            for keyword in ("required", "properties")
        )

    def _subtypes(self, parent: Node) -> tuple[str, dict[str, str]]:
        """Without a mapping, a tag names a member of the union, or a schema that extends it."""
        discriminator = parent["discriminator"]
        known = (self._document.content.get("components") or {}).get("schemas") or {}
        members = set(map(id, self.parts(parent, of_unions=True)))
        implied = {
            name: name
            for name, schema in known.items()
            if id(schema) in members or any(part is parent for part in self.parts(schema))
        }
        links = {}
        for tag, to in (implied | discriminator.get("mapping", {})).items():
            reference = f"#/components/schemas/{to}" if to in known else to
            with contextlib.suppress(Dangling):
                self._document.target(reference)
                links[tag] = self._link(reference)
        return str(discriminator.get("propertyName")), links

    def _link(self, reference: str) -> str:
        if reference not in self._names:
            name = re.sub(r"[^\w.-]+", ".", reference.removeprefix("#/components/schemas/"))
            while name in self._references:
                name += "_"
            self._references[name], self._names[reference] = reference, name
        return f"#/$defs/{self._names[reference]}"


@lru_cache(maxsize=16)
def of(document: Document, *, requests: bool) -> Schemas:
    return Schemas(document, of_requests=requests)


def is_binary(schema: Node) -> bool:
    has_bytes = "contentMediaType" in schema and "contentEncoding" not in schema
    is_json = "json" in str(schema.get("contentMediaType"))
    return (
        schema.get("format") == "binary"
        or schema.get("type") == "file"
        or (has_bytes and not is_json)
    )


def _is_valid(keyword: str, value: Any) -> bool:
    if not isinstance(value, kind := _PLAIN[keyword]):
        return False
    if isinstance(value, bool):
        return kind in (bool, object)
    if keyword == "type" and isinstance(value, list):
        return 0 < len(value) == len(set(map(str, value)))
    if keyword == "multipleOf":
        return bool(value > 0)
    return kind is not int or value >= 0


def _below(places: frozenset[Place], name: str) -> frozenset[Place]:
    return frozenset(place[1:] for place in places if place[0] == name and place[1:])


def _or_null(node: Node) -> Node:
    if "type" in node and node.keys().isdisjoint({"$ref", "allOf", "anyOf", "const", "not"}):
        listed = {"enum": [*node["enum"], None]} if None not in node.get("enum", [None]) else {}
        return json_schemas.allow_null(node | listed | {"nullable": True})
    return {"anyOf": [node, {"type": "null"}]}


@lru_cache(maxsize=1024)
def _is_pattern(pattern: str) -> bool:
    try:
        shapes.Shape({"pattern": pattern})
    except ValueError:
        return False
    return True
