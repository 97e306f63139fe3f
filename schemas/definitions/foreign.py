"""The tools of other frameworks' agents. No app lists them, as any handler may run one."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from stepline.schemas.errors import DefinitionError

from .tool import Tool

ToolKeys = Sequence[str] | Mapping[str, Mapping[str, Any] | None]
# All that have been declared in this process, so that quotas and tests may name them.
DECLARED: dict[str, Tool] = {}
IS_IN_USE = False
# A framework sets no limit, and its tools often call other models.
_READ_SECONDS = 120


def declare(reads: ToolKeys, writes: ToolKeys) -> dict[str, Tool]:
    global IS_IN_USE
    IS_IN_USE = True
    tools: dict[str, Tool] = {}
    for effect, given in (("read", reads), ("write", writes)):
        if isinstance(given, str):
            raise DefinitionError(f"`{effect}s` takes a list of tools, as in ['{given}'].")
        for name in given:
            if not isinstance(name, str):
                raise DefinitionError(f"`{effect}s` takes the tools' names, as text.")
            if name in tools:
                raise DefinitionError(f"The tool '{name}' is listed twice. Give it one effect.")
            keys = given[name] if isinstance(given, Mapping) else None
            tools[name] = _tool(name, effect, keys or {})
    DECLARED.update(tools)
    return tools


def _tool(name: str, effect: str, keys: Mapping[str, Any]) -> Tool:
    usual = {"contract": "unchecked"} | (
        {"timeout_seconds": _READ_SECONDS} if effect == "read" else {}
    )
    try:
        return Tool.model_validate(
            {**usual, **keys, "effect": effect, "python": _run_by_a_framework}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        place = "".join(f"{part}: " for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        raise DefinitionError(f"The tool '{name}': {place}{message}") from None


def _run_by_a_framework() -> None:
    pass
