"""Runs LLM agents on Kafka events and never loses a step."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepline.agents.handler.task import Task
    from stepline.operators.client import Client
    from stepline.producers.publisher import Publisher, Receipt, publish
    from stepline.schemas.definitions import Agent, App, Model, load_app
    from stepline.schemas.definitions.tool import Tool, tool
    from stepline.schemas.errors import (
        BusinessError,
        Refused,
        StepFailed,
        SteplineError,
        Unavailable,
    )
    from stepline.schemas.wire.files import File
    from stepline.tools.kinds.invoker import CallContext

# Imported on first use, so that the command line starts quickly.
_HOMES = {
    "agents.handler.task": ["Task"],
    "operators.client": ["Client"],
    "producers.publisher": ["Publisher", "Receipt", "publish"],
    "schemas.definitions": ["Agent", "App", "Model", "Tool", "load_app"],
    "schemas.definitions.tool": ["tool"],
    "schemas.errors": ["BusinessError", "Refused", "StepFailed", "SteplineError", "Unavailable"],
    "schemas.wire": ["File"],
    "tools.kinds.invoker": ["CallContext"],
}
__all__ = [
    "Agent", "App", "BusinessError", "CallContext", "Client", "File", "Model", "Publisher",
    "Receipt", "Refused", "StepFailed", "SteplineError", "Task", "Tool", "Unavailable", "load_app",
    "publish", "tool",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"stepline.{module}"), name)
    raise AttributeError(f"module 'stepline' has no attribute {name!r}")
