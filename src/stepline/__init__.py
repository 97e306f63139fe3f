"""Runs LLM agents on Kafka events and never loses a step."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepline.agents.task import Task
    from stepline.operators.client import Client
    from stepline.producers.publisher import Publisher, Receipt, publish
    from stepline.schemas.agent_definition import Agent
    from stepline.schemas.app_definition import App
    from stepline.schemas.errors import (
        BusinessError,
        Refused,
        StepFailed,
        SteplineError,
        Unavailable,
    )
    from stepline.schemas.files import File
    from stepline.schemas.loading import load_app
    from stepline.schemas.model_definition import Model
    from stepline.schemas.tool_definition import Tool, tool
    from stepline.tools.invoker import CallContext

__all__ = [
    "Agent",
    "App",
    "BusinessError",
    "CallContext",
    "Client",
    "File",
    "Model",
    "Publisher",
    "Receipt",
    "Refused",
    "StepFailed",
    "SteplineError",
    "Task",
    "Tool",
    "Unavailable",
    "load_app",
    "publish",
    "tool",
]

# Imported on first use, so that the command line starts quickly.
_HOMES = {
    "agents.task": ["Task"],
    "operators.client": ["Client"],
    "producers.publisher": ["Publisher", "Receipt", "publish"],
    "schemas.agent_definition": ["Agent"],
    "schemas.app_definition": ["App"],
    "schemas.model_definition": ["Model"],
    "schemas.errors": ["BusinessError", "Refused", "StepFailed", "SteplineError", "Unavailable"],
    "schemas.files": ["File"],
    "schemas.loading": ["load_app"],
    "schemas.tool_definition": ["Tool", "tool"],
    "tools.invoker": ["CallContext"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"stepline.{module}"), name)
    raise AttributeError(f"module 'stepline' has no attribute {name!r}")
