"""A section for each of the console's operations."""

from collections.abc import Iterator

from pydantic import BaseModel

from stepline.operators.console.api import OPERATIONS, Operation
from stepline.operators.replays.selection import Selection

from . import values
from .markdown import blocks, described, listed, require_mention, table


def _rows(model: type[BaseModel], prefix: str = "") -> Iterator[list[str]]:
    for name, field in model.model_fields.items():
        kinds = listed(values.kinds(field.annotation, {Selection: "object"}), "or")
        key = prefix + (field.alias or name)
        yield [f"`{key}`", kinds + values.bounds(field), values.default(name, field)]
        if field.annotation is Selection:
            yield from _rows(Selection, f"{key}.")


def _section(operation: Operation) -> str:
    route = f"{operation.method} /api{operation.path}"
    text = described(operation.work.__doc__, route)
    in_path = operation.path.replace("{", "`").replace("}", "`")
    rows = [row for row in _rows(operation.parameters) if row[0] not in in_path]
    require_mention((row[0] for row in rows if "." not in row[0]), text, route)
    role = f"It needs the role `{operation.role}`." if operation.role else ""
    return blocks([f"### `{route}`", text, role, table(["Parameter", "Type", "Default"], rows)])


def generate() -> str:
    return blocks(map(_section, OPERATIONS))
