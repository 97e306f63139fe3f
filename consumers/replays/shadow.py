"""Runs today's definition on a past event, in memory, and says what came out differently."""

import asyncio
from collections import Counter
from typing import Any

from stepline.agents import spending
from stepline.agents.driver import Driver, Left
from stepline.agents.program import Program
from stepline.schemas.errors import UnusableJournal
from stepline.schemas.support import exact_json
from stepline.schemas.support.logs import SILENT
from stepline.schemas.wire import Event
from stepline.state.journal import codec
from stepline.state.journal.entries import AboutModel, Ended, Entry, Replayed
from stepline.state.memory_store import MemoryStore
from stepline.state.redis.store import RedisStore
from stepline.state.store import Snapshot, StoredTask
from stepline.tools.recording import Recording, calls_in, in_order

from . import generations

Json = dict[str, Any]
_COMPARED = ("status", "output", "verdicts", "calls")


class _Driver(Driver):
    called_back: asyncio.Future[None]

    def call_back(self, task_id: str) -> None:
        if not self.called_back.done():
            self.called_back.set_result(None)


async def compare(
    program: Program, store: RedisStore, replay_id: str, event: Event, entries: list[bytes]
) -> tuple[Counter[str], Json | None]:
    """What to add to the replay's counts, and the change if there is one."""
    try:
        past = [codec.decode(raw, index) for index, raw in enumerate(entries)]
        if not isinstance(past[-1], Ended):
            return Counter(unfinished=1), None
        recording = Recording(past)
        seed = [*entries, generations.opening(Replayed(id=replay_id, version=program.version), 0)]
        present = await _run(program, store, event, seed, recording)
    except UnusableJournal:
        return Counter(unreadable_journal=1), None
    await store.add_costs(event.task_id, spending.rows(event, _model_calls(present), tasks=0))
    starts = [index for index, entry in enumerate(past) if isinstance(entry, Replayed)]
    sides = {"before": past[max(starts, default=0) :], "after": present}
    views = {side: _view(own) for side, own in sides.items()}
    differs = [
        name
        for name in _COMPARED
        if exact_json.digest(views["before"][name]) != exact_json.digest(views["after"][name])
    ]
    counts = Counter(["changed" if differs or recording.unrecorded else "unchanged"])
    counts[f"version tasks {past[-1].published.get('agent_version')}"] = 1
    for side, own in sides.items():
        for entry in _model_calls(own):
            counts.update({f"{side} {n} {entry.model}": v for n, v in (entry.usage or {}).items()})
    about = {"task_id": event.task_id, "event_id": event.id, "differs": differs}
    return counts, about | views | {"unrecorded": recording.unrecorded} if counts[
        "changed"
    ] else None


async def _run(
    program: Program, real: RedisStore, event: Event, seed: list[bytes], recording: Recording
) -> list[Entry]:
    task = StoredTask(Snapshot(event.task_id, generation=2), list(seed))
    store = MemoryStore(task, real.meters)  # The model's quotas hold for a shadow run too.
    driver = _Driver(program, store, "shadow", SILENT)
    driver.recording = recording
    while (left := await driver.drive(event.task_id)) is not Left.FINISHED:
        if left is Left.STOPPED:
            raise UnusableJournal
        driver.called_back = called_back = asyncio.get_running_loop().create_future()
        await asyncio.wait([called_back], timeout=max(store.wake.after_ms or 0, 10) / 1000)
    return list(map(codec.decode, task.entries[len(seed) :]))


def _model_calls(entries: list[Entry]) -> list[AboutModel]:
    return [entry for entry in entries if isinstance(entry, AboutModel) and entry.usage]


def _view(entries: list[Entry]) -> Json:
    outcome = entries[-1].published if isinstance(entries[-1], Ended) else {}
    calls = in_order(calls_in(entries))
    return {
        name: outcome.get(name) for name in ("status", "output", "reason", "verdicts", "usage")
    } | {"calls": calls}
