"""Puts a tool's parameters in the form that every provider takes.

Only the model sees this form. The gateway still checks its arguments against the tool's own schema.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from jsonpointer import resolve_pointer

from stepline.schemas.errors import DefinitionError
from stepline.schemas.support import exact_json, json_schemas

from .prompts import ToolOffer

Schema = dict[str, Any]

_PORTABLE_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_CONDITIONS = ("enum", "const", "not", "if", "then", "else")
_REFUSED_AT_ROOT = ("$ref", "allOf", "anyOf", "oneOf", *_CONDITIONS)
_DEEPEST = 32


@dataclass(slots=True)
class Offered:
    offer: ToolOffer
    # By the name that the model sees, the tool's own name for a parameter.
    renamed: dict[str, str]

    def own_arguments(self, arguments: Any) -> Any:
        if not (self.renamed and isinstance(arguments, dict)):
            return arguments
        return {self.renamed.get(name, name): value for name, value in arguments.items()}


def offer(
    name: str, description: str, parameters: Schema, hidden: Collection[object] = ()
) -> Offered:
    try:
        schema = _flattened(parameters, parameters, 0)
    except ValueError as error:
        raise DefinitionError(
            f"No model can be offered the tool '{name}': {error}. Give it 'parameters' of type "
            "object that list its arguments as properties."
        ) from None
    properties = {k: v for k, v in schema.get("properties", {}).items() if k not in hidden}
    names = _portable_names(properties)
    schema |= {"type": "object", "properties": {names[k]: v for k, v in properties.items()}}
    if "required" in schema:
        schema["required"] = [names.get(k, k) for k in schema["required"] if k not in hidden]
    renamed = {shown: own for own, shown in names.items() if shown != own}
    notes = [f'The parameter {shown} stands for "{own}".' for shown, own in renamed.items()]
    if rules := {k: parameters[k] for k in ("oneOf", "anyOf", *_CONDITIONS) if k in parameters}:
        notes.append(f"The arguments must also satisfy: {exact_json.dumps(rules).decode()}")
    portable = json_schemas.rewrite(_with_targets(schema, parameters), _in_todays_dialect)
    return Offered(ToolOffer(name, "\n".join([description, *notes]), portable), renamed)


def _with_targets(schema: Schema, original: Schema) -> Schema:
    """Flattening and renaming move what references point at, so that is copied to `$defs`."""
    copies: Schema = {}

    def redirect(part: Schema) -> Schema:
        reference = str(part.get("$ref"))
        if not reference.startswith("#/") or reference.startswith(("#/$defs/", "#/definitions/")):
            return part
        name = f"part_{exact_json.digest(reference)[:8]}"
        if name not in copies:
            copies[name] = {}  # It may refer to itself.
            target = resolve_pointer(original, reference[1:], {})
            copies[name] = json_schemas.rewrite(target, redirect)
        return part | {"$ref": f"#/$defs/{name}"}

    schema = dict(json_schemas.rewrite(schema, redirect))
    return schema | {"$defs": schema.get("$defs", {}) | copies} if copies else schema


def _flattened(schema: Any, root: Schema, depth: int) -> Schema:
    """One object that has the properties of all parts, and requires what every way requires."""
    if not isinstance(schema, dict):
        return {}
    if depth > _DEEPEST:
        raise ValueError("its parameters refer to themselves")
    if not _may_be_object(schema):
        raise ValueError(f"its parameters have the type {schema['type']}")
    parts = [*schema.get("allOf", ())]
    if "$ref" in schema:
        parts.append(_target(schema["$ref"], root))
    flat = {keyword: value for keyword, value in schema.items() if keyword not in _REFUSED_AT_ROOT}
    for part in (_flattened(part, root, depth + 1) for part in parts):
        _absorb(flat, [part], "allOf")
    for keyword in schema.keys() & {"anyOf", "oneOf"}:
        ways = [way for way in schema[keyword] if _may_be_object(way)] or schema[keyword]
        _absorb(flat, [_flattened(way, root, depth + 1) for way in ways], "anyOf")
    for keyword in schema.keys() & {"then", "else"}:
        _absorb(flat, [_flattened(schema[keyword], root, depth + 1), {}], "anyOf")
    return flat


def _may_be_object(schema: Any) -> bool:
    return not isinstance(schema, dict) or "object" in schema.get("type", "object")


def _target(reference: str, root: Schema) -> Any:
    target = resolve_pointer(root, reference[1:], None) if reference.startswith("#/") else None
    if target is None:
        raise ValueError(f"its parameters are the reference {reference}, which is not in them")
    return target


def _absorb(flat: Schema, parts: list[Schema], joint: str) -> None:
    properties = dict(flat.get("properties", {}))
    for name in dict.fromkeys(name for part in parts for name in part.get("properties", {})):
        forms = [part["properties"][name] for part in parts if name in part.get("properties", {})]
        if name in properties and joint == "anyOf":
            continue  # The ways only narrow what the whole says of it.
        forms += [properties[name]] if name in properties else []
        forms = list({exact_json.digest(form): form for form in forms}.values())
        properties[name] = forms[0] if len(forms) == 1 else {joint: forms}
    flat["properties"] = properties
    always = [
        n for n in parts[0].get("required", ()) if all(n in p.get("required", ()) for p in parts)
    ]
    if always:
        flat["required"] = list(dict.fromkeys([*flat.get("required", ()), *always]))


def _portable_names(properties: Schema) -> dict[str, str]:
    names = {name: name for name in properties if _PORTABLE_NAME.fullmatch(name)}
    for own in properties:
        shown = re.sub(r"[^A-Za-z0-9_.-]+", "_", own).strip("_")[:56] or "value"
        if own not in names:
            is_free = shown not in names.values()
            names[own] = shown if is_free else f"{shown}_{exact_json.digest(own)[:6]}"
    return names


def _in_todays_dialect(part: Schema) -> Schema:
    """Anthropic demands draft 2020-12, and OpenAI that every array say what it holds."""
    part = json_schemas.allow_null({k: v for k, v in part.items() if k != "$schema"})
    if isinstance(part.get("items"), list):
        part["prefixItems"], part["items"] = part["items"], part.pop("additionalItems", {})
    if "array" in part.get("type", ()) and not isinstance(part.get("items"), dict):
        part["items"] = {}
    return json_schemas.with_numeric_bounds(part)
