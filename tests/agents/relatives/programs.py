"""Handlers that talk, wait and delegate, for simulations and for worker processes."""

import asyncio

from stepline import StepFailed
from tests.support.apps import app


async def talk(task):
    """Does what its first event lists, and returns what came of each."""
    said = [[event.get("id") for event in task.events]]
    for action, *arguments in task.event.get("do", []):
        try:
            said.append(await ACTIONS[action](task, *arguments))
        except StepFailed as error:
            if not task.event.get("catch"):
                raise
            said.append(error.cause)
    return said


async def _next(task, timeout):
    event = await task.next_event(timeout)
    return event and event["id"]


async def _about(task):
    return [task.key, task.user, task.tenant, dict(task.memory)]


async def _fail(task, cause):
    raise StepFailed("As asked.", cause=cause)


async def _impatiently(task, seconds, agent, data):
    try:
        return await asyncio.wait_for(task.delegate(agent, data), seconds)
    except TimeoutError:
        return "gave up"


async def _nest(task):
    return await task.delegate("a", {"do": [["nest"]]})


ACTIONS = {
    "next": _next,
    "about": _about,
    "fail": _fail,
    "nest": _nest,
    "impatiently": _impatiently,
    "signal": lambda task, name, timeout: task.wait_for_signal(name, timeout),
    "sleep": lambda task, seconds: task.sleep(seconds),
    "call": lambda task, name, arguments: task.call(name, **arguments),
    "remember": lambda task, fields: task.remember(**fields),
    "delegate": lambda task, agent, data: task.delegate(agent, data),
    "together": lambda task, *all: asyncio.gather(*(ACTIONS[a](task, *rest) for a, *rest in all)),
}


def team(tools=None, specialist=None, **agent):
    """`a` reads the topic, and `b` only gets what is delegated to it."""
    handler = f"{__name__}:talk"
    definition = app(tools, **{"handler": handler, "event_id": "/id"} | agent)
    definition["agents"]["b"] = {"handler": handler, "tools": list(tools or ())} | (
        specialist or {}
    )
    return definition


def does(name, *actions, **more):
    return {"id": name, "do": list(actions), **more}
