"""Reads an OpenAPI 3 document, finds its operations, and follows references, also across files."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from jsonpointer import JsonPointerException, resolve_pointer
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from stepline.schemas.definitions import safe_yaml
from stepline.schemas.errors import JsonError
from stepline.schemas.support import exact_json

MAX_FILE_BYTES = 32 * 1024 * 1024
# Counted with YAML's aliases expanded, since a small file can expand without bound.
MAX_VALUES = 3_000_000
_METHODS = ("get", "post", "put", "patch", "delete", "head", "options", "trace", "query")
_LONGEST_CHAIN = 32

Node = dict[str, Any]


class Dangling(ValueError):
    """A reference leads nowhere."""


@dataclass(frozen=True)
class Entry:
    """One operation, with the path item that holds it."""

    method: str
    path: str
    item: Node
    body: Node

    @property
    def line(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def name(self) -> str:
        return str(self.body.get("operationId") or self.line)


class Document:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._files: dict[Path, Any] = {}
        self.content = self._read(file)
        version = self.content.get("openapi") if isinstance(self.content, dict) else None
        if not str(version).startswith("3."):
            raise ValueError(f"{file.name} is not OpenAPI 3; convert it first if it is Swagger 2.0")
        # Path items whose references lead nowhere, and why.
        self._unreadable: list[str] = []

    @staticmethod
    def at(file: Path) -> "Document":
        try:
            return _document(file, file.stat().st_mtime_ns)
        except OSError as error:
            raise ValueError(f"cannot read {file}: {error.strerror}") from None

    @cached_property
    def operations(self) -> list[Entry]:
        found = []
        for path, given in (self.content.get("paths") or {}).items():
            try:
                item = self.follow(given) if path.startswith("/") else {}
                methods = [method for method in _METHODS if item.get(method)]
                found += [Entry(m.upper(), path, item, self.follow(item[m])) for m in methods]
            except Dangling as error:
                self._unreadable.append(f"{path} cannot be read: {error}")
        return found

    @property
    def unreadable(self) -> list[str]:
        _ = self.operations
        return self._unreadable

    def operation(self, name: str) -> Entry:
        found = [entry for entry in self.operations if name in (entry.name, entry.line)]
        if len(found) > 1:
            lines = " or ".join(f"'{entry.line}'" for entry in found)
            raise ValueError(f"several operations are called '{name}'; write {lines}")
        if not found:
            nearest = difflib.get_close_matches(name, [e.name for e in self.operations], n=1)
            hints = [f"did you mean '{nearest[0]}'?"] if nearest else []
            problem = f"the document has no operationId '{name}'"
            raise ValueError("; ".join([problem, *self.unreadable[:3], *hints]))
        return found[0]

    def follow(self, node: Any) -> Node:
        """What a parameter, body or reply stands for. Raises Dangling."""
        for _ in range(_LONGEST_CHAIN):
            if not (isinstance(node, dict) and isinstance(node.get("$ref"), str)):
                return dict(node or {})
            beside = {key: value for key, value in node.items() if key != "$ref"}
            node = dict(self.target(node["$ref"])) | beside
        raise Dangling("its references go round in a circle")

    def target(self, reference: str) -> Any:
        place, _, pointer = reference.partition("#")
        file = (self.file.parent / place).resolve() if place else self.file
        if urlsplit(place).scheme or place.startswith("//"):
            raise Dangling(f"{reference} is not fetched; save it beside the document")
        if file.suffix.lower() not in (".json", ".yaml", ".yml") and place:
            raise Dangling(f"{reference} names no JSON or YAML file")
        try:
            found = resolve_pointer(self._read(file), unquote(pointer))
        except OSError as error:
            raise Dangling(f"{place} cannot be read: {error.strerror}") from None
        except (JsonPointerException, TypeError):
            found = None
        if not isinstance(found, dict | bool):
            raise Dangling(f"{reference} is not in the document")
        return found

    def _read(self, file: Path) -> Any:
        if file not in self._files:
            place = "" if file == self.file else os.path.relpath(file, self.file.parent)
            self._files[file] = _Normaliser(file, place).apply(_parse(file))
        return self._files[file]


_document = lru_cache(maxsize=8)(lambda file, _modified: Document(file))


class _Normaliser:
    """Makes YAML's values JSON's, and each reference relative to the main file."""

    def __init__(self, file: Path, place: str) -> None:
        self._name = file.name
        self._place = place
        self._values = 0

    def apply(self, value: Any) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise ValueError(f"{self._name} holds more than {MAX_VALUES} values")
        if isinstance(value, list):
            return [self.apply(item) for item in value]
        if not isinstance(value, dict):
            return value.isoformat() if isinstance(value, date) else value
        node = {str(key): self.apply(item) for key, item in value.items()}
        if isinstance(node.get("$ref"), str):
            node["$ref"] = self._rebased(node["$ref"])
        if "propertyName" in node and isinstance(node.get("mapping"), dict):
            node["mapping"] = {
                tag: self._rebased(to) if re.search(r"[#/]|\.(json|ya?ml)$", to) else to
                for tag, to in node["mapping"].items()
            }
        return node

    def _rebased(self, reference: str) -> str:
        place, _, pointer = reference.partition("#")
        if not self._place or "//" in place:
            return f"{unquote(place)}#{pointer}".removesuffix("#") if place else reference
        file = Path(self._place).parent / unquote(place) if place else self._place
        return f"{os.path.normpath(file)}#{pointer}".removesuffix("#")


def _parse(file: Path) -> Any:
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


@contextlib.contextmanager
def well_formed(file: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{file.name} is not a well-formed OpenAPI 3 document") from None
