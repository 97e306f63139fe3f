"""Generates the JSON Schemas in `schemas/json/`: `python -m stepline.schemas.publication`."""

import ast
import inspect
import json
import textwrap
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from .definitions import App
from .support import json_schemas
from .wire import messages

FOLDER = Path(__file__).parent / "json"
_MESSAGES: dict[str, type[BaseModel]] = {
    "outcome": messages.Outcome,
    "skip": messages.Skip,
    "dead-letter": messages.DeadLetter,
    "request": messages.Request,
    "audit-record": messages.AuditRecord,
    "parked-task": messages.ParkedTask,
    "gap": messages.Gap,
}
_TEXT, _VARIABLE = {"type": "string"}, {"type": "string", "pattern": r"\$\{"}
# The short forms that validators expand, which pydantic cannot know of.
_WRITTEN_AS_TEXT = ("Model", "ContractField", "Meaning", "McpTarget")
OTHER_FORMS: dict[tuple[str, str], dict[str, Any]] = {
    ("Tool", "approval"): {"enum": ["always", "never"]},
    ("Tool", "contract"): {"const": "unchecked"},
    ("Tool", "cache"): {"type": "boolean"},
    ("Agent", "topics"): _TEXT,
    ("Agent", "event_id"): _TEXT,
    ("Agent", "version"): {"type": "number"},
    ("Version", "name"): {"type": "number"},
    ("Detection", "equals"): {"type": "number"},
}


@cache
def attribute_docstrings(owner: type) -> dict[str, str]:
    """The text under each assignment in a class and its `__init__`, and in its bases of ours.

    pydantic's `use_attribute_docstrings` would parse the source whenever a process starts.
    """
    found: dict[str, str] = {}
    for base in (b for b in reversed(owner.__mro__) if b.__module__.startswith("stepline.")):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
            for first, second in pairwise(_statements(node)):
                match second:
                    case ast.Expr(ast.Constant(str(text))):
                        found |= dict.fromkeys(assigned_by(first), " ".join(text.split()))
    return found


def _statements(node: ast.AST) -> list[ast.stmt]:
    return node.body if isinstance(node, ast.ClassDef | ast.FunctionDef) else []


def assigned_by(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return []
    return [
        node.id if isinstance(node, ast.Name) else node.attr
        for node in ast.walk(statement)
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store)
    ]


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"non-serializable-default", "skipped-choice"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class _AppGenerator(_Generator):
    def model_schema(self, schema: Any) -> dict[str, Any]:
        result, model = super().model_schema(schema), schema["cls"]
        meanings = attribute_docstrings(model)
        for name, field in model.model_fields.items():
            if name in meanings:
                result["properties"][field.alias or name]["description"] = meanings[name]
        return result


def _either(part: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """The description stays outside, where editors look for it."""
    outside = {key: value for key, value in part.items() if key == "description"}
    return {"anyOf": [{k: v for k, v in part.items() if k not in outside}, other], **outside}


def _or_variable(part: dict[str, Any]) -> dict[str, Any]:
    if "pattern" in part or "enum" in part or part.get("type") in ("number", "integer", "boolean"):
        return _either(part, _VARIABLE)
    return {keyword: value for keyword, value in part.items() if keyword != "format"}


def _app() -> dict[str, Any]:
    schema = App.model_json_schema(schema_generator=_AppGenerator)
    schema = json_schemas.rewrite(schema, _or_variable)
    parts = schema["$defs"]
    for (name, key), form in OTHER_FORMS.items():
        parts[name]["properties"][key] = _either(parts[name]["properties"][key], form)
    for name in _WRITTEN_AS_TEXT:
        parts[name] = _either(parts[name], _TEXT)
    del parts["Tool"]["required"]  # Mail and MCP tools are writes by default.
    return dict(schema)


def documents() -> dict[Path, str]:
    schemas = {
        name: m.model_json_schema(schema_generator=_Generator) for name, m in _MESSAGES.items()
    }
    dialect = {"$schema": GenerateJsonSchema.schema_dialect}
    return {
        FOLDER / f"{name}.json": json.dumps(dialect | schema, indent=2) + "\n"
        for name, schema in (schemas | {"app": _app()}).items()
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in documents().items():
        path.write_text(text)
