"""The apps that the benchmarks run, with every default left as it is unless it is named here.

`before` loads this file with an earlier release, so it may use only what that has too.
"""

import asyncio
import os
import time
from pathlib import Path

from benchmarks import desk
from stepline import Agent, App, Task, Tool, tool

STEPS = 7
IN_FLIGHT = 200  # As many as the peers have.
CROWD = 1000
PAYLOAD = {"text": "x" * 480, "n": 1}
LEDGER = "calls.log"
URL = os.environ.get("BENCH_URL", "http://127.0.0.1")


async def produce() -> dict[str, object]:
    return PAYLOAD


async def clock() -> float:
    return time.time()


def _note_call() -> None:
    with Path(LEDGER).open("a") as ledger:
        ledger.write("begun\n")


async def stand_still(seconds: float) -> None:
    _note_call()
    await asyncio.sleep(seconds)


async def handle(task: Task) -> float:
    """Takes its steps. It may then sleep and report how late it woke, or stand still."""
    for number in range(task.event.get("steps", STEPS)):
        await task.step(f"step{number}", produce)
    for _ in range(task.event.get("waits", 0)):
        await task.sleep(0.05)
    if "listen" in task.event:
        await task.next_event(timeout=task.event["listen"])
    if children := range(task.event.get("children", 0)):
        await asyncio.gather(*(task.delegate("bench", {"steps": 1, "n": n}) for n in children))
    if "busy" in task.event:
        await task.step("busy", stand_still, task.event["busy"])
        await task.step("after", produce)
        return float(task.event["busy"])
    if "sleep" not in task.event:
        return STEPS
    due = await task.step("clock", clock) + task.event["sleep"]
    await task.sleep(task.event["sleep"])
    return float(time.time() - due)


@tool(effect="write", business_key="arguments.order")
async def refund(order: str) -> bool:
    return True


async def ask_for_a_refund(task: Task) -> bool:
    return await task.call(refund, order=str(task.key))


def _app(tools: dict[str, Tool] | None = None, **agent: object) -> App:
    shared = {"topics": ["events"], "start": "earliest", "tools": list(tools or ())}
    return App(
        agents={"bench": Agent(**shared | agent)}, tools=tools or {}, allowed_hosts=["127.0.0.1"]
    )


def _model(path: str, **options: object) -> dict[str, object]:
    return {
        "name": "openai:bench",
        "base_url": f"{URL}/{path}",
        "context_tokens": 128_000,
    } | options


_STOCK = Tool(
    description="How many of an item are on the shelf.",
    effect="read",
    http=f"GET {URL}/stock/{{sku}}",
    parameters={"type": "object", "required": ["sku"], "properties": {"sku": {"type": "string"}}},
    contract={
        "schema": {"properties": {"qty": {"type": "integer"}}},
        "fields": {"qty": "/qty", "text": "/text"},
    },
)
_RESERVE = Tool(
    description="Put one of an item aside.",
    effect="write",
    approval="never",
    http=f"POST {URL}/reserve",
    parameters={"type": "object", "required": ["sku"], "properties": {"sku": {"type": "string"}}},
    contract={"fields": {"id": "/id"}},
)
_ENTRY = {"number": {"type": "integer"}, "date": {"type": "string"}, "note": {"type": "string"}}
_RECORD = {
    "id": {"type": "string"},
    "status": {"type": "string"},
    "total": {"type": "number"},
    "history": {"type": "array", "items": {"required": list(_ENTRY), "properties": _ENTRY}},
}
_CONTRACT = {"schema": {"properties": _RECORD}, "fields": {name: f"/{name}" for name in _RECORD}}
_DESK = {
    name: Tool(
        description=description,
        effect="read",
        http=f"GET {URL}/desk/{name}/{{id}}",
        parameters=desk.READ_PARAMETERS,
        contract=_CONTRACT,
    )
    for name, description in desk.READS.items()
} | {
    name: Tool(
        description=description,
        effect="write",
        approval="never",
        http=f"POST {URL}/desk/{name}",
        parameters=desk.WRITE_PARAMETERS,
        contract=_CONTRACT,
    )
    for name, description in desk.WRITES.items()
}
_ORDERS = Tool(
    effect="read",
    http=f"GET {URL}/orders",
    bind={"count": "event.count"},
    records={
        "items": "/items",
        "id": "/id",
        "total": "/total",
        "next": {"cursor": "/next", "parameter": "cursor"},
    },
    contract={"fields": {"id": "/id", "total": "/total", "paid": "/paid"}},
)

steps = _app(handler=handle, max_in_flight=IN_FLIGHT)
fifty = steps.model_copy(
    update={"agents": {f"bench{number or ''}": steps.agents["bench"] for number in range(50)}}
)
asking = _app({"refund": refund}, handler=ask_for_a_refund)
marked = _app(handler=handle, keep_journal_seconds=0.001)
agent = _app(
    {"stock": _STOCK},
    instructions="Answer the question.",
    model=_model("model"),
    max_in_flight=IN_FLIGHT,
)
support = _app(
    _DESK, instructions=desk.INSTRUCTIONS, model=_model("support"), max_in_flight=IN_FLIGHT
)
crowd = _app(
    {"stock": _STOCK, "reserve": _RESERVE},
    instructions="Reserve the item if it is in stock.",
    model=_model("patient"),
    max_in_flight=CROWD,
)
slow = _app(instructions="Answer the question.", model=_model("slow"), max_in_flight=1000)
ticks = _app(
    handler=handle,
    memory={"initial": {"seen": 0}, "each_event": {"seen": "memory.seen + 1"}, "filter": "false"},
)
audit = _app(
    {"orders": _ORDERS},
    instructions="Judge each order.",
    model=_model("auditor", context_tokens=4000),
    verdict_schema={"enum": ["fine", "overpaid", "underpaid"]},
)
