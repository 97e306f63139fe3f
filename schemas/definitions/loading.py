"""Turns an APP argument, a YAML or JSON file or `module:attribute`, into an App."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import MappingNode, SequenceNode
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from stepline.schemas import settings
from stepline.schemas.errors import DefinitionError
from stepline.schemas.support import secrets
from stepline.schemas.support.exact_json import MAX_DEPTH

from . import safe_yaml
from .app import App
from .parts import Definition, import_object

MAX_FILE_BYTES = 1024 * 1024
# Counted with aliases expanded, since a small file can expand without bound.
MAX_VALUES = 100_000
_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")
_SENT = {"http", "url", "base_url", "headers", "query", "body", "form", "env", "command", "options"}
_MODULE_REFERENCE = re.compile(r"[\w.]+:[\w.]+")

Place = Sequence[str | int]
D = TypeVar("D", bound=Definition)


def load_app(reference: str | os.PathLike[str]) -> App:
    """Load an app from a YAML or JSON file, or from `module:attribute`.

    Raises `DefinitionError` if the app is defined wrongly.
    """
    secrets.remember_environment()
    settings.note_app(str(reference))
    if not _MODULE_REFERENCE.fullmatch(str(reference)):
        return _load_app_file(Path(reference))
    _make_importable(Path.cwd())
    try:
        app = import_object(str(reference))
    except ValueError as error:
        raise DefinitionError(str(error)) from None
    if not isinstance(app, App):
        raise DefinitionError(f"{reference} is a {type(app).__name__}; name a stepline.App.")
    return app


def _load_app_file(path: Path) -> App:
    if path.suffix == ".py":
        raise DefinitionError(f"Name a Python app as module:attribute, like {path.stem}:app.")
    if not path.is_file():
        raise DefinitionError(f"There is no file {path}. APP is a YAML file or module:attribute.")
    _make_importable(path.resolve().parent)
    return load_file(path, App)


def load_file(path: Path, kind: type[D]) -> D:
    return _File(path).load(kind)


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = 0
        try:
            with path.open("rb") as file:
                self._source = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise DefinitionError(f"Cannot read {path}: {error.strerror}.") from None
        if len(self._source) > MAX_FILE_BYTES:
            raise DefinitionError(f"{path} is larger than {MAX_FILE_BYTES} bytes; split it.")

    def load(self, kind: type[D]) -> D:
        try:
            document = self._expand(safe_yaml.parser().load(self._source), ())
        except (MaxDepthExceededError, RecursionError):
            problem = f"nests deeper than {MAX_DEPTH} levels or refers to itself; flatten it"
            raise DefinitionError(f"{self._path} {problem}.") from None
        except MarkedYAMLError as error:
            # The library's own message quotes the line, which may hold a secret.
            problem = re.sub(r" with value .*", "", error.problem or "", flags=re.DOTALL)
            problem += "; put quotes around text that begins with *" * ("alias" in problem)
            line = error.problem_mark.line + 1
            raise DefinitionError(f"{self._path}:{line}: invalid YAML: {problem}") from None
        except (YAMLError, ValueError) as error:
            raise DefinitionError(f"{self._path} is not YAML in UTF-8: {error}") from None
        if not isinstance(document, dict):
            needed = ", ".join(f"'{n}'" for n, f in kind.model_fields.items() if f.is_required())
            raise DefinitionError(f"{self._path} must be a mapping with {needed}.")
        try:
            return kind.model_validate(document, context={"folder": self._path.resolve().parent})
        except ValidationError as error:
            problems = error.errors(include_input=False)
            lines = [self._at(problem["loc"], _explain(problem)) for problem in problems]
            raise DefinitionError("\n".join(lines)) from None

    def _expand(self, value: Any, place: Place) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise DefinitionError(f"{self._path} holds more than {MAX_VALUES} values; split it.")
        if isinstance(value, dict):
            return {key: self._expand(item, (*place, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self._expand(item, (*place, index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            return _VARIABLE.sub(lambda match: self._variable(match, place), value)
        return value

    def _variable(self, match: re.Match[str], place: Place) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        value = settings.variable(name)
        value = default if value is None else value
        if value is None:
            problem = f"the environment variable {name} is not set; set it, or use ${{{name}:-x}}"
            raise DefinitionError(self._at(place, problem))
        if _SENT.intersection(place):
            secrets.remember_by_name(name, value)
        return value

    def _at(self, place: Place, problem: str) -> str:
        node = safe_yaml.parser().compose(self._source)
        line = None
        for part in place:
            if isinstance(node, MappingNode):
                found = [(key, item) for key, item in node.value if key.value == str(part)]
            elif isinstance(node, SequenceNode) and isinstance(part, int):
                found = [(item, item) for item in node.value[part : part + 1]]
            else:
                break
            if not found:
                break
            marked, node = found[0]
            line = marked.start_mark.line + 1
        where = f"{self._path}:{line}" if line else str(self._path)
        return ": ".join(filter(None, [where, ".".join(map(str, place)), problem]))


def _explain(problem: ErrorDetails) -> str:
    if problem["type"] == "missing":
        return "this key is required"
    return problem["msg"].removeprefix("Value error, ")
