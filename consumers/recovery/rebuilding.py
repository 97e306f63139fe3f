"""Rebuilds an agent's part of Redis from its topics. It is safe to run again if it is cut off.

A journal reaches Kafka before each write is sent, so a task that has none there has not written.
"""

import asyncio
import contextlib
import dataclasses
from collections import Counter
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from aiokafka import TopicPartition

from stepline.agents import memory, stored_tasks
from stepline.agents.relatives import arrivals
from stepline.consumers import preflight
from stepline.consumers.replays import generations
from stepline.producers.kafka import Reader, archive, topics
from stepline.producers.kafka.archive import Piece
from stepline.schemas.definitions import App
from stepline.schemas.errors import (
    Altered,
    BadEvent,
    Damaged,
    Erased,
    JsonError,
    SteplineError,
    UnusableJournal,
)
from stepline.schemas.support import clock, exact_json, scratch
from stepline.schemas.wire import Event, Record, subjects
from stepline.schemas.wire.messages import FORMAT_VERSION
from stepline.state.journal import codec
from stepline.state.journal.entries import Ended, Entry, Intent, Joined, Replayed
from stepline.state.redis.leases import while_holding
from stepline.state.redis.store import Marker, RedisStore
from stepline.state.store import CANCEL
from stepline.state.vault import seals
from stepline.state.vault.vault import BELL
from stepline.tools.formats.decoding import DecodingIntake
from stepline.tools.writes import business_keys

from . import copies, history, keys, orders
from .history import History, PastEnding, Progress

_TABLES = (
    *history.TABLES,
    *copies.TABLES,
    "unfinished (task PRIMARY KEY, topic, partition, offset, key, generation, journal)",
)
_AT_ONCE = 1000
_MOST_TRIES = 3
# Looking for these is much quicker than decoding a journal.
_JOINED, _INTENT = (f'"kind":"{kind.KIND}"'.encode() for kind in (Joined, Intent))


async def is_lost(store: RedisStore, reader: Reader, app: App, name: str, who: str) -> bool:
    committed = await topics.group_offsets(reader.admin, app.kafka_names(name).group)
    watermarks = (at.metadata or "" for at in committed.values())
    return not await store.loss_detector(app.agent_id(name), who).is_intact(watermarks)


async def survey(
    store: RedisStore, reader: Reader, app: App, name: str, progress: Progress
) -> dict[str, int]:
    """What a rebuild would restore. The data keys come back at once, as this needs them."""
    await keys.restore(store, reader)
    with scratch.database(*_TABLES) as database:
        return await _Rebuild(store, reader, app, name, database, progress, writes=False).run()


async def rebuild(
    store: RedisStore,
    reader: Reader,
    app: App,
    name: str,
    who: str,
    progress: Progress = lambda *_: None,
    *,
    forced: bool = False,
) -> dict[str, int]:
    """One process rebuilds at a time. One that finds the work done returns no counts."""
    results: list[dict[str, int]] = []

    async def in_turn() -> None:
        await store.capacity.measure()
        names = [
            other
            for other in app.agents
            if (forced and other == name)
            or store.capacity.eviction
            or await is_lost(store, reader, app, other, who)
        ]
        counts = await _rebuild_all(store, reader, app, names, who, progress) if names else {}
        results.extend([] if counts is None else [counts])

    for _ in range(_MOST_TRIES):
        await while_holding(store, "rebuild", who, in_turn)
        if results:
            return results[0]
    raise SteplineError("Redis was lost again during each rebuild. Mend it, and run this again.")


async def _rebuild_all(
    store: RedisStore, reader: Reader, app: App, names: list[str], who: str, progress: Progress
) -> dict[str, int] | None:
    """Agents share business keys, so all that have lost data are rebuilt before any goes on."""
    counts = Counter[str]()
    detectors = [store.loss_detector(app.agent_id(name), who) for name in names]
    for name, detector in zip(names, detectors, strict=True):
        await detector.begin_recovery()
        await store.bells.ring(app.agent_id(name))
    if store.capacity.eviction:
        await store.capacity.forget_evictions()
    # A write that was cleared before this is on Kafka by then, or can no longer be sent.
    await asyncio.sleep(app.tool_execution.send_within_seconds + 0.5)
    await keys.restore(store, reader)
    await store.bells.ring(BELL)
    for name in names:
        with scratch.database(*_TABLES) as database:
            counts.update(await _Rebuild(store, reader, app, name, database, progress).run())
        await store.register_agent(app.agent_id(name), preflight.facts(app, name))
    is_whole = all([await detector.end_recovery() for detector in detectors])
    for name in names:
        await store.bells.ring(app.agent_id(name))
    return dict(counts) if is_whole else None


