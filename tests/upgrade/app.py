"""The app that both releases run, so it uses only what the old one has."""

import os
from pathlib import Path

import stepline
from stepline.operators.cli import main

SECRET = "c3RlcGxpbmUtdGVzdC1zZWNyZXQtMDAx"
AGENTS = ("handler", "loop", "paused")
# From the code that was loaded, and not from what the process was meant to be.
RELEASE = "new" if Path(__file__).parents[2] in Path(stepline.__file__).parents else "old"


async def handle(task):
    event = task.event
    read = await task.call("read", id=event["id"])
    seen = f"{read['id']} {await task.ask('Is this fine?', data=event)} {task.memory['count']}"
    if event["sleeps"]:
        await task.sleep(event["sleeps"])
    if event["calls"]:
        await task.call(event["calls"], id=event["id"])
    await task.call("approved" if event["asks"] else "plain", id=event["id"], seen=seen)
    await task.call("idempotent", id=event["id"], seen=seen)
    return seen


def definition(url):
    def tool(name, effect="write", **options):
        return {
            "description": name,
            "http": f"POST {url}/{name}",
            "parameters": {"type": "object", "additionalProperties": True},
            "contract": {"fields": {"id": "/id"}},
            "effect": effect,
        } | options

    check = {"tool": "status", "arguments": {"id": "arguments.id"}, "every_seconds": 2}
    callback = {"secret": SECRET, "id": "/id", "contract": {"fields": {"id": "/id"}}}
    jobs = {"job": {"check": check | {"done": "result.id > 0"}}, "callback": {"callback": callback}}
    tools = {name: tool(name, "read") for name in ("read", "broken", "status")} | {
        "approved": tool("approved"),
        "plain": tool("plain", approval="never"),
        "idempotent": tool("idempotent", approval="never", idempotent=True),
    }
    for name, job in jobs.items():
        job |= {"id": "arguments.id", "deadline_seconds": 3600}
        tools[name] = tool(name, approval="never", job=job)
    common = {"start": "earliest", "event_id": "/id", "max_in_flight": 50}
    common["model"] = {"name": "openai:model", "base_url": url}
    memory = {"initial": {"count": 0}, "each_task": {"count": "memory.count + 1"}}
    loop = {
        "instructions": "Read, and write.",
        "tools": ["read", "approved", "plain", "idempotent"],
    }
    own = [{"handler": handle, "tools": list(tools), "memory": memory}, loop, loop]
    # A call that the check holds must not time out, or it would be repeated with good reason.
    timeouts = ("timeout_seconds", "header_timeout_seconds", "write_timeout_seconds")
    return stepline.App(
        agents={n: common | keys | {"topics": [n]} for n, keys in zip(AGENTS, own, strict=True)},
        tools=tools,
        allowed_hosts=["127.0.0.1"],
        tool_execution=dict.fromkeys(timeouts, 60) | {"settle_seconds": 10},
    )


app = definition(f"{os.environ.get('UPGRADE_URL', 'http://127.0.0.1')}/{RELEASE}")

if __name__ == "__main__":
    if safeguard := RELEASE == "new" and os.environ.get("UPGRADE_WITHOUT"):
        from tests.soak.worker import remove

        remove(safeguard)
    main()
