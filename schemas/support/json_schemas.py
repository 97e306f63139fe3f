"""JSON Schemas as people have them: spread over local files, and with OpenAPI's `nullable`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin

from stepline.schemas.errors import JsonError

from . import exact_json

# What references are resolved against when a schema has no absolute ID.
_LOCAL = "folder://local/"
_MAPS = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_LIBRARIES = ("$defs", "definitions")
_NESTED = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)


def rewrite(schema: Any, change: Callable[[dict[str, Any]], Any]) -> Any:
    """Apply `change` to each subschema, innermost first, but not to data such as `const`."""
    if isinstance(schema, list):
        return [rewrite(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in (*_MAPS, *_LIBRARIES) and isinstance(value, dict):
            result[keyword] = {name: rewrite(item, change) for name, item in value.items()}
        elif keyword in _NESTED:
            result[keyword] = rewrite(value, change)
    return change(result)


def allow_null(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("nullable") is not True:
        return schema
    rest = {keyword: value for keyword, value in schema.items() if keyword != "nullable"}
    if "type" not in rest:
        libraries = {name: rest.pop(name) for name in (*_LIBRARIES, "$schema") if name in rest}
        return libraries | {"anyOf": [rest, {"type": "null"}]}
    types = rest["type"] if isinstance(rest["type"], list) else [rest["type"]]
    return rest | {"type": list(dict.fromkeys([*types, "null"]))}


def with_numeric_bounds(schema: dict[str, Any]) -> dict[str, Any]:
    """Draft 4 and OpenAPI 3.0 make a bound exclusive with a flag beside it."""
    schema = dict(schema)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    return schema


class SchemaFile:
    """A schema whose references lead to the files of one folder, and nowhere else."""

    def __init__(self, file: Path, folder: Path | None = None, folder_uri: str = _LOCAL) -> None:
        self._folder = (folder or file.parent).resolve()
        self._folder_uri = folder_uri.rstrip("/") + "/"
        self.schema = _read(file)
        inside = file.resolve().is_relative_to(self._folder)
        place = file.resolve().relative_to(self._folder).as_posix() if inside else file.name
        # A relative `$id` names the schema within the folder, wherever its file lies.
        named = isinstance(self.schema, dict) and "$id" in self.schema
        self.base_uri = self._folder_uri + ("" if named else place)
        self._retrieved: dict[str, Any] = {}

    @property
    def used(self) -> dict[str, Any]:
        """By name, the other schemas that checking this one has led to."""
        return {uri.removeprefix(self._folder_uri): each for uri, each in self._retrieved.items()}

    def retrieve(self, uri: str) -> Any:
        if uri not in self._retrieved:
            schema = self._find(uri)
            # Resolved against the file's own place, `common/a.json` would become `common/common/`.
            if isinstance(schema, dict) and ":" not in str(schema.get("$id", ":")):
                schema["$id"] = uri
            self._retrieved[uri] = schema
        return self._retrieved[uri]

    def _find(self, uri: str) -> Any:
        place = unquote(uri.removeprefix(self._folder_uri))
        file = (self._folder / place).resolve()
        if file.is_relative_to(self._folder) and file.is_file():
            return _read(file)
        for file in sorted(self._folder.rglob("*.json")):
            schema = _read(file)
            name = schema.get("$id") if isinstance(schema, dict) else None
            if isinstance(name, str) and urljoin("/", name.rstrip("#")) in (uri, f"/{place}"):
                return schema
        raise ValueError(f"no file in {self._folder.name}/ has this name or $id; none is fetched")


def _read(file: Path) -> Any:
    try:
        return exact_json.loads(file.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    except JsonError as error:
        raise ValueError(f"{file} is not JSON: {error}") from None
