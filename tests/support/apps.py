"""Builds app definitions as plain data."""

from pathlib import Path

from ruamel.yaml import YAML

from stepline import App
from stepline.testing import simulate_async


def app(tools=None, execution=None, **agent):
    tools = tools or {}
    return {
        "allowed_hosts": ["127.0.0.1"],
        "worker": {"session_timeout_seconds": 3},
        "tool_execution": {"retry_backoff": [0.01]} | (execution or {}),
        "agents": {"a": {"topics": ["in"], "start": "earliest", "tools": list(tools)} | agent},
        "tools": tools,
    }


def model_app(world, tools=None, model=None, **agent):
    model = {"name": "openai:test", "base_url": f"{world.url}/model"} | (model or {})
    return app(tools, **{"instructions": "Help.", "model": model} | agent)


def read_tool(world, name, **options):
    return {
        "effect": "read",
        "http": f"GET {world.url}/{name}",
        "parameters": {"type": "object", "additionalProperties": True},
        "contract": "unchecked",
    } | options


def write_tool(world, name, method="POST", **options):
    write = {
        "effect": "write",
        "http": f"{method} {world.url}/{name}",
        "contract": {"fields": {"id": "/id"}},
        "approval": "never",
    }
    return read_tool(world, name) | write | options


def example(name, **agent):
    """An app of `examples/`, with its first agent named as the stage expects."""
    definition = YAML(typ="safe").load(Path(__file__).parents[2] / "examples" / name / "app.yaml")
    (_, own), *others = definition["agents"].items()
    changes = {"agents": {"a": own | {"start": "earliest"} | agent, **dict(others)}}
    return definition | changes | {"worker": {"session_timeout_seconds": 3}}


async def converse(world, tools=None, event=None, *, settings=None, how=None, **agent):
    """Simulate one event against the world's model. `settings` are the app's own keys."""
    definition = App.model_validate(model_app(world, tools, **agent) | (settings or {}))
    return await simulate_async(definition, {} if event is None else event, **(how or {}))
