"""How a worker's tasks reach other tasks."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aiokafka.errors import KafkaError

from stepline.agents import stored_tasks
from stepline.agents.program import Program
from stepline.agents.relatives.peers import Peers
from stepline.consumers import preflight
from stepline.consumers.output.outbox import Outbox
from stepline.consumers.process import Process
from stepline.consumers.replays import generations
from stepline.producers.kafka import topics
from stepline.schemas.errors import Erased, SteplineError, Unavailable
from stepline.schemas.support import clock, describe, exact_json
from stepline.schemas.wire import Event, task_ids
from stepline.schemas.wire.messages import Skip
from stepline.state.redis.store import Marker
from stepline.state.store import UNFINISHED, Claim, NewTask, StoredTask

from .followers import Followers

# How long after joining its group a worker is taken to have read what was waiting for it.
_CATCH_UP_MS = 2000
_KAFKA_FAULTS = (SteplineError, KafkaError, TimeoutError)


class WorkerPeers(Peers):
    def __init__(
        self,
        program: Program,
        process: Process,
        outbox: Outbox,
        queue_fetched: Callable[[bytes, int], Awaitable[None]],
        followers: Followers,
    ) -> None:
        self._program = program
        self._store, self._reader = process.store, process.reader
        self._outbox = outbox
        self._queue_fetched = queue_fetched
        self._followers = followers
        self._has_topic = program.names.skipped in preflight.own_topics(program.app, program.name)
        self._window_ms = int(program.agent.deduplicate_seconds * 1000)
        self.reads_since: int | None = None

    @property
    def caught_up_at(self) -> int:
        return (self.reads_since or clock.now_ms()) + _CATCH_UP_MS

    async def newcomers(self, event: Event, most: int, passed: list[str]) -> dict[str, bytes]:
        await self._queue_fetched(event.record.key_on_kafka or b"", most + len(passed))
        return await self._store.newcomers(event.task_id, most, passed)

    async def reserve(self, claim: Claim, earlier: list[str], new: list[str]) -> bool:
        return await self._store.reserve(claim, earlier, new)

    async def end_joined(self, joined: list[tuple[Event, Skip]]) -> None:
        if not self._has_topic:
            await self._create_topic()
        messages = ((event, exact_json.dumps(skip.model_dump())) for event, skip in joined)
        places = await asyncio.gather(*(self._outbox.skip(*each) for each in messages))
        markers = []
        for (event, skip), place in zip(joined, places, strict=True):
            known = (event.task_id, event.record.key, stored_tasks.fingerprint_of(event))
            markers.append(Marker(*known, "skipped", 1, place, clock.from_text(skip.finished_at)))
        await self._store.mark_ended(markers, self._window_ms)

    def admitted(self, event: Event) -> None:
        self._followers.let_go(event)

    async def followers(self, event: Event, most: int) -> list[Event]:
        return await self._followers.of(event, most)

    async def end_passed(self, event: Event, passed: list[dict[str, Any]]) -> None:
        places = await self._outbox.skips(event, [own["message"].encode() for own in passed])
        now, key = clock.now_ms(), event.record.key
        markers = (
            Marker(own["task_id"], key, own["fingerprint"], "skipped", 1, place, now)
            for own, place in zip(passed, places, strict=True)
        )
        await self._store.mark_ended(markers, self._window_ms)
        self._followers.finish(event, passed[-1]["position"])

    async def _create_topic(self) -> None:
        """Most handlers never need it, and their clients may lack the right to create it."""
        program = self._program
        wanted = {program.names.skipped: preflight.kept_for_recovery(program.agent)}
        try:
            counts = await topics.partition_counts(self._reader.admin)
            partitions = counts.get(program.names.outcomes, 1)
            await topics.create_missing(self._reader.admin, wanted, partitions)
        except _KAFKA_FAULTS as error:
            await asyncio.sleep(1)  # Its task is tried again at once.
            raise Unavailable(describe(error)) from None
        self._has_topic = True

    async def look_at(self, task_id: str) -> StoredTask | None:
        stored = await self._store.read(task_id, last_entry=0)
        if stored is None or stored.snapshot.status in UNFINISHED:
            return stored
        app, agent_id = self._program.app, task_ids.split(task_id)[0]
        stored = await self._store.read(task_id)
        for name in (name for name in app.agents if stored and app.agent_id(name) == agent_id):
            topic = app.kafka_names(name).journals
            try:
                found = await generations.journal_of(
                    self._reader, self._store.vault, topic, task_id, stored
                )
            except Erased:
                found = []
            except _KAFKA_FAULTS as error:
                raise Unavailable(f"{topic} cannot be read: {describe(error)}") from None
            return stored and StoredTask(stored.snapshot, found, stored.signals)
        return stored

    async def start(
        self, task_id: str, new: NewTask, entries: list[bytes], generation: int
    ) -> None:
        await self._store.restore(task_id, new, entries, generation)

    async def signal(self, task_id: str, name: str, payload: bytes) -> None:
        await self._store.signal(task_id, name, payload)

    async def is_orphan(self, event: Event) -> bool:
        parent = event.delegation and await self._store.status(event.delegation["parent"])
        return parent is not None and parent not in UNFINISHED
