"""Turns one operation of an OpenAPI 3 document into the keys of an HTTP tool."""

import difflib
from functools import lru_cache
from pathlib import Path
from typing import Any

from jsonpointer import JsonPointer, resolve_pointer
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from stepline.schemas.errors import JsonError
from stepline.schemas.support import exact_json, json_schemas

from . import safe_yaml
from .sources import Operation

MAX_FILE_BYTES = 32 * 1024 * 1024
_METHODS = ("get", "post", "put", "patch", "delete")
_FORM = "application/x-www-form-urlencoded"
_NOT_FOR_VALIDATORS = ("xml", "example", "externalDocs", "discriminator")
_DEEPEST_FIELD = 4


def expand(reference: Operation, given: dict[str, Any]) -> dict[str, Any]:
    """The tool's keys. Those that the user gave win."""
    try:
        document = _Document(_read(reference.file, reference.file.stat().st_mtime_ns))
        found = document.tool(reference.operation, reference.server)
    except OSError as error:
        raise ValueError(f"cannot read {reference.file}: {error.strerror}") from None
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{reference.file.name} is not a well-formed OpenAPI 3 document") from None
    merged = found | given
    for key in ("headers", "query", "contract"):
        if isinstance(given.get(key), dict) and key in found:
            merged[key] = found[key] | given[key]
    return merged


@lru_cache(maxsize=4)
def _read(file: Path, _modified: int) -> Any:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{file.name} is larger than {MAX_FILE_BYTES} bytes")
    try:
        if file.suffix.lower() == ".json":
            return exact_json.loads(file.read_bytes())
        return safe_yaml.parser().load(file.read_bytes())
    except MaxDepthExceededError:
        raise ValueError(f"{file.name} nests deeper than {exact_json.MAX_DEPTH} levels") from None
    except MarkedYAMLError as error:
        raise ValueError(f"{file.name}:{error.problem_mark.line + 1}: {error.problem}") from None
    except (YAMLError, JsonError) as error:
        raise ValueError(f"{file.name} cannot be parsed: {error}") from None


class _Document:
    def __init__(self, content: Any) -> None:
        if not str(content["openapi"]).startswith("3."):
            raise ValueError("only OpenAPI 3 is supported")
        self._content = content

    def _follow(self, node: Any) -> Any:
        if not (isinstance(node, dict) and "$ref" in node):
            return node
        target = node["$ref"].startswith("#/") and resolve_pointer(
            self._content, node["$ref"][1:], None
        )
        if not isinstance(target, dict):
            raise ValueError(f"{node['$ref']} is not in the document; bundle it into one file")
        return self._follow(target)

    def tool(self, name: str, server: str | None) -> dict[str, Any]:
        operations = {
            item[method].get("operationId"): (method, path, item)
            for path, item in self._content["paths"].items()
            for method in _METHODS
            if method in item
        }
        if name not in operations:
            nearest = difflib.get_close_matches(name, list(filter(None, operations)), n=1)
            hint = f"; did you mean '{nearest[0]}'?" if nearest else ""
            raise ValueError(f"the document has no operationId '{name}'{hint}")
        method, path, item = operations[name]
        operation = item[method]
        base = server or (self._content.get("servers") or [{}])[0].get("url", "")
        if not base.startswith("http") or "{" in base:
            raise ValueError("the document names no fixed server; set 'server'")
        return {
            "http": f"{method.upper()} {base.rstrip('/')}{path}",
            "description": operation.get("summary") or operation.get("description") or "",
            **self._request(
                [*item.get("parameters", []), *operation.get("parameters", [])], operation
            ),
            **self._reply(operation),
        }

    def _request(self, parameters: list[Any], operation: dict[str, Any]) -> dict[str, Any]:
        keys: dict[str, Any] = {"query": {}, "headers": {}}
        properties, required = {}, []
        for parameter in map(self._follow, parameters):
            name, place = parameter["name"], parameter["in"]
            if place == "cookie" or (place == "header" and not parameter.get("required")):
                continue
            described = {k: v for k, v in parameter.items() if k == "description"}
            properties[name] = parameter.get("schema", {}) | described
            required += [name] * bool(parameter.get("required") or place == "path")
            if place != "path":
                keys["query" if place == "query" else "headers"][name] = f"{{{name}}}"
        if body := self._follow(operation.get("requestBody")):
            kind = next((kind for kind in body["content"] if "json" in kind), _FORM)
            if kind not in body["content"]:
                raise ValueError("the operation's body is neither JSON nor a form")
            properties["body"] = body["content"][kind].get("schema", {})
            required += ["body"] * bool(body.get("required"))
            keys["form" if kind == _FORM else "body"] = "{body}"
        schema = {"type": "object", "properties": properties, "required": sorted(set(required))}
        return keys | {"parameters": self._standalone(schema)}

    def _reply(self, operation: dict[str, Any]) -> dict[str, Any]:
        replies = {str(status): reply for status, reply in operation["responses"].items()}
        success = min((status for status in replies if status.startswith("2")), default="default")
        content = self._follow(replies[success]).get("content") or {}
        schema = next((v.get("schema") for kind, v in content.items() if "json" in kind), None)
        if schema is None:
            return {"contract": {"fields": {}}, "reply": "text"}
        fields = self._fields(schema, 0)
        if fields is None or self._follow(schema).get("type") == "array":
            fields = {"value": {"path": "", "fields": fields}}
        return {"contract": {"schema": self._standalone(schema), "fields": fields}}

    def _fields(self, schema: Any, depth: int) -> dict[str, Any] | None:
        """The properties that the document lists, so that others stay hidden."""
        schema = self._follow(schema)
        if "items" in schema:
            return self._fields(schema["items"], depth)
        parts = [schema, *map(self._follow, schema.get("allOf", []))]
        properties = {k: v for part in parts for k, v in part.get("properties", {}).items()}
        if not properties:
            return None
        required = {name for part in parts for name in part.get("required", [])}
        fields = {}
        for name, child in properties.items() if depth < _DEEPEST_FIELD else ():
            resolved = self._follow(child)
            nullable = resolved.get("nullable") or "null" in resolved.get("type", ())
            fields[name] = {
                "path": JsonPointer.from_parts([name]).path,
                "optional": name not in required,
                "null_means": "not set" if nullable else None,
                "fields": self._fields(child, depth + 1),
            }
        return fields

    def _standalone(self, schema: Any) -> dict[str, Any]:
        """The schema in the 2020-12 dialect, with what it refers to under `$defs`."""
        library: dict[str, Any] = {}

        def convert(node: dict[str, Any]) -> dict[str, Any]:
            node = {
                keyword: value
                for keyword, value in node.items()
                if keyword not in _NOT_FOR_VALIDATORS and not keyword.startswith("x-")
            }
            if "$ref" in node:
                name = node["$ref"].removeprefix("#/components/schemas/").replace("/", ".")
                if name not in library:
                    library[name] = {}  # A schema may refer to itself.
                    library[name] = json_schemas.rewrite(self._follow(node), convert)
                node["$ref"] = f"#/$defs/{name}"
            return json_schemas.allow_null(json_schemas.with_numeric_bounds(node))

        converted: dict[str, Any] = json_schemas.rewrite(schema, convert)
        return converted | ({"$defs": library} if library else {})
