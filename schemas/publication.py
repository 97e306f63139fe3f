"""Generates the JSON Schemas in `schemas/json/`: `python -m stepline.schemas.publication`."""

import json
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
_OTHER_FORMS: dict[tuple[str, str], dict[str, Any]] = {
    ("Tool", "approval"): {"enum": ["always", "never"]},
    ("Tool", "contract"): {"const": "unchecked"},
    ("Tool", "cache"): {"type": "boolean"},
    ("Agent", "topics"): _TEXT,
    ("Agent", "event_id"): _TEXT,
    ("Agent", "version"): {"type": "number"},
    ("Version", "name"): {"type": "number"},
    ("Detection", "equals"): {"type": "number"},
}


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"non-serializable-default", "skipped-choice"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _or_variable(part: dict[str, Any]) -> dict[str, Any]:
    if "pattern" in part or "enum" in part or part.get("type") in ("number", "integer", "boolean"):
        return {"anyOf": [part, _VARIABLE]}
    return {keyword: value for keyword, value in part.items() if keyword != "format"}


def _app() -> dict[str, Any]:
    schema = json_schemas.rewrite(App.model_json_schema(schema_generator=_Generator), _or_variable)
    parts = schema["$defs"]
    for (name, key), form in _OTHER_FORMS.items():
        parts[name]["properties"][key] = {"anyOf": [parts[name]["properties"][key], form]}
    for name in _WRITTEN_AS_TEXT:
        parts[name] = {"anyOf": [parts[name], _TEXT]}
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
