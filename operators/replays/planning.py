"""Works out what a replay would do to each event, before any of it is done."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import orjson
from aiokafka import TopicPartition

from stepline.consumers import preflight
from stepline.consumers.group import rewinds
from stepline.consumers.recovery import history, rebuilding
from stepline.consumers.recovery.history import History, PastEnding, Progress
from stepline.operators import overview, prices
from stepline.operators.servers import Servers
from stepline.producers.kafka import Reader, topics
from stepline.producers.kafka.reader import Ranges
from stepline.schemas import settings
from stepline.schemas.definitions import App
from stepline.schemas.errors import BadEvent, Damaged, SteplineError
from stepline.schemas.support import clock, scratch
from stepline.schemas.wire import Event, Record
from stepline.state.store import UNFINISHED, StoredTask
from stepline.tools.formats.decoding import DecodingIntake

from . import launching, selection
from .selection import Selection

# By kind of event: what happens to it. The kinds that run come first.
FATES = {
    "no_outcome": "run",
    "history_unknown": "run; too old to tell what was done, so each write needs approval",
    "finished_before": "run again as a new generation",
    "compared": "run in memory on the recorded replies, and compared",
    "finished": "left alone",
    "unfinished": "left to the workers, which go on with it",
    "not_read_yet": "left to the workers",
    "skipped": "left alone",
    "no_journal": "left out; there is nothing to compare with",
    "duplicate": "counted once",
    "filtered": "left out by the agent's filter",
    "erased": "left out; its subject has been erased",
    "bad": "left out; see `stepline dead-letters`",
    "not_selected": "left out by --key or --status",
}
_RUN = ("no_outcome", "history_unknown", "finished_before", "compared")
# An outcome may bear an earlier time than its event, if the clocks differ.
_SKEW_MS = 3_600_000


@contextlib.asynccontextmanager
async def planned(
    servers: Servers, app: App, name: str, chosen: Selection, progress: Progress = lambda *_: None
) -> AsyncIterator["Plan"]:
    if chosen.start is None and chosen.mode != "recover":
        raise SteplineError("Say where to begin, with --from: earliest, an offset, a time, or 7d.")
    with scratch.database(*history.TABLES, "events (task PRIMARY KEY, item)") as database:
        plan = Plan(servers, await servers.reader(), app, name, chosen, database, progress)
        await plan.make()
        yield plan


@dataclass
class Plan:
    _servers: Servers
    _reader: Reader
    _app: App
    _name: str
    _chosen: Selection
    _database: scratch.Database
    _progress: Progress

    def __post_init__(self) -> None:
        app, name = self._app, self._name
        self._agent, self._id, self._names = (
            app.agents[name],
            app.agent_id(name),
            app.kafka_names(name),
        )
        self._intake = DecodingIntake(self._id, self._agent, self._servers.store.vault)
        self._history = History(self._database, self._reader, self._names, self._progress)
        self._counts: Counter[str] = Counter()
        self._usage: Counter[str] = Counter()
        self._since_ms = 0
        self._who = settings.process_name()
        self._knows_archives = False
        self._ranges: Ranges = {}
        self._warnings: list[str] = []
        self.needs_rebuild = False
        self._to_restore: dict[str, int] | None = None
        self._times: list[int] = []
        is_shadow = self._chosen.mode == "shadow"
        self._version = (self._chosen.version or app.agent_version(name)) if is_shadow else None
        self._prices = preflight.facts(app, name)["models"]

    async def make(self) -> None:
        reader, store = self._reader, self._servers.store
        committed = await topics.group_offsets(reader.admin, self._names.group)
        about = (store, reader, self._app, self._name)
        await store.capacity.measure()
        is_lost = store.capacity.eviction or await rebuilding.is_lost(*about, self._who)
        self.needs_rebuild = self._chosen.rebuild or bool(is_lost)
        if self.needs_rebuild and self._chosen.mode != "recover":
            raise SteplineError("Redis has lost data. First run this with --mode recover.")
        if self.needs_rebuild:
            self._to_restore = await rebuilding.survey(*about, self._progress)
        self._ranges, self._warnings = await selection.ranges(
            reader, self._app.sources(self._name), self._chosen
        )
        flags = await store.control(self._id).flags()
        for tp, offsets in self._ranges.items():
            if tp in committed:
                read_to = max(committed[tp].offset, flags.get(rewinds.flag("read", *tp), [0])[0])
                self._ranges[tp] = range(offsets.start, min(offsets.stop, read_to))
                self._counts["not_read_yet"] += len(offsets) - len(self._ranges[tp])
        firsts = [await self._time_at(tp, at.start) for tp, at in self._ranges.items() if at]
        if firsts:
            self._since_ms = min(firsts) - _SKEW_MS
            # An event may be a copy of one that ended a whole window before it.
            self._since_ms -= int(self._agent.deduplicate_seconds * 1000)
            await self._history.read_endings(self._since_ms)
        async for batch in reader.scan(self._ranges, skip_damaged=True):
            await self._take([event for record in batch if (event := await self._read(record))])
            self._progress("events", len(batch))
        if self._version and self.to_run:
            await self._look_for_workers(self._version)

    async def _look_for_workers(self, version: str) -> None:
        facts = (await self._servers.agents()).get(self._id, {"version": None})
        await self._servers.store.bells.read()  # The clock says which workers are alive.
        running = {v["version"]: v for v in await overview.versions(self._servers, self._id, facts)}
        if version not in running:
            self._warnings.append(launching.no_worker_for(version, running))
        elif version != self._app.agent_version(self._name):
            self._prices = running[version]["models"] or facts["models"]

    async def _time_at(self, tp: TopicPartition, offset: int) -> int:
        with contextlib.suppress(Damaged):
            if record := await self._reader.at(tp.topic, tp.partition, offset):
                return record.timestamp
        return 0

    async def _read(self, record: Record) -> Event | None:
        kind = "not_selected"
        with contextlib.suppress(BadEvent):
            record = await self._intake.decoded(record)
        if self._chosen.key in (None, record.key_text):
            try:
                event = await self._intake.load(record)
                insert = "INSERT OR IGNORE INTO events VALUES (?, NULL)"
                if event and await self._servers.store.vault.covers(event.subject, record):
                    self._counts["erased"] += 1
                    return None
                if event and self._database.execute(insert, (event.task_id,)).rowcount:
                    return event
                kind = "duplicate" if event else "filtered"
            except BadEvent:
                kind = "bad"
        self._counts[kind] += 1
        return None

    async def _take(self, events: list[Event]) -> None:
        store, recovers = self._servers.store, self._chosen.mode == "recover"

        endings = [self._history.of(event.task_id) for event in events]
        unclear = [e for e, ended in zip(events, endings, strict=True) if not (recovers and ended)]
        found = await asyncio.gather(*(store.read_sealed(e.task_id, 0) for e in unclear))
        tasks = {event.task_id: task for event, task in zip(unclear, found, strict=True)}
        for event, ended in zip(events, endings, strict=True):
            task = tasks.get(event.task_id)
            if ended and not (recovers or task or self._knows_archives):
                await self._history.read_archive_places(self._since_ms)
                self._knows_archives = True
            ended = self._history.of(event.task_id) if self._knows_archives else ended
            self._counts[kind := self._kind(event, ended, task)] += 1
            if ended and ended.status != "skipped":
                self._usage.update(orjson.loads(ended.usage), tasks=1)
            if kind in _RUN:
                times = (*self._times, event.record.timestamp)
                self._times = [min(times), max(times)]
                item = {
                    "at": list(event.record.position.values()),
                    "task_id": event.task_id,
                    "generation": ended.generation if ended else 0,
                    "archive": ended.archive if ended else "",
                    "never_ran": kind == "no_outcome",
                }
                self._database.execute(
                    "UPDATE events SET item = ? WHERE task = ?", (orjson.dumps(item), event.task_id)
                )

    def _kind(self, event: Event, ended: PastEnding | None, task: StoredTask | None) -> str:
        status = task.snapshot.status if task else ended.status if ended else None
        if self._chosen.status not in (None, status):
            return "not_selected"
        if status in (*UNFINISHED, "skipped"):
            return "skipped" if status == "skipped" else "unfinished"
        if self._chosen.mode == "shadow":
            return "compared" if task or (ended and ended.archive) else "no_journal"
        if status:
            return "finished" if self._chosen.mode == "recover" else "finished_before"
        age_ms = clock.now_ms() - event.record.timestamp
        return (
            "no_outcome" if age_ms < self._agent.deduplicate_seconds * 1000 else "history_unknown"
        )

    @property
    def to_run(self) -> int:
        return sum(self._counts[kind] for kind in _RUN)

    def report(self) -> dict[str, Any]:
        model, tasks = next(iter(self._prices), None), self._usage["tasks"]
        usage = {n: v * self.to_run // tasks for n, v in self._usage.items()} if tasks else None
        cost = prices.of(model, self._prices[model], usage) if model and usage else None
        return {
            "agent": self._name,
            "mode": self._chosen.mode,
            "version": self._version,
            "event_times": list(map(clock.to_text, self._times)),
            "rebuilds_redis": self.needs_rebuild,
            "to_restore": self._to_restore,
            "ranges": [
                {"topic": tp.topic, "partition": tp.partition, "from": at.start, "to": at.stop - 1}
                for tp, at in sorted(self._ranges.items())
                if at
            ],
            "events": [
                {"kind": k, "count": self._counts[k], "fate": FATES[k]}
                for k in FATES
                if self._counts[k]
            ],
            "to_run": self.to_run,
            "writes": self._writes(),
            "estimated_tokens": usage
            and usage.get("input_tokens", 0) + usage.get("output_tokens", 0),
            "estimated_cost": cost if model and self.to_run else 0,
            "warnings": self._warnings,
        }

    def _writes(self) -> str:
        if self._chosen.mode == "shadow":
            return "No tool is called."
        if self._chosen.mode == "rerun" and not self._chosen.send_writes:
            return "A write that has happened is not sent again. Any other needs approval."
        return "A write that has happened is not sent again. Any other is sent as its tool says."

    async def carry_out(self, by: str) -> tuple[dict[str, int] | None, str | None]:
        """What was rebuilt, if Redis needed it, and the replay's ID, if anything is to run."""
        if not self.needs_rebuild:
            return None, await self._launch(by)
        about = (self._servers, self._app, self._name)
        rebuilt = await rebuilding.rebuild(
            *(self._servers.store, self._reader, self._app, self._name, self._who, self._progress),
            forced=self._chosen.rebuild,
        )
        chosen = self._chosen.model_copy(update={"rebuild": False})
        async with planned(*about, chosen, self._progress) as plan:
            return rebuilt, await plan._launch(by)

    async def _launch(self, by: str) -> str | None:
        if replay_id := await self.draft():
            await launching.start(self._servers, replay_id, by)
        else:
            await self._servers.store.control(self._id).set_flags(self._covers())
        return replay_id

    async def draft(self) -> str | None:
        """The ID under which this very plan can be started, if anything is to run."""
        chosen, store = self._chosen, self._servers.store
        if self._id not in await store.agents():
            await store.register_agent(self._id, preflight.facts(self._app, self._name))
        if not self.to_run:
            return None
        terms = chosen.model_dump(include={"mode", "rate", "send_writes"})
        terms |= {"plan": self.report(), "covers": self._covers()}
        if self._version:
            terms |= {"for_version": self._version, "models": self._prices}
        rows = self._database.execute("SELECT item FROM events WHERE item NOT NULL ORDER BY rowid")
        return await launching.draft(self._servers, self._id, terms, (item for (item,) in rows))

    def _covers(self) -> dict[str, list[int]]:
        chosen = self._chosen
        if chosen.mode != "recover" or chosen.key or chosen.status:
            return {}
        ranges = self._ranges.items()
        return {rewinds.flag("covered", *tp): [at.start, at.stop] for tp, at in ranges if at}
