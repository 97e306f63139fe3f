"""A task's first step: is its event still worth handling, given those before and after it?

A task that is skipped also judges the key's next events, up to the first that is not skipped. So
a fast key does not need a turn in Redis for each of its events.
"""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from stepline.schemas.errors import Skipped, StepFailed
from stepline.schemas.support import clock, exact_json
from stepline.schemas.wire import Event
from stepline.schemas.wire.messages import Skip
from stepline.schemas.wire.records import bytes_to_json
from stepline.state.journal.entries import Entry, Json, Remembered
from stepline.state.store import NEWEST_FORMAT

from . import stored_tasks
from .program import Context

PATH = "/admission"
HasNewer = Callable[[], Awaitable[bool]]
# A cause and a reason.
Why = list[str] | None
_SUPERSEDED = ["superseded", "A later event of its key had arrived."]
_MOST_FOLLOWERS = 250


async def admit(context: Context, has_newer: HasNewer) -> None:
    """Raises Skipped. Otherwise the key's memory is loaded and updated."""
    agent, memory = context.agent, context.memory
    if not (agent.latest_only or agent.max_age_seconds or memory):
        return
    decided = await context.run.step(PATH, Remembered, lambda: _decide(context, has_newer))
    if decided.skip:
        raise Skipped(*decided.skip)
    context.peers.admitted(context.event)
    context.event.memory = decided.before or {}
    if memory:
        memory.data = decided.data or {}


async def _decide(context: Context, has_newer: HasNewer) -> Entry:
    run, memory, terms, event = context.run, context.memory, context.agent.memory, context.event
    # A task that began before a deploy added these settings is seen through.
    may_skip = not any(entry.root for entry in run.journal)
    earlier = [e.before for e in run.journal.before_replay if isinstance(e, Remembered)]
    is_child = event.delegation is not None
    is_first_run = may_skip and run.journal.generation == 1 and not is_child
    skip = _why_too_old(context, event) if is_first_run else None
    if is_first_run and not skip and context.agent.latest_only and await has_newer():
        skip = _SUPERSEDED
    entry, stored, data = Remembered(path=PATH), Json(), Json()
    if memory and terms:
        stored = await memory.stored()
        # A replay sees the memory that the event first met.
        met = next((data for data in earlier if data is not None), stored.get("data", {}))
        entry.before = terms.initial | met
        if is_child:  # It reads the memory. Only the key's own events are filtered and counted.
            entry.data = entry.before
            return await run.record(entry)
        try:
            skip, data = _apply_rules(context, event, entry.before, skip, may_skip=may_skip)
        except StepFailed as error:
            return await run.fail(PATH, error.cause, str(error))
    entry.skip, newest = skip, event
    if skip and is_first_run and run.journal.replay is None:
        newest, data = await _pass_over_followers(context, entry, data)
    return await (memory.record(entry, stored, data, newest) if memory else run.record(entry))


def _why_too_old(context: Context, event: Event) -> Why:
    age = (context.run.journal.now_ms() - event.record.timestamp) / 1000
    if context.agent.max_age_seconds and age > context.agent.max_age_seconds:
        return ["too_old", f"It was {age:.0f} s old when its turn came."]
    return None


def _apply_rules(
    context: Context, event: Event, before: Json, skip: Why, *, may_skip: bool = True
) -> tuple[Why, Json]:
    """Whether the event is skipped, and the memory after it. Raises StepFailed."""
    memory, terms = context.memory, context.agent.memory
    if not (memory and terms):
        return skip, before
    seen = event.variables
    if terms.filter and may_skip and not skip:
        wanted = memory.evaluate({"filter": terms.filter}, before, seen)["filter"]
        if not isinstance(wanted, bool):
            raise StepFailed("memory.filter must give true or false.", cause="memory_error")
        skip = None if wanted else ["filtered", "The memory's filter passed it over."]
    rules = terms.each_event if skip else terms.each_event | terms.each_task
    return skip, before | memory.evaluate(rules, before, seen)


async def _pass_over_followers(
    context: Context, entry: Remembered, data: Json
) -> tuple[Event, Json]:
    """Notes those that are skipped in the entry. Returns the last, and the memory after it."""
    claim, memory, terms = context.run.journal.claim, context.memory, context.agent.memory
    followers = await context.peers.followers(context.event, _MOST_FOLLOWERS)
    passed: list[tuple[Event, list[str]]] = []
    with contextlib.suppress(StepFailed):  # The event that is at fault fails in its own task.
        kept = memory.storable(data) if memory else data
        for number, later in enumerate(followers, 1):
            skip = _why_too_old(context, later)
            if context.agent.latest_only and not skip:
                if number == len(followers):  # Only its own task can tell whether it is the last.
                    break
                skip = _SUPERSEDED
            skip, after = _apply_rules(context, later, terms.initial | kept if terms else {}, skip)
            if not skip:
                break
            kept = memory.storable(after) if memory else after
            passed.append((later, skip))
    if not (passed and await context.peers.reserve(claim, [], [e.task_id for e, _ in passed])):
        return context.event, data
    now = clock.to_text(context.run.journal.now_ms())
    entry.passed = [_described(context.program.name, *each, now) for each in passed]
    entry.format = NEWEST_FORMAT
    return passed[-1][0], kept


def _described(agent: str, event: Event, why: list[str], now: str) -> dict[str, Any]:
    about = {"task_id": event.task_id, "generation": 1, "agent": agent, "event_id": event.id}
    about |= {"key": bytes_to_json(event.record.key), "position": event.record.position}
    about |= {"trace_id": event.trace_id, "cause": why[0], "reason": why[1], "finished_at": now}
    return {
        "task_id": event.task_id,
        "fingerprint": stored_tasks.fingerprint_of(event),
        "position": event.record.position,
        "message": exact_json.dumps_trusted(Skip.model_validate(about).model_dump()).decode(),
    }
