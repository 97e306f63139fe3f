"""The soak's app, and a worker from which SOAK_WITHOUT removes one safeguard."""

import asyncio
import contextlib
import os
import time

from stepline import App, StepFailed
from stepline.consumers.group.progress import Progress
from stepline.operators.cli import main
from stepline.state.redis.batching import Script
from stepline.state.runs.waiting import Waiting
from stepline.tools.writes.intents import Intents
from tests.soak.framework import clerk

# Each with what the checker must find without it.
SAFEGUARDS = {"fencing": "two_outcomes", "intent": "doubled", "commit": "lost", "parking": "late"}
TICK_SECONDS = 5


async def handle(task):
    event = task.event
    if event["needs_erp"]:
        with contextlib.suppress(StepFailed):
            await task.call("erp", **event)
    read = await task.call("read", id=event["id"])
    seen = f"{read['id']} {await task.ask('Is this fine?', data=event)}"
    if event["framework"]:
        seen += f" {(await clerk.run(task, event['id'])).output}"
    if event["sleeps"]:
        await task.sleep(0.5)
    await task.call("approved" if event["asks"] else "plain", id=event["id"], seen=seen)
    await task.call("idempotent", id=event["id"], seen=seen)
    return seen


async def converse(task):
    """Takes messages until there is a pause, so that arrivals race with timeouts."""
    seen = [event["id"] for event in task.events]
    while event := await task.next_event(timeout=1.5):
        seen.append(event["id"])
    if task.event["signalled"]:
        await task.wait_for_signal("go")
    parts = [(agent, {"id": f"{task.event_id}/{agent}"}) for agent in ("helper", "talks")]
    written = await asyncio.gather(*(task.delegate(*part) for part in parts))
    await task.call("plain", id=task.event_id, seen=seen)
    return {"seen": seen, "written": written}


async def talk(task):
    is_child = "/" in task.event["id"]
    return await task.call("plain", id=task.event["id"]) if is_child else await converse(task)


async def tick(task):
    return task.event["scheduled_at"]


def definition(url):
    def tool(name, **options):
        parameters = {"type": "object", "additionalProperties": True}
        contract = {"fields": {"id": "/id"}}
        return {
            "http": f"POST {url}/{name}",
            "parameters": parameters,
            "contract": contract,
            "effect": "write",
        } | options

    tools = {
        "read": tool("read", effect="read"),
        "erp": tool("erp", effect="read", max_retries=2),
        "approved": tool("approved"),
        "plain": tool("plain", approval="never"),
        "idempotent": tool("idempotent", approval="never", idempotent=True),
    }
    model = [{"name": f"openai:{n}", "base_url": f"{url}/{n}"} for n in ("model", "spare")]
    agent = {
        "topics": ["in"],
        "start": "earliest",
        "event_id": "/id",
        "identity": {"tenant": "event.tenant"},
        "handler": handle,
        "model": model,
    }
    talker = {"handler": talk, "tools": ["plain"], "start": "earliest"}
    # It settles for longer than any freeze lasts, as the manual says to.
    execution = {"send_within_seconds": 1, "settle_seconds": 8}
    execution |= {"retry_backoff": [0.05], "max_retries": 50}
    return App(
        agents={
            "soak": agent | {"tools": list(tools), "max_in_flight": 50},
            "talks": talker | {"topics": ["talk"], "event_id": "/id", "debounce_seconds": 0.3},
            "helper": talker,
            "clock": {
                "schedule": f"*/{TICK_SECONDS} * * * * *",
                "missed_ticks": "all",
                "handler": tick,
            },
        },
        tools=tools,
        allowed_hosts=["127.0.0.1"],
        tool_execution=execution,
        worker={"session_timeout_seconds": 3},
    )


def remove(safeguard):
    if safeguard == "fencing":
        append = Script.of("now", "keeping", "holdings", "memory", "append")
        append.__init__(append.source.replace("return -1", "return 0"))
    elif safeguard == "intent":

        async def skip(*_):
            pass

        Intents.add = skip
    elif safeguard == "commit":
        Progress.safe_offset = property(lambda progress: progress.next_offset)
    elif safeguard == "parking":

        async def wait_in_the_slot(*_):
            await asyncio.sleep(1)

        Waiting.outage = wait_in_the_slot


app = definition(os.environ.get("SOAK_URL", "http://127.0.0.1"))

if __name__ == "__main__":
    remove(os.environ["SOAK_WITHOUT"])
    real_time, skew = time.time, float(os.environ.get("SOAK_SKEW", 0))
    time.time = lambda: real_time() + skew
    main()
