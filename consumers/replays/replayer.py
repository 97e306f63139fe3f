"""Feeds an agent's replays to its workers, a batch at a time. One worker does this at a time."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from stepline.agents import stored_tasks
from stepline.agents.program import Program
from stepline.consumers.process import Process
from stepline.consumers.pulse import UNASKED_SECONDS
from stepline.schemas.errors import (
    Altered,
    BadEvent,
    Damaged,
    Erased,
    SteplineError,
    UnusableJournal,
)
from stepline.schemas.support import clock, exact_json, log, stack
from stepline.schemas.wire import Event, Record
from stepline.state.journal import codec
from stepline.state.journal.entries import Replayed
from stepline.state.redis.connection import FAULTS
from stepline.state.redis.control import REPLAY_KEPT_MS
from stepline.state.redis.holdings import Kind
from stepline.state.redis.leases import while_holding
from stepline.state.store import UNFINISHED

from . import generations, shadow

Json = dict[str, Any]
# What to add to the replay's counts, and the task that ran or the change that a shadow run found.
Result = tuple[Counter[str], Json | None]
_LARGEST_BATCH = 100
_IDLE_SECONDS = 0.5
_POLL_SECONDS = 0.05
_ANNOUNCE_EVERY_SECONDS = 3


class _NotRun(Exception):
    """The item makes no task. The message is what it is counted as."""


class Replayer:
    def __init__(
        self,
        program: Program,
        process: Process,
        is_paused: Callable[[], bool],
        *,
        only_shadow: bool = False,
    ) -> None:
        self._lines = [program.version] if only_shadow else ["", program.version]
        self._only_shadow = only_shadow
        self._prices = {model.name: model.price_facts for model in program.agent.models}
        self._program = program
        self._worker, self._store, self._reader = process.name, process.store, process.reader
        self._is_paused = is_paused
        self._control = process.store.control(program.id)
        self._next_start = 0.0
        self._pulse = process.pulse

    async def run(self) -> None:
        await asyncio.gather(*map(self._serve, self._lines), self._announce())

    async def _announce(self) -> None:
        """Lets a console offer this version. Other workers do that in their status."""
        program = self._program
        status = {"version": program.version, "models": self._prices}
        while self._only_shadow:
            with contextlib.suppress(SteplineError, *FAULTS):
                await self._control.report_status(self._worker, status, "shadows")
            await asyncio.sleep(_ANNOUNCE_EVERY_SECONDS)

    async def _serve(self, line: str) -> None:
        lease = f"replay:{self._program.id}:{line}"
        bell = self._pulse.listen(self._program.id)
        while True:
            has_work = True
            try:
                has_work = bool(await self._control.next_replay(line))
                if has_work and not self._is_paused():
                    await while_holding(self._store, lease, self._worker, lambda: self._work(line))
            except Exception as error:
                problem = str(error) if isinstance(error, SteplineError) else stack(error)
                log.error("cannot replay", agent=self._program.name, reason=problem)
            await bell.rest(_IDLE_SECONDS, _IDLE_SECONDS if has_work else UNASKED_SECONDS)

    async def _work(self, line: str) -> None:
        await self._store.add_prices(self._program.id, self._prices)
        while not self._is_paused() and (replay := await self._control.next_replay(line)):
            size = int(
                min(max(replay["rate"], 1), _LARGEST_BATCH, self._program.agent.max_in_flight)
            )
            items = await self._control.replay_list("items", replay["id"], replay["done"], size)
            if not items:
                return await self._control.cancel_replay(replay["id"], "the expiry of its plan")
            results: list[asyncio.Task[Result]] = []
            counts = Counter[str](replay["counts"])
            async with asyncio.TaskGroup() as group:
                for item in items:
                    await self._pace(replay["rate"])
                    try:
                        # In turn, since this is where a key's tasks get their order.
                        event, entries = await self._begin(replay, item)
                        results.append(group.create_task(self._end(replay, event, entries)))
                    except _NotRun as why:
                        counts[str(why)] += 1
                    except Damaged:
                        counts["damaged"] += 1
                    except Erased:
                        counts["erased"] += 1
                    except (UnusableJournal, Altered):
                        counts["unreadable_journal"] += 1
            for task in results:
                counts.update(task.result()[0])
            changes = [change for task in results if (change := task.result()[1])]
            await self._control.advance_replay(replay, len(items), counts, changes)

    async def _pace(self, rate: float) -> None:
        now = time.monotonic()
        self._next_start = max(self._next_start + 1 / rate, now - 0.1)
        await asyncio.sleep(self._next_start - now)

    async def _begin(self, replay: Json, item: Json) -> tuple[Event, list[bytes]]:
        task_id, mode = item.get("task_id"), replay["mode"]
        stored = await self._store.read(task_id) if task_id else None
        entries, generation = [], 0
        if task_id and mode in ("rerun", "shadow"):
            pointer = item.get("archive", "")
            entries = await generations.journal_of(
                self._reader,
                self._store.vault,
                self._program.names.journals,
                task_id,
                stored,
                pointer,
            )
            generation = max(item["generation"], stored.snapshot.generation if stored else 0)
        if task_id and entries:
            event = stored_tasks.stored_event(task_id, codec.decode(entries[0], 0))
        elif mode == "shadow":
            raise _NotRun("no_journal")
        else:
            event = await self._event_of(item)
        if await self._store.vault.covers(event.subject, event.record):
            raise Erased
        # The batch may have begun before, on a worker that has since gone.
        marks = (codec.decode(raw, 0) for raw in entries if replay["id"].encode() in raw)
        if mode == "shadow" or any(isinstance(mark, Replayed) for mark in marks):
            return event, entries
        if mode == "rerun" and stored and stored.snapshot.status in UNFINISHED:
            raise _NotRun("unfinished")
        age_ms = clock.now_ms() - event.record.timestamp
        is_young = age_ms < self._program.agent.deduplicate_seconds * 1000
        is_known = bool(entries) or (item["never_ran"] and is_young)
        opening = Replayed(
            id=replay["id"],
            by=replay["by"],
            version=self._program.version,
            history_known=is_known,
            send_writes=replay["send_writes"] or (is_known and mode != "rerun"),
        )
        await generations.queue(
            self._store, event, self._program.version, generation + 1, entries, opening
        )
        if "letter" in item:
            await self._control.note_redriven(item["letter"])
        return event, entries

    async def _event_of(self, item: Json) -> Event:
        record = await self._reader.at(*item["at"])
        if record and "letter" in item:
            letter = exact_json.loads(await self._store.vault.open_message(record.value or b""))
            copy, position = letter["record"], letter["position"]
            record = Record.from_json(copy) if copy else await self._reader.at(**position)
        if record is None:
            raise _NotRun("deleted_by_retention")
        try:
            event = await self._program.intake.load(record)
        except BadEvent:
            raise _NotRun("still_bad") from None
        if event is None:
            raise _NotRun("filtered")
        return event

    async def _end(self, replay: Json, event: Event, entries: list[bytes]) -> Result:
        if replay["mode"] == "shadow":
            counts, change = await shadow.compare(
                self._program, self._store, replay["id"], event, entries
            )
            return counts, change and await self._sealed(replay["id"], event, change)
        pause = _POLL_SECONDS
        while (status := await self._status(event.task_id)) in ("ready", "running", "queued"):
            if not (state := await self._control.replay(replay["id"])) or state["cancelled_by"]:
                return Counter(unfinished=1), None
            await asyncio.sleep(pause := min(2 * pause, 1))
        return Counter([status]), {"task_id": event.task_id, "event_id": event.id}

    async def _sealed(self, replay_id: str, event: Event, change: Json) -> Json | None:
        try:
            seal = await self._store.vault.seal_for(event.subject, event.record)
        except Erased:
            return None
        await self._store.holdings.note(
            event.task_id, seal.label, Kind.CHANGES, replay_id, REPLAY_KEPT_MS
        )
        sealed = seal.close_message(exact_json.dumps(change))
        return dict(exact_json.load_stored(sealed)) | {"subject": seal.label}

    async def _status(self, task_id: str) -> str:
        """A task behind one that waits counts as waiting."""
        stored = await self._store.read_sealed(task_id, 0)
        if stored and stored.snapshot.status == "queued":
            for head in (await self._store.locate(task_id)).key_queue[:1]:
                if head != task_id and await self._status(head) == "waiting":
                    return "waiting"
        return stored.snapshot.status if stored else "forgotten"
