"""What OpenAI's two APIs have in common."""

import re
from collections.abc import Set
from typing import Any

from stepline.schemas.definitions import Model
from stepline.schemas.support import exact_json

from .prompts import Prompt, ToolOffer

BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
CACHE_FIELDS = {"breakpoint": "prompt_cache_breakpoint", "cache_key": "prompt_cache_key"}
_OPENAIS_OWN = re.compile(r"gpt-\d|o\d|chatgpt")
_BEFORE_BREAKPOINTS = re.compile(r"gpt-([1-4]|5(?!\.[6-9]))(?!\d)|o\d|chatgpt")


def is_openais_own(model: Model) -> bool:
    return model.vendor == "azure" or not model.base_url or bool(_OPENAIS_OWN.match(model.model_id))


def marks_instructions(model: Model, refused: Set[str]) -> bool:
    """Newer models cache up to the last message only, which no two tasks have in common."""
    is_new = is_openais_own(model) and not _BEFORE_BREAKPOINTS.match(model.model_id)
    return model.prompt_caching and is_new and "breakpoint" not in refused


def cache_key(model: Model, prompt: Prompt, refused: Set[str]) -> dict[str, str]:
    """Sends the requests that begin alike to the same cache."""
    if not (model.prompt_caching and is_openais_own(model)) or "cache_key" in refused:
        return {}
    return {"prompt_cache_key": exact_json.digest(prompt.instructions, list(prompt.tools))[:32]}


def answer_schema(prompt: Prompt) -> dict[str, Any] | None:
    """Both APIs take only an object. The instructions state any other schema."""
    schema = prompt.output_schema
    return (
        {"name": "answer", "schema": schema} if schema and schema.get("type") == "object" else None
    )


def arguments_text(arguments: Any) -> str:
    return (
        arguments or "{}"
        if isinstance(arguments, str | None)
        else exact_json.dumps(arguments).decode()
    )


def function(tool: ToolOffer) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
