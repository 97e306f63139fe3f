"""Says where tasks stand: which step they reached, who owns them, and why they are not moving."""

import asyncio
import dataclasses
import itertools
from typing import Any

from stepline.agents.runner import EVENT, stored_event
from stepline.consumers.announcer import full_request
from stepline.schemas import clock, exact_json, task_ids
from stepline.schemas.errors import SteplineError
from stepline.schemas.events import Event
from stepline.state.entries import Entry, UnusableJournal
from stepline.state.journal import Journal
from stepline.state.redis_store import Index, RedisStore
from stepline.state.store import CANCEL, FORMAT_VERSION, UNFINISHED, StoredTask, Ticket, Whereabouts

_PAGE = 100
_QUEUED_EVENTS_SHOWN = 20

Report = dict[str, Any]


async def agents(store: RedisStore, only: str | None) -> list[str]:
    known = await store.agents()
    if only and only not in known:
        raise SteplineError(f"No agent '{only}' has run here. Known: {', '.join(known) or 'none'}.")
    return [only] if only else known


async def list_tasks(
    store: RedisStore, agent: str | None, status: str | None, limit: int
) -> list[Report]:
    """Unfinished tasks, then finished ones, each newest first."""
    indexes: list[Index] = ["open", "done"]
    if status:
        indexes = ["open"] if status in (*UNFINISHED, "stalled") else ["done"]
    agent_ids = await agents(store, agent)
    found: list[Report] = []
    for index in indexes:
        for start in itertools.count(0, max(limit, _PAGE)):
            pages = [
                await store.newest(name, index, start, max(limit, _PAGE)) for name in agent_ids
            ]
            candidates = [task_id for _, task_id in sorted(itertools.chain(*pages), reverse=True)]
            for at in range(0, len(candidates), _PAGE):
                batch = await asyncio.gather(
                    *(summary(store, t) for t in candidates[at : at + _PAGE])
                )
                found += [task for task in batch if task and status in (None, task["status"])]
                if len(found) >= limit:
                    return found[:limit]
            if not candidates:
                break
    return found


async def find(store: RedisStore, reference: str) -> list[str]:
    """The tasks that a task ID or an event ID names."""
    if task_ids.is_task_id(reference) and await store.read(reference, last_entry=0):
        return [reference]
    found = set()
    indexes: list[Index] = ["open", "done"]
    for agent_id, index in itertools.product(await store.agents(), indexes):
        async for task_id in store.scan(agent_id, index, task_ids.event_prefix(reference)):
            stored = await store.read(task_id, last_entry=0)
            if stored and stored.snapshot.event_id == reference:
                found.add(task_id)
    if not found:
        raise SteplineError(
            f"No task has the ID or event ID {reference!r}. An event gets its task when it "
            "starts, so it may still be on Kafka behind its key or behind busy slots; or it was "
            "filtered, is a dead letter, or is older than deduplicate_seconds."
        )
    return sorted(found)


async def summary(store: RedisStore, task_id: str) -> Report | None:
    stored = await store.read(task_id, last_entry=0)
    return _summarise(stored, await store.locate(task_id)) if stored else None


async def _read(store: RedisStore, task_id: str) -> StoredTask:
    stored = await store.read(task_ids.check(task_id))
    if stored is None:
        raise SteplineError(f"There is no task {task_id}. `stepline tasks list` shows them.")
    return stored


async def journal_of(store: RedisStore, task_id: str) -> tuple[Event, Journal]:
    """To read only: its ticket owns nothing."""
    stored = await _read(store, task_id)
    if not stored.entries:
        raise SteplineError("The task's journal has expired; see keep_journal_seconds.")
    journal = Journal(store, Ticket(task_id, "", "", 0), stored)
    try:
        journal.load()
        return stored_event(task_id, journal.get(EVENT)), journal
    except UnusableJournal as error:
        raise SteplineError(str(error)) from None


