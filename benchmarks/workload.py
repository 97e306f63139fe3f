"""The app that the benchmarks run, with every default left as it is."""

import time

from stepline import Agent, App, Task

STEPS = 7
PAYLOAD = {"text": "x" * 480, "n": 1}


async def produce() -> dict[str, object]:
    return PAYLOAD


async def clock() -> float:
    return time.time()


async def handle(task: Task) -> float:
    """Takes seven steps, or sleeps and reports how late it woke."""
    if "sleep" in task.event:
        due = await task.step("clock", clock) + task.event["sleep"]
        await task.sleep(due - time.time())
        return float(time.time() - due)
    for number in range(STEPS):
        await task.step(f"step{number}", produce)
    return STEPS


app = App(agents={"bench": Agent(topics=["events"], start="earliest", handler=handle)})
