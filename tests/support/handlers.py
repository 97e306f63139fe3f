"""Handlers that worker processes import."""

import asyncio
import os
import signal
import threading

from stepline import StepFailed


async def obey(task):
    """Makes the calls that the event lists, in order. A number among them is a sleep."""
    results = []
    for action in task.event.get("do", []):
        if isinstance(action, list):
            name, arguments = action
            try:
                results.append(await task.call(name, **arguments))
            except StepFailed as error:
                if not task.event.get("catch"):
                    raise
                results.append(error.cause)
        else:
            await task.sleep(action)
    return results


async def echo(task):
    return task.event


async def kills_its_worker(task):
    await task.call("work", id=task.event_id)
    if task.event.get("poison"):
        await asyncio.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    await task.call("slow", id=task.event_id)


async def kills_later(task):
    async def work():
        await asyncio.sleep(0.6 if task.event["poison"] else 1)
        if task.event["poison"]:
            os.kill(os.getpid(), signal.SIGKILL)

    await task.step("work", work)


def hangs(n: int) -> int:
    if n:
        threading.Event().wait()
    return n


async def waits_often(task):
    for number in range(task.event["waits"]):
        await task.step(f"step {number}", lambda: "x" * 100)
        await task.sleep(0.02)
    await task.sleep(task.event.get("then", 0))