async def details(store: RedisStore, task_id: str) -> Report:
    stored = await _read(store, task_id)
    whereabouts = await store.locate(task_id)
    entries = [_readable(raw, index) for index, raw in enumerate(stored.entries)]
    last = entries[-1] if entries else None
    return _summarise(stored, whereabouts) | {
        "outcome": _outcome(last) if last and last.kind == "outcome" else None,
        "requests": await open_requests(store, stored, whereabouts),
        "journal": [dataclasses.asdict(e) | {"at": clock.to_text(e.at)} for e in entries],
    }


async def list_requests(store: RedisStore, agent: str | None) -> list[Report]:
    found = []
    for agent_id in await agents(store, agent):
        async for task_id in store.scan(agent_id, "asking"):
            if stored := await store.read(task_id, last_entry=0):
                found += await open_requests(store, stored, await store.locate(task_id))
    return sorted(found, key=lambda request: request["asked_at"])


async def open_requests(store: RedisStore, stored: StoredTask, where: Whereabouts) -> list[Report]:
    task_id = stored.snapshot.task_id
    asked = exact_json.loads(stored.snapshot.requests or "[]", max_depth=exact_json.ENVELOPE_DEPTH)
    asked = [request for request in asked if request["id"] not in stored.signals]
    if not asked or CANCEL in stored.signals:
        return []
    event = stored_event(task_id, _readable(stored.entries[0], 0))
    others = [other for other in where.key_queue if other != task_id]
    queued = []
    for other in others[-_QUEUED_EVENTS_SHOWN:]:
        if (task := await store.read(other, last_entry=0)) and task.entries:
            queued.append(stored_event(other, _readable(task.entries[0], 0)).data)
    behind = {"queued_count": len(others), "queued_events": queued}
    return [dict(full_request(task_ids.split(task_id)[0], event, item)) | behind for item in asked]


def _readable(raw: bytes, index: int) -> Entry:
    try:
        return Entry.decode(raw, index)
    except UnusableJournal as error:
        return Entry(f"/entry{index}", "unreadable", str(error), 0)


def _outcome(entry: Entry) -> Any:
    return exact_json.loads(entry.value["message"], max_depth=exact_json.ENVELOPE_DEPTH)


def _summarise(stored: StoredTask, where: Whereabouts) -> Report:
    snapshot = stored.snapshot
    status, why = _standing(stored, where)
    return {
        "task_id": snapshot.task_id,
        "agent": task_ids.split(snapshot.task_id)[0],
        "event_id": snapshot.event_id,
        "key": snapshot.key or None,
        "status": status,
        "generation": snapshot.generation,
        "step": snapshot.step.removeprefix("/") or None,
        "owner": snapshot.owner or None,
        "why": why or None,
        "takeovers": snapshot.takeovers,
        "usage": exact_json.loads(snapshot.usage or "{}"),
        "created_at": clock.to_text(snapshot.created),
        "updated_at": clock.to_text(snapshot.updated),
    }


def _standing(stored: StoredTask, where: Whereabouts) -> tuple[str, str]:
    snapshot = stored.snapshot
    status, reason = snapshot.status, snapshot.reason
    if snapshot.format > FORMAT_VERSION:
        return status, "a newer release of Stepline stored it, and only such a worker can run it"
    if CANCEL in stored.signals:
        reason = "it will be cancelled once a worker has seen its calls in flight end"
    if status == "queued" and where.key_queue:
        return status, f"behind task {where.key_queue[0]}, which has the same key"
    if status == "ready":
        return status, "it needs a running worker with a free slot"
    if status == "waiting" and where.wakes_at:
        return status, f"{reason} (wakes by {clock.to_text(where.wakes_at)})"
    if status == "running":
        if (where.lease_ends or 0) < where.now:
            reason = "its owner's lease has lapsed; a running worker will take it over"
        idle_ms = where.now - snapshot.updated
        if idle_ms > snapshot.stalls_after:
            return "stalled", f"no step for {idle_ms // 1000} s; {reason or 'its owner is alive'}"
    return status, reason
