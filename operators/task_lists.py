"""Lists tasks a page at a time. Each has a `cursor`, after which the next page begins."""

import asyncio
import contextlib
import itertools
import re
from collections.abc import AsyncIterator
from typing import get_args

from stepline.schemas.errors import SteplineError
from stepline.schemas.wire.messages import Status
from stepline.state.redis.indexes import Indexes
from stepline.state.store import UNFINISHED

from . import reports
from .reports import Report
from .servers import Servers

_STATUSES = (*UNFINISHED, "stalled", *get_args(Status))
_MOST_MATCHES = 1000
_INDEXES: dict[str | None, list[str]] = {None: ["open", "done"], "completed": ["done"]}
_INDEXES |= {status: ["open"] for status in ("queued", "ready", "waiting")}
_INDEXES |= {status: ["running"] for status in ("running", "stalled")}
_CURSOR = re.compile(r"(\d) (\d{1,15}) (\S+)")
_ARCHIVE_SECONDS = 5

# The time under which an index has a task, and the task's ID.
Place = tuple[int, str]
_START: Place = (10**15, "")


async def list_tasks(
    servers: Servers, agent: str | None, status: str | None, limit: int, after: str = ""
) -> list[Report]:
    """Unfinished tasks, then finished ones, each newest first."""
    if status not in (None, *_STATUSES):
        raise SteplineError(f"There is no status '{status}'. Choose from: {', '.join(_STATUSES)}.")
    if not (cursor := _CURSOR.fullmatch(after)) and after:
        raise SteplineError("`after` takes the cursor of a task in the list.")
    agents = [servers.store.indexes(agent_id) for agent_id in await servers.agents(agent)]
    first, place = (int(cursor[1]), (int(cursor[2]), cursor[3])) if cursor else (0, _START)
    found: list[Report] = []
    for number, index in list(enumerate(_INDEXES.get(status, [f"done:{status}"])))[first:]:
        async for places in _pages(agents, index, place if number == first else _START, limit):
            tasks = await asyncio.gather(*(reports.summary(servers, t) for _, t in places))
            found += (
                task | {"cursor": f"{number} {at} {task_id}"}
                for task, (at, task_id) in zip(tasks, places, strict=True)
                if task and status in (None, task["status"])
            )
            if len(found) >= limit:
                return await reports.with_holds(servers, found[:limit])
    return await reports.with_holds(servers, found)


async def _pages(
    agents: list[Indexes], index: str, place: Place, size: int
) -> AsyncIterator[list[Place]]:
    while True:
        if index == "running":
            parts = [[(0, task_id) for task_id in await agent.running()] for agent in agents]
        else:
            parts = [await agent.up_to(index, place[0], size) for agent in agents]
        later = sorted((p for p in itertools.chain(*parts) if p < place), reverse=True)[:size]
        if not later:
            return
        yield later
        place = later[-1]


async def search(
    servers: Servers,
    text: str,
    limit: int,
    *,
    agent: str | None = None,
    status: str | None = None,
    after: str = "",
) -> list[Report]:
    """By task ID, event ID, key or trace ID. Those that Redis still holds whole come first."""
    ids: list[str] = []
    agents = await servers.agents(agent)
    # A pasted ID often has a space at an end, but a key may really have one.
    for spelling in dict.fromkeys([text, text.strip()]):
        with contextlib.suppress(SteplineError):
            ids += await reports.find(servers, spelling)
        for indexes in map(servers.store.indexes, agents):
            ids += await indexes.with_key(spelling.encode(errors="replace"))
            is_trace = re.fullmatch(r"[0-9a-f]{32}", spelling)
            ids += await indexes.in_trace(spelling) if is_trace else []
    found = (reports.summary(servers, t) for t in list(dict.fromkeys(ids))[:_MOST_MATCHES])
    tasks = [
        task | {"cursor": f"{task['updated_at'] or 0} {task['task_id']}"}
        for task in await asyncio.gather(*found)
        if task and task["agent"] in agents and status in (None, task["status"])
    ]
    tasks.sort(key=lambda task: task["cursor"], reverse=True)
    page = [task for task in tasks if not after or task["cursor"] < after][:limit]
    # Redis keeps only the status of an older task. If Kafka is slow, that will have to do.
    with contextlib.suppress(SteplineError, TimeoutError):
        async with asyncio.timeout(_ARCHIVE_SECONDS):
            for task in (task for task in page if not task["updated_at"]):
                task |= await reports.summary(servers, task["task_id"], archived=True) or {}
    return await reports.with_holds(servers, page)
