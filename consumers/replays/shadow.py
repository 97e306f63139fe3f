"""Runs today's definition on a past event, in memory, and says what came out differently."""

import asyncio
from collections import Counter
from typing import Any

import structlog

from stepline.agents import runner, spending, stored_tasks
from stepline.agents.program import Program
from stepline.consumers.replays import generations
from stepline.schemas.errors import Suspended, UnusableJournal
from stepline.schemas.support import clock, exact_json
from stepline.schemas.wire.events import Event
from stepline.state.journal.entries import Entry
from stepline.state.journal.journal import Journal
from stepline.state.memory_store import MemoryStore
from stepline.state.redis.store import RedisStore
from stepline.state.runs.run import Run
from stepline.state.store import Claim, StoredTask, Wake
from stepline.tools.recording import Recording, calls_in

Json = dict[str, Any]
_COMPARED = ("status", "output", "verdicts", "calls")


async def compare(
    program: Program, store: RedisStore, replay_id: str, event: Event, entries: list[bytes]
) -> tuple[Counter[str], Json | None]:
    """What to add to the replay's counts, and the change if there is one."""
    try:
        past = [Entry.decode(raw, index) for index, raw in enumerate(entries)]
        if past[-1].kind != "outcome":
            return Counter(unfinished=1), None
        recording = Recording(past)
        terms = {"id": replay_id, "version": program.version}
        seed = [*entries, generations.opening("replay", 0, terms)]
        present = await _run(program, store, event, seed, recording)
    except UnusableJournal:
        return Counter(unreadable_journal=1), None
    await store.add_costs(event.task_id, spending.rows(event, _model_calls(present), tasks=0))
    starts = [index for index, entry in enumerate(past) if entry.kind == "replay"]
    sides = {"before": past[max(starts, default=0) :], "after": present}
    views = {side: _view(own) for side, own in sides.items()}
    differs = [
        name
        for name in _COMPARED
        if exact_json.digest(views["before"][name]) != exact_json.digest(views["after"][name])
    ]
    counts = Counter(["changed" if differs or recording.unrecorded else "unchanged"])
    for side, own in sides.items():
        for entry in _model_calls(own):
            counts.update(
                {f"{side} {n} {entry.value['model']}": v for n, v in (entry.usage or {}).items()}
            )
    about = {"task_id": event.task_id, "event_id": event.id, "differs": differs}
    return counts, about | views | {"unrecorded": recording.unrecorded} if counts[
        "changed"
    ] else None


async def _run(
    program: Program, real: RedisStore, event: Event, seed: list[bytes], recording: Recording
) -> list[Entry]:
    store = MemoryStore()
    store.meters = real.meters  # The model's quotas hold for a shadow run too.
    claim = Claim(event.task_id, "shadow", "", lease_ms=1)
    new = stored_tasks.new_task(event, program.version)
    new.first_entry = seed[0]
    await store.claim(claim, 0, new)
    for index, raw in enumerate(seed):
        await store.append(claim, index, raw, "", "")
    while True:
        stored = await store.claim(claim, 0)
        assert isinstance(stored, StoredTask), "nothing else can hold it"
        stored.snapshot.generation = 2
        journal = Journal(store, claim, stored)
        journal.load()
        run = Run(journal, structlog.wrap_logger(structlog.ReturnLogger()))
        try:
            await runner.Runner(program, run, event, shadow=recording).to_outcome()
            return journal.history[len(seed) :]
        except Suspended:
            wakes_at = min((wait.until for wait in run.waits if wait.until), default=0)
            await asyncio.sleep(max(wakes_at - clock.now_ms(), 10) / 1000)
            await store.release(claim, Wake(0, "", 0))


def _model_calls(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.usage and "model" in entry.value]


def _view(entries: list[Entry]) -> Json:
    outcome = stored_tasks.message_in(entries[-1])
    # By round, since parallel calls end in any order. A call that was retried counts once.
    ended = {entry.path: entry.value for entry in calls_in(entries)}.values()
    ordered = sorted(
        ended, key=lambda c: (c["round"], exact_json.digest(c["tool"], c["arguments"]))
    )
    calls = [{"tool": call["tool"], "arguments": call["arguments"]} for call in ordered]
    return {
        name: outcome.get(name) for name in ("status", "output", "reason", "verdicts", "usage")
    } | {"calls": calls}
