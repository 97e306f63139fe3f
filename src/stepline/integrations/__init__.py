"""Runs agents of other frameworks as durable handlers. With these parts you can add a framework."""

from stepline.agents.frameworks.durable import Durable, DurableOptions, as_json
from stepline.agents.frameworks.session import (
    CallFailed,
    OwnTool,
    Session,
    ToolDeclined,
    call_context,
    current,
)
from stepline.agents.frameworks.turns import Meter

__all__ = [
    "CallFailed", "Durable", "DurableOptions", "Meter", "OwnTool", "Session", "ToolDeclined",
    "as_json", "call_context", "current",
]  # fmt: skip
