"""Runs LLM agents on Kafka events and never loses a step."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepline.agents.handler.task import Steps, Task
    from stepline.operators.client import Client
    from stepline.producers.publisher import Publisher, Receipt, publish
    from stepline.producers.unsealer import Unsealer, unseal
    from stepline.schemas.definitions import Agent, App, Model, load_app
    from stepline.schemas.definitions.signatures import CallContext
    from stepline.schemas.definitions.tool import FunctionTool, Tool, tool
    from stepline.schemas.errors import (
        BusinessError,
        DefinitionError,
        Erased,
        Refused,
        StepFailed,
        SteplineError,
        Unavailable,
    )
    from stepline.schemas.wire.files import File
    from stepline.state.vault.master import MasterKey

# Imported on first use, so that the command line starts quickly.
_HOMES = {
    "agents.handler.task": ["Steps", "Task"],
    "operators.client": ["Client"],
    "producers.publisher": ["Publisher", "Receipt", "publish"],
    "schemas.definitions": ["Agent", "App", "Model", "Tool", "load_app"],
    "schemas.definitions.tool": ["FunctionTool", "tool"],
    "schemas.errors": [
        "BusinessError",
        "DefinitionError",
        "Erased",
        "Refused",
        "StepFailed",
        "SteplineError",
        "Unavailable",
    ],
    "schemas.wire": ["File"],
    "producers.unsealer": ["Unsealer", "unseal"],
    "state.vault.master": ["MasterKey"],
    "schemas.definitions.signatures": ["CallContext"],
}
__all__ = [
    "Agent", "App", "BusinessError", "CallContext", "Client", "DefinitionError", "Erased", "File",
    "FunctionTool", "MasterKey", "Model", "Publisher", "Receipt", "Refused", "StepFailed",
    "SteplineError", "Steps", "Task", "Tool", "Unavailable", "Unsealer", "load_app", "publish",
    "tool", "unseal",
]  # fmt: skip


if not TYPE_CHECKING:  # Or a misspelt name would pass for one of ours.

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"stepline.{module}"), name)
        raise AttributeError(f"module 'stepline' has no attribute {name!r}")
