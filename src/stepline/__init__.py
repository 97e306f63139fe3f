"""Runs LLM agents on Kafka events and never loses a step."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepline.agents.task import Task
    from stepline.operators.client import Client
    from stepline.schemas.app_definition import Agent, App, Model
    from stepline.schemas.errors import Refused, StepFailed, SteplineError, Unavailable
    from stepline.schemas.loading import load_app
    from stepline.schemas.tool_definition import Tool, tool
    from stepline.tools.invoker import CallContext

__all__ = [
    "Agent",
    "App",
    "CallContext",
    "Client",
    "Model",
    "Refused",
    "StepFailed",
    "SteplineError",
    "Task",
    "Tool",
    "Unavailable",
    "load_app",
    "tool",
]

# Imported on first use, so that the command line starts quickly.
_HOMES = {
    "agents.task": ["Task"],
    "operators.client": ["Client"],
    "schemas.app_definition": ["Agent", "App", "Model"],
    "schemas.errors": ["Refused", "StepFailed", "SteplineError", "Unavailable"],
    "schemas.loading": ["load_app"],
    "schemas.tool_definition": ["Tool", "tool"],
    "tools.invoker": ["CallContext"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"stepline.{module}"), name)
    raise AttributeError(f"module 'stepline' has no attribute {name!r}")
