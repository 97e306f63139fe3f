"""Says where tasks stand: which step they reached, who owns them, and why they are not moving."""

import asyncio
import contextlib
import itertools
import re
from typing import Any

from stepline.agents.stored_tasks import stored_event
from stepline.consumers.replays import generations
from stepline.schemas.errors import Erased, SteplineError, UnusableJournal
from stepline.schemas.support import clock, exact_json
from stepline.schemas.wire import Event, task_ids
from stepline.schemas.wire.records import bytes_from_json
from stepline.state.journal import Journal, codec
from stepline.state.journal.entries import (
    EVENT,
    Answered,
    Asked,
    Created,
    Delegated,
    Ended,
    Entry,
    Returned,
    TakenOver,
    Unreadable,
)
from stepline.state.redis.store import Location, RedisStore
from stepline.state.store import CANCEL, UNFINISHED, Claim, StoredTask
from stepline.state.vault import seals
from stepline.tools.questions import full_request

from . import overview
from .servers import Servers

_QUEUED_EVENTS_SHOWN = 20
_JOINED = re.compile(r"It joined the task (\S+)\.")

Report = dict[str, Any]


async def find(servers: Servers, reference: str) -> list[str]:
    """The tasks that a task ID or an event ID names."""
    if task_ids.is_task_id(reference) and await servers.store.read(reference, last_entry=0):
        return [reference]
    found = set()
    for agent_id in await servers.agents():
        for task_id in await servers.store.indexes(agent_id).beginning_with(
            task_ids.event_prefix(reference)
        ):
            stored = await servers.store.read_sealed(task_id, 0)
            # A marker has only the hash.
            if stored and stored.snapshot.event_id in (reference, ""):
                found.add(task_id)
    if not found:
        raise SteplineError(
            f"No task has the ID or event ID {reference!r}. An event gets its task when it "
            "starts, so it may still be on Kafka behind its key or behind busy slots; or it was "
            "filtered, is a dead letter, was erased, or is older than deduplicate_seconds. "
            "`stepline agents` says if work is held up. If this is a key, find its tasks with "
            "`stepline tasks list --search KEY`."
        )
    return sorted(found)


async def summary(servers: Servers, task_id: str, *, archived: bool = False) -> Report | None:
    """With `archived`, what has left Redis is read from Kafka."""
    store = servers.store
    stored = await (read(servers, task_id) if archived else store.glance(task_id))
    return _summarise(stored, await store.locate(task_id)) if stored else None


async def with_holds(servers: Servers, tasks: list[Report]) -> list[Report]:
    """Adds to unfinished tasks what stops their whole agent."""
    agents = {task["agent"] for task in tasks if task["status"] in (*UNFINISHED, "stalled")}
    if agents:
        await servers.store.bells.read()  # The clock says which workers are alive.
    holds = {agent_id: await overview.holds(servers, agent_id) for agent_id in agents}
    for task in tasks:
        is_unfinished = task["status"] in (*UNFINISHED, "stalled")
        task["held_up"] = holds[task["agent"]] if is_unfinished else []
        if task["held_up"] and task["status"] == "ready":
            task["why"] = " ".join(task["held_up"])
    return tasks


async def read(servers: Servers, task_id: str) -> StoredTask:
    """With its journal, from Kafka if that has left Redis."""
    stored = await servers.store.read(task_ids.check(task_id))
    if stored is None:
        raise SteplineError(f"There is no task {task_id}. `stepline tasks list` shows them.")
    if not stored.entries and stored.snapshot.archive:
        (facts,) = (await servers.agents(task_ids.split(task_id)[0])).values()
        try:
            await _unarchive(servers, facts["kafka"], stored)
        except Erased as error:
            stored.is_erased, stored.snapshot.reason = True, str(error)
    return stored


