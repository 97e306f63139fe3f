"""The model in a rehearsal or a drill. Its first call is fixed, so that the trial takes place."""

from typing import Any

from stepline.agents.models import integrity
from stepline.agents.models.prompts import Prompt, ToolCall, Turn, texts_of
from stepline.agents.models.routes import Route
from stepline.schemas.support import exact_json

_BY_TYPE = {"string": "text", "integer": 1, "number": 1, "boolean": True, "array": [], "null": None}


class TrialModel:
    """Without a real model, it repeats what it was last shown, as a careless one might."""

    def __init__(self, real: Route | None, tool: str | None, arguments: dict[str, Any]) -> None:
        self._real = real
        self._opening = ToolCall("trial", tool or "", exact_json.dumps(arguments).decode())
        self.bodies: list[bytes] = []

    async def __call__(self, prompt: Prompt, body: bytes) -> Turn:
        if self._opening.name and prompt.tools and len(prompt.messages) == 1:
            return Turn(calls=[self._opening])
        self.bodies.append(body)
        return await self._real(prompt, len) if self._real else Turn(_stand_in_answer(prompt, body))


def _stand_in_answer(prompt: Prompt, body: bytes) -> str:
    ids = [
        integrity.id_of(r) for records in integrity.lists_in_body(body).values() for r in records
    ]
    schema = prompt.output_schema
    if schema is None:
        return f"{len(ids)} records." if ids else " ".join(texts_of(prompt.messages[-1]))
    answer = example_of(schema, schema)
    if item := schema.get("properties", {}).get("verdicts", {}).get("items"):
        answer["verdicts"] = [example_of(item, schema) | {"id": record_id} for record_id in ids]
    return exact_json.dumps(answer).decode()


def example_of(schema: Any, root: dict[str, Any]) -> Any:
    """A value that fits the common kinds of schema."""
    if not isinstance(schema, dict):
        return None
    if "$ref" in schema:
        _, library, name = schema["$ref"].split("/", 2)
        return example_of(root[library][name], root)
    if "const" in schema or "enum" in schema:
        return schema["const"] if "const" in schema else schema["enum"][0]
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return example_of(choices[0], root)
    kind = schema.get("type", "object" if "properties" in schema else "string")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind != "object":
        return schema.get("minimum", _BY_TYPE[kind])
    properties = schema.get("properties", {})
    return {name: example_of(properties.get(name, {}), root) for name in schema.get("required", ())}
