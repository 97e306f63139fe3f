"""Builds app definitions as plain data."""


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