async def _unarchive(servers: Servers, topics: dict[str, str], stored: StoredTask) -> None:
    snapshot, reader = stored.snapshot, await servers.reader()
    if snapshot.status == "skipped":
        record = await reader.at(topics["skipped"], *map(int, snapshot.archive.split(":")))
        ending = exact_json.loads(record.value or b"") if record else None
    else:
        stored.entries = await generations.journal_of(
            reader, servers.store.vault, topics["journals"], snapshot.task_id, stored
        )
        ending = _outcome([_readable(raw, 0) for raw in stored.entries[-1:]])
    if ending:
        snapshot.event_id, snapshot.reason = ending["event_id"], ending["reason"] or ""
        snapshot.key = (bytes_from_json(ending["key"]) or b"").decode(errors="backslashreplace")
        snapshot.created = snapshot.updated = clock.from_text(ending["finished_at"])
        snapshot.usage = exact_json.dumps(ending.get("usage", {})).decode()
    if stored.entries:
        snapshot.created = _readable(stored.entries[0], 0).at
        snapshot.takeovers = sum(isinstance(_readable(raw, 0), TakenOver) for raw in stored.entries)


async def journal_of(servers: Servers, task_id: str) -> tuple[Event, Journal]:
    """To read only: its claim owns nothing."""
    stored, store = await read(servers, task_id), servers.store
    if stored.is_erased:
        raise Erased("The task's subject has been erased.")
    if not stored.entries:
        raise SteplineError(
            "The task has no journal: it was skipped, or Kafka's retention took it."
        )
    journal = Journal(store, Claim(task_id, "", "", 0), stored)
    try:
        journal.load()
        return stored_event(task_id, journal.get(EVENT)), journal
    except UnusableJournal as error:
        raise SteplineError(str(error)) from None


async def details(servers: Servers, task_id: str) -> Report:
    stored, location = await read(servers, task_id), await servers.store.locate(task_id)
    entries = [_readable(raw, index) for index, raw in enumerate(stored.entries)]
    trace_id = None
    with contextlib.suppress(UnusableJournal):
        trace_id = stored_event(task_id, entries[0] if entries else None).trace_id
    (task,) = await with_holds(servers, [_summarise(stored, location)])
    taken = {entry.parent for entry in entries if isinstance(entry, Answered)}
    asked = {entry.path for entry in entries if isinstance(entry, Asked)} - taken
    signals = {name: exact_json.loads(raw) for name, raw in stored.signals.items()}
    return task | {
        "is_erased": stored.is_erased,
        # What people have said, and no worker has acted on yet.
        "cancellation": signals.get(CANCEL),
        "decisions": [{"request": name} | signals[name] for name in asked & signals.keys()],
        "trace_id": trace_id,
        "agent_version": next((e.version for e in entries[:1] if isinstance(e, Created)), None),
        **await _relatives(servers, stored, entries),
        "outcome": _outcome(entries),
        "requests": await open_requests(servers.store, stored, location),
        "journal": list(map(_shown, entries)),
    }


def journal_in(entries: list[bytes]) -> list[Report]:
    return [_shown(_readable(raw, index)) for index, raw in enumerate(entries)]


def _shown(entry: Entry) -> Report:
    took = {"duration_ms": entry.duration_ms, "usage": entry.usage, "at": clock.to_text(entry.at)}
    return {"path": entry.path, "kind": entry.KIND, "value": codec.value_of(entry)} | took


async def _relatives(servers: Servers, stored: StoredTask, entries: list[Entry]) -> Report:
    first = entries[0] if entries and isinstance(entries[0], Created) else None
    asked = {entry.task_id: entry for entry in entries if isinstance(entry, Delegated)}
    ended = {entry.parent: entry.status for entry in entries if isinstance(entry, Returned)}

    async def child(entry: Delegated) -> Report:
        status = ended.get(entry.path)
        own = None if status else await summary(servers, entry.task_id)
        standing = {"status": own["status"], "why": own["why"]} if own else {"status": status}
        return {"task_id": entry.task_id, "agent": entry.agent, "why": None} | standing

    joined = _JOINED.fullmatch(stored.snapshot.reason) if not entries else None
    return {
        "parent_task_id": first.delegation["parent"] if first and first.delegation else None,
        "joined_task_id": joined and joined[1],
        "children": await asyncio.gather(*map(child, asked.values())),
    }


