"""A task's first step: is its event still worth handling, given those before and after it?"""

from collections.abc import Awaitable, Callable
from typing import Any

from stepline.schemas.errors import Skipped, StepFailed
from stepline.state.journal.entries import Entry, Remembered

from .program import Context

PATH = "/admission"
HasNewer = Callable[[], Awaitable[bool]]


async def admit(context: Context, has_newer: HasNewer) -> None:
    """Raises Skipped. Otherwise the key's memory is loaded and updated."""
    agent, memory = context.agent, context.memory
    if not (agent.latest_only or agent.max_age_seconds or memory):
        return
    decided = await context.run.step(PATH, Remembered, lambda: _decide(context, has_newer))
    if decided.skip:
        raise Skipped(*decided.skip)
    context.event.memory = decided.before or {}
    if memory:
        memory.data = decided.data or {}


async def _decide(context: Context, has_newer: HasNewer) -> Entry:
    run, memory, terms = context.run, context.memory, context.agent.memory
    # A task that began before a deploy added these settings is seen through.
    may_skip = not any(entry.root for entry in run.journal)
    earlier = [e.before for e in run.journal.before_replay if isinstance(e, Remembered)]
    is_child = context.event.delegation is not None
    is_first_run = may_skip and run.journal.generation == 1 and not is_child
    skip = await _why_outdated(context, has_newer) if is_first_run else None
    if not (memory and terms):
        return await run.record(Remembered(path=PATH, skip=skip))
    stored = await memory.stored()
    # A replay sees the memory that the event first met.
    met = next((data for data in earlier if data is not None), stored.get("data", {}))
    before: dict[str, Any] = terms.initial | met
    if is_child:  # It reads the memory. Only the key's own events are filtered and counted.
        return await run.record(Remembered(path=PATH, before=before, data=before))
    try:
        if terms.filter and may_skip and not skip:
            wanted = memory.evaluate({"filter": terms.filter}, before)["filter"]
            if not isinstance(wanted, bool):
                raise StepFailed("memory.filter must give true or false.", cause="memory_error")
            skip = None if wanted else ["filtered", "The memory's filter passed it over."]
        changes = memory.evaluate(terms.each_event | ({} if skip else terms.each_task), before)
    except StepFailed as error:
        return await run.fail(PATH, error.cause, str(error))
    return await memory.record(
        Remembered(path=PATH, before=before, skip=skip), stored, before | changes
    )


async def _why_outdated(context: Context, has_newer: HasNewer) -> list[str] | None:
    agent = context.agent
    age = (context.run.journal.now_ms() - context.event.record.timestamp) / 1000
    if agent.max_age_seconds and age > agent.max_age_seconds:
        return ["too_old", f"It was {age:.0f} s old when its turn came."]
    if agent.latest_only and await has_newer():
        return ["superseded", "A later event of its key had arrived."]
    return None
