"""An app that uses every feature which stores data, and the means to search for that data."""

import base64
import os
import re
import time

from stepline import File, Refused, StepFailed
from stepline.producers.kafka import topics
from tests.support import apps
from tests.support.waiting import until
from tests.support.world import DROP, calls, says, status

SECRET = "whsec_" + base64.b64encode(b"a secret for callbacks").decode()


def new_key():
    return base64.b64encode(os.urandom(32)).decode()


def as_user(name):
    return {"headers": [("stepline-user", name.encode())]}


async def echo(text):
    return text


async def fail(text):
    raise ValueError(f"cannot use {text}")


async def handle(task):
    event = task.event
    text = await task.step("echo", echo, event["text"])
    match event["do"]:
        case "read":
            return await task.call("look_up", text=text)
        case "refund" | "approved" | "doubt" | "job" as tool:
            try:
                return await task.call(tool, order=event.get("order", event["id"]), text=text)
            except StepFailed as error:
                return error.cause
        case "signal":
            return await task.wait_for_signal("go")
        case "listen":
            return await task.next_event()
        case "late_listen":
            await task.wait_for_signal("go")
            return await task.next_event()
        case "child":
            return await task.delegate("talker", {"text": text})
        case "sleeping_child":
            return await task.delegate("a", event | {"do": "signal"})
        case "file":
            return await task.step(
                "file", lambda: File(data=text.encode(), media_type="text/plain")
            )
        case "remember":
            await task.wait_for_signal("go")
            await task.remember(seen=task.memory["seen"] + [text])
        case "changing":  # So that a shadow run finds a change.
            return f"{text} at {time.time()}"
        case "recall":
            return task.memory["seen"]
        case "fail":
            await task.step("fail", fail, text)
        case "raise":
            raise RuntimeError(text)
        case "refuse":
            raise Refused(text)
    return text


def app(world, **settings):
    def reply(request):
        return {"id": request.query.get("text") or request.json["text"]}

    world.routes |= dict.fromkeys(("look_up", "refund", "approved"), reply)
    world.routes["doubt"] = DROP
    world.routes["job"] = lambda request: {"id": request.json["order"]}
    refused = set()

    def model(request):
        if (text := request.event["text"]) not in refused:
            refused.add(text)
            return status(500, {"error": {"message": f"{text} is not welcome"}})
        if request.round == 1:
            return calls(("look_up", {"text": request.event["text"]}))
        return says(f"It is {request.event['text']}")

    world.routes["model"] = model
    callback = {"secret": SECRET, "id": "/id", "contract": {"fields": {"text": "/text"}}}
    tools = {
        "look_up": apps.read_tool(world, "look_up", cache=600),
        "refund": apps.write_tool(world, "refund", business_key="arguments.order"),
        "approved": apps.write_tool(world, "approved", approval="always"),
        "doubt": apps.write_tool(world, "doubt", business_key="arguments.order"),
        "job": apps.write_tool(world, "job", job={"id": "result.id", "callback": callback}),
    }
    memory = {"initial": {"seen": []}, "each_task": {"seen": "memory.seen + [event.text]"}}
    own = apps.app(
        tools,
        {"max_retries": 1, "send_within_seconds": 1},
        handler="tests.privacy.shop:handle",
        event_id=["/id"],
        memory=memory,
        event_schema={"type": "object", "required": ["do"]},
    )
    talker = apps.model_app(world)["agents"]["a"] | {"topics": [], "tools": ["look_up"]}
    own["agents"]["talker"] = talker
    return own | settings


async def send(stage, user, do, text, key=None, **more):
    """Returns the event's ID."""
    event = {"id": f"{user}-{do}", "do": do, "text": text} | more
    await stage.publish(event, key=key or event["id"], **(as_user(user) if user else {}))
    return event["id"]


async def in_redis(stage):
    """Every key of the namespace, with all that it holds."""
    redis, found = stage.redis, {}
    readers = {
        b"string": redis.get,
        b"hash": redis.hgetall,
        b"set": redis.smembers,
        b"list": lambda key: redis.lrange(key, 0, -1),
        b"zset": lambda key: redis.zrange(key, 0, -1),
        b"none": redis.get,
    }
    async for key in redis.scan_iter(match=f"stepline:{{{stage.namespace}*", count=5000):
        found[key.decode(errors="replace")] = repr((key, await readers[await redis.type(key)](key)))
    return found


async def on_our_topics(stage):
    found = {}
    for topic in await topics.partition_counts(stage.admin):
        if topic.startswith(stage.namespace) and topic != stage.topic:
            _, agent, kind = topic.split(".")
            records = await stage.records(kind, agent)
            found[topic] = repr([(r.key, r.value, r.headers) for r in records])
    return found


def holding(marker, places):
    """The places that hold the marker, as it is or in base64."""
    spellings = [base64.b64encode(b"x" * n + marker.encode()).decode()[4:-4] for n in range(3)]
    assert all(spellings)
    pattern = re.compile("|".join(map(re.escape, [marker, *spellings])))
    return sorted(name for name, text in places.items() if pattern.search(text))


async def empty_redis(stage):
    keys = [key async for key in stage.redis.scan_iter(f"stepline:{{{stage.namespace}*", 5000)]
    await stage.redis.delete(*keys)


async def rebuilt(stage, worker):
    before = len(worker.lines("rebuilt redis"))
    await empty_redis(stage)
    await until(lambda: len(worker.lines("rebuilt redis")) > before)