async def list_requests(servers: Servers, agent: str | None, limit: int | None) -> list[Report]:
    store, asking = servers.store, []
    for agent_id in await servers.agents(agent):
        asking += await store.indexes(agent_id).oldest("asking", limit or 0)

    async def of(task_id: str) -> list[Report]:
        stored = await store.read(task_id, last_entry=0)
        return await open_requests(store, stored, await store.locate(task_id)) if stored else []

    found = await asyncio.gather(*(of(task_id) for _, task_id in sorted(asking)[:limit]))
    return sorted(itertools.chain(*found), key=lambda request: request["asked_at"])


def requests_of(stored: StoredTask) -> list[Report]:
    task_id = stored.snapshot.task_id
    asked = exact_json.load_stored(stored.snapshot.requests or "[]")
    asked = [Asked(**request) for request in asked if request["id"] not in stored.signals]
    if not asked or stored.damage or CANCEL in stored.signals:
        return []
    event = stored_event(task_id, _readable(stored.entries[0], 0))
    return [dict(full_request(task_ids.split(task_id)[0], event, item)) for item in asked]


async def open_requests(store: RedisStore, stored: StoredTask, where: Location) -> list[Report]:
    task_id = stored.snapshot.task_id
    if not (requests := requests_of(stored)):
        return []
    others = [other for other in where.key_queue if other != task_id]
    queued = []
    for other in others[-_QUEUED_EVENTS_SHOWN:]:
        if (task := await store.read(other, last_entry=0)) and task.entries:
            queued.append(stored_event(other, _readable(task.entries[0], 0)).data)
    behind = {"queued_count": len(others), "queued_events": queued}
    return [request | behind for request in requests]


def _readable(raw: bytes, index: int) -> Entry:
    try:
        return codec.decode(raw, index)
    except UnusableJournal as error:
        return Unreadable(path=f"/entry{index}", value=str(error))


def _outcome(entries: list[Entry]) -> Report | None:
    return entries[-1].published if entries and isinstance(entries[-1], Ended) else None


def _summarise(stored: StoredTask, where: Location) -> Report:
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
        "created_at": clock.to_text(snapshot.created) if snapshot.created else None,
        "updated_at": clock.to_text(snapshot.updated) if snapshot.updated else None,
    }


def _standing(stored: StoredTask, where: Location) -> tuple[str, str]:
    snapshot = stored.snapshot
    status, reason = snapshot.status, snapshot.reason
    if snapshot.format > seals.FORMAT_VERSION:
        return status, "a newer release of Stepline stored it, and only such a worker can run it"
    if stored.is_erased and status in UNFINISHED:
        return (status, "its subject is being erased; if that was cut off, run `stepline erase`")
    if CANCEL in stored.signals:
        reason = "it will be cancelled once a worker has seen its calls in flight end"
    if status == "queued" and where.key_queue:
        return status, f"behind task {where.key_queue[0]}, which has the same key"
    if status == "ready":
        return status, "it needs a worker with a free slot; `stepline agents` shows any pause"
    if status == "waiting" and where.wakes_at:
        return status, f"{reason} (wakes by {clock.to_text(where.wakes_at)})"
    if status == "running":
        if (where.lease_ends or 0) < where.now:
            reason = "its owner's lease has lapsed; a running worker will take it over"
        idle_ms = where.now - snapshot.updated
        if idle_ms > snapshot.stalls_after:
            return "stalled", f"no step for {idle_ms // 1000} s; {reason or 'its owner is alive'}"
    return status, reason