@dataclass
class _Rebuild:
    _store: RedisStore
    _reader: Reader
    _app: App
    _name: str
    _database: scratch.Database
    _progress: Progress
    writes: bool = True

    def __post_init__(self) -> None:
        app, name, self._sql = self._app, self._name, self._database.execute
        self._id, self._names = app.agent_id(name), app.kafka_names(name)
        self._version, self._intake = (
            app.agent_version(name),
            DecodingIntake(self._id, app.agents[name], self._store.vault),
        )
        self._vault = self._store.vault
        self._window_ms = int(app.agents[name].deduplicate_seconds * 1000)
        self._history = History(self._database, self._reader, self._names, self._progress)
        self._copies = copies.Copies(self._database, self._vault, self._note_refused)
        self._counts = Counter(finished=0, unfinished=0, memory_changes=0, unreadable=0)
        self._pause: orders.Order | None = None
        # By task and name.
        self._signals: dict[tuple[str, str], orders.Order] = {}

    async def run(self) -> dict[str, int]:
        await self._vault.seal_for(subjects.NOBODY)  # Raises Locked without the master key.
        await self._restore_memories()
        await self._history.read_endings()
        await self._read_journals()
        await self._add_signalled()
        await self._read_parked()
        await self._add_predecessors()
        if self.writes:
            await self._restore_endings()
            await self._restore_unfinished()
            await self._restore_orders()
        (unfinished,) = self._sql("SELECT count(*) FROM unfinished").fetchone()
        (finished,) = self._sql(
            "SELECT count(*) FROM endings WHERE task NOT IN (SELECT task FROM unfinished)"
        ).fetchone()
        is_paused = bool(self._pause and self._pause["paused"])
        cancellations = sum(name == CANCEL for _, name in self._signals)
        orders_found = {"cancellations": cancellations, "pauses": int(is_paused)}
        return {**self._counts, "finished": finished, "unfinished": unfinished, **orders_found}

    async def _restore_unfinished(self) -> None:
        # A task that has begun holds its key, whichever topic the others came from.
        order = "ORDER BY instr(journal, x'0a') = length(journal), topic, partition, offset"
        for task_id, generation, data in self._sql(
            f"SELECT task, generation, journal FROM unfinished {order}"
        ):
            entries = archive.decode(data)
            new = stored_tasks.new_task(
                stored_tasks.stored_event(task_id, codec.decode(entries[0], 0)), ""
            )
            await self._store.restore(task_id, new, entries, generation, overrule=True)

    async def _restore_orders(self) -> None:
        control = self._store.control(self._id)
        if self._pause and self._pause["at"] > (await control.flags()).get("paused_at", 0):
            await control.set_flags(
                {"paused": self._pause["paused"], "paused_at": self._pause["at"]}
            )
        for (task_id, name), order in self._signals.items():
            stored = await self._store.read(task_id, last_entry=0)
            if stored and stored.snapshot.generation == order["generation"]:
                await self._store.signal(task_id, name, exact_json.dumps(order["request"]))

    async def _read_order(self, record: Record) -> None:
        try:
            order = await self._opened(record, orders.VERSION)
        except Damaged:
            order = {}
        if order is None:
            return
        if not orders.is_whole(order):
            self._counts["unreadable"] += 1
        elif order["kind"] == "pause":
            self._pause = max(self._pause or order, order, key=itemgetter("at"))
        else:
            key = (order["task_id"], order["name"])
            self._signals[key] = max(self._signals.get(key, order), order, key=itemgetter("at"))

    async def _add_signalled(self) -> None:
        """A task that had left nothing on Kafka would otherwise be read again, without it."""
        for (task_id, name), order in list(self._signals.items()):
            row = self._sql("SELECT journal FROM unfinished WHERE task = ?", (task_id,)).fetchone()
            if row:
                # The same event can make a new task once the first has been forgotten.
                still_holds = codec.decode(archive.decode(row[0])[0], 0).at <= order["at"]
            elif still_holds := not self._has_ended(task_id, order["at"]):
                record = await self._reader.at(**order["position"])
                await self._note_unbegun(record, order["at"], task_id)
            if not still_holds:
                del self._signals[task_id, name]

    async def _restore_memories(self) -> None:
        async for batch in self._reader.scan(await self._reader.bounds([self._names.memory])):
            # Those that are sealed go back as they are.
            stored = ((r.key, _message(r, seals.FORMAT_VERSION)) for r in batch if r.value)
            writes = (memory.write_of(key, message) for key, message in stored if key)
            if self.writes:
                await asyncio.gather(
                    *(self._store.shared.restore_memory(self._id, w) for w in writes)
                )
            self._counts["memory_changes"] += len(batch)

    async def _read_journals(self) -> None:
        async for batch in self._reader.scan(await self._reader.bounds([self._names.journals])):
            for record in (record for record in batch if record.key == archive.ORDERS_KEY):
                await self._read_order(record)
            pieces = [record for record in batch if record.key != archive.ORDERS_KEY]
            async for copy in self._copies.finished_in(pieces):
                await self._take_journal(*copy)
            self._progress("journals", len(batch))
        for copy in self._copies.unfinished():
            ended = self._history.of(copy.task_id)
            # A worker that was frozen can send a piece after another has finished the task.
            if copy.data or not ended or ended.generation < copy.generation:
                await self._take_journal(*copy)

    def _note_refused(self, task_id: str, piece: Piece, place: str, why: Erased | Altered) -> None:
        self._counts["unreadable"] += isinstance(why, Altered)
        self._history.note_archive(task_id, piece, place)

    async def _take_journal(self, task_id: str, generation: int, data: bytes, place: str) -> None:
        raw = archive.decode(data)
        try:
            event = stored_tasks.stored_event(task_id, first := codec.decode(raw[0], 0))
            if await self._vault.covers(event.subject, event.record):
                return
            if self.writes and (b'"business_key":' in data or b'"kind":"memory"' in data):
                await self._restore_effects(event, [codec.decode(line, 1) for line in raw])
            if _JOINED in data:  # Events count as taken only if their task can be read whole.
                self._note_joined([codec.decode(line, 1) for line in raw])
            fingerprint = stored_tasks.fingerprint_of(event)
            # Within the window, an outcome cannot be that of a later task with the same ID.
            window = range(first.at, first.at + self._window_ms)
            about = (generation, window, place, fingerprint)
            if place and self._history.note_journal(task_id, *about):
                return
            last = codec.decode(raw[-1], -1)
        except Erased:
            return
        except (UnusableJournal, IndexError):
            self._counts["unreadable"] += 1
            return
        ended = self._history.of(task_id)
        if ended and ended.at < first.at:
            is_duplicate = first.at < ended.at + self._window_ms  # Its marker had been evicted.
            if is_duplicate and not place and _INTENT not in data:
                return
            ended = None
            self._history.forget(task_id)
        is_delivered = ended is not None and ended.generation >= generation
        is_old = last.at < clock.now_ms() - self._window_ms
        if place and isinstance(last, Ended) and (is_delivered or is_old):
            at = clock.from_text(last.outcome.finished_at)
            self._history.note(
                task_id,
                PastEnding(generation, last.status, at, event.record.key, b"", place, fingerprint),
            )
        elif not is_delivered:
            self._note_unfinished(event, generation, archive.encode(raw))

    def _note_joined(self, entries: list[Entry]) -> None:
        """The journal has them before `skipped` does. If that lacks one, their task adds it."""
        for entry in (e for e in arrivals.kept(entries) if not e.is_repeat):
            for event in map(stored_tasks.joined_event, entry.events):
                known = self._history.of(event.task_id)
                place = known.archive if known else ""
                fingerprint = stored_tasks.fingerprint_of(event)
                ending = PastEnding(
                    1, "skipped", entry.at, event.record.key, b"", place, fingerprint
                )
                self._history.note(event.task_id, ending)

    async def _restore_effects(self, event: Event, entries: list[Entry]) -> None:
        seal = await self._vault.seal_for(event.subject, event.record)
        await business_keys.restore(self._store, event.task_id, entries, seal)
        for stored in filter(None, map(memory.stored_in, entries)):
            await self._store.shared.restore_memory(
                self._id, memory.write_of(event.record.key or b"", stored), seal
            )

    def _note_unfinished(self, event: Event, generation: int, journal: bytes) -> None:
        self._sql(
            "INSERT INTO unfinished VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
            "generation = excluded.generation, journal = excluded.journal "
            "WHERE length(excluded.journal) > length(journal)",
            (event.task_id, *event.record.position.values(), event.queue_key, generation, journal),
        )

    def _is_unfinished(self, task_id: str) -> bool:
        return bool(self._sql("SELECT 1 FROM unfinished WHERE task = ?", (task_id,)).fetchone())

    def _has_ended(self, task_id: str, seen_at: int) -> bool:
        """An event that comes again after the window makes a new task under the same ID."""
        ended = self._history.of(task_id)
        return ended is not None and ended.at + self._window_ms > seen_at

    async def _note_unbegun(
        self, record: Record | None, parked_at: int, only: str | None = None
    ) -> None:
        """`only` is the task that is meant. A child has its parent's position."""
        try:
            event = await self._intake.load(record) if record else None
        except BadEvent:
            event = None
        if event is None or self._has_ended(event.task_id, parked_at):
            return
        if await self._vault.covers(event.subject, event.record):
            return
        if self._is_unfinished(event.task_id) or only not in (None, event.task_id):
            return
        entries = [stored_tasks.new_task(event, self._version).first_entry]
        # Retention may have taken what it did since, or left only the end of its journal.
        if self._copies.has_pieces(event.task_id) or parked_at < clock.now_ms() - self._window_ms:
            entries.append(
                generations.opening(
                    Replayed(id="rebuild", history_known=False, send_writes=False), 1
                )
            )
        self._note_unfinished(event, 1, archive.encode(entries))

    async def _opened(self, record: Record, newest: int = FORMAT_VERSION) -> dict[str, Any] | None:
        """None if it has been erased or altered."""
        _message(record, seals.FORMAT_VERSION)
        try:
            value = await self._vault.open_message(record.value or b"")
        except (Erased, Altered) as error:
            self._counts["unreadable"] += isinstance(error, Altered)
            return None
        return _message(dataclasses.replace(record, value=value), newest)

    async def _read_parked(self) -> None:
        async for batch in self._reader.scan(await self._reader.bounds([self._names.parked])):
            for record in batch:
                at, task_id = record.timestamp, _message(record, seals.FORMAT_VERSION)["task_id"]
                if not self._has_ended(task_id, at) and (notice := await self._opened(record)):
                    copy = notice["record"]
                    found = Record.from_json(copy) if copy else None
                    await self._note_unbegun(
                        found or await self._reader.at(**notice["position"]), at
                    )
            self._progress("parked events", len(batch))

    async def _add_predecessors(self) -> None:
        """An event that workers have yet to read again must not be overtaken by a restored one."""
        committed = await topics.group_offsets(self._reader.admin, self._names.group)
        bounds, ranges = await self._reader.bounds({tp.topic for tp in committed}), {}
        self._sql("CREATE INDEX by_key ON unfinished (key)")
        for *place, last in self._sql(
            "SELECT topic, partition, max(offset) FROM unfinished GROUP BY 1, 2"
        ):
            if (tp := TopicPartition(*place)) in committed and tp in bounds:
                ranges[tp] = range(
                    max(committed[tp].offset, bounds[tp].start), min(last, bounds[tp].stop)
                )
        later = (
            "SELECT 1 FROM unfinished WHERE key = ? AND topic = ? AND partition = ? AND offset > ?"
        )
        async for batch in self._reader.scan(ranges, skip_damaged=True):
            for record in batch:
                decoded = record
                with contextlib.suppress(BadEvent):
                    decoded = await self._intake.decoded(record)
                if self._sql(later, (decoded.key, *record.position.values())).fetchone():
                    await self._note_unbegun(decoded, clock.now_ms())

    async def _restore_endings(self) -> None:
        rows = self._sql(
            "SELECT task, key, fingerprint, status, generation, archive, at FROM endings "
            "WHERE task NOT IN (SELECT task FROM unfinished)"
        )
        while batch := rows.fetchmany(_AT_ONCE):
            await self._store.mark_ended(map(Marker._make, batch), self._window_ms)
            self._progress("finished tasks", len(batch))


def _message(record: Record, newest: int = FORMAT_VERSION) -> dict[str, Any]:
    message = None
    with contextlib.suppress(JsonError):
        message = exact_json.load_stored(record.value or b"")
    if not (isinstance(message, dict) and isinstance(message.get("version"), int)):
        raise Damaged(
            f"The record at {record.topic}:{record.partition}:{record.offset} is damaged, or "
            "Stepline did not write it."
        )
    if message["version"] > newest:
        raise SteplineError(
            f"{record.topic} has format {message['version']}. Run a newer Stepline."
        )
    return dict(message)
