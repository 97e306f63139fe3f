"""Erases one subject. Each stage can be repeated, and the data keys go last.

1. Its business keys go to Kafka, since they must outlive its journals.
2. The erasure is recorded. From then on nobody starts or shows the subject's earlier tasks.
3. Its memories are emptied, while its tasks still keep others from those keys.
4. Its running tasks are stopped, and all that are unfinished are ended.
5. The data is deleted from Redis, and the data keys are destroyed.
"""

import asyncio
import dataclasses
import math
import time
from typing import Any

from stepline.agents import memory
from stepline.consumers.output.outbox import Outbox
from stepline.operators.servers import Servers
from stepline.producers.kafka import key_log
from stepline.schemas.errors import Altered, Erased, SteplineError
from stepline.schemas.support import clock, exact_json
from stepline.schemas.wire import task_ids
from stepline.schemas.wire.messages import ErasureRecord
from stepline.state.journal.entries import Intent
from stepline.state.redis.holdings import Kind
from stepline.state.vault import seals
from stepline.state.vault.subject_records import Erasure
from stepline.state.vault.vault import BELL, TRUSTED_SECONDS
from stepline.tools.writes.intents import Intents

from . import endings, inventory, remains
from .inventory import Inventory, Subject, each

Json = dict[str, Any]
_CALLS_IN_FLIGHT_SECONDS = 5
_POLL_SECONDS = 0.05
# For this long, the callback of an erased job is dropped.
_LATE_CALLBACK_MS = 30 * 86_400_000


async def plan(servers: Servers, subject: Subject) -> Json:
    eraser = _Eraser(servers, await inventory.agents_if_intact(servers), subject, "")
    found = await eraser.look(math.inf)
    await each(eraser.read_writes, found.tasks)
    keys = len((await servers.store.vault.records.get(subject.id)).keys)
    return await eraser.report(found, keys)


async def erase(servers: Servers, subject: Subject, by: str) -> Json:
    if not by.strip():
        raise SteplineError("Say who erases; the name is recorded.")
    return await _Eraser(servers, await inventory.agents_if_intact(servers), subject, by).run()


class _Eraser:
    def __init__(self, servers: Servers, agents: Json, subject: Subject, by: str) -> None:
        self._servers, self._store, self._vault = servers, servers.store, servers.store.vault
        self._agents, self._subject, self._by = agents, subject, by
        self._doubts: dict[tuple[str, str], Json] = {}
        self._patient_until = 0.0
        # The tasks whose journals have been read, and the business keys that they may have sent.
        self._read: set[str] = set()
        self._business_keys: dict[tuple[str, str], bool] = {}

    async def look(self, before: float) -> Inventory:
        return await inventory.take(self._servers, self._agents, self._subject, before)

    def _outbox(self, agent_id: str) -> Outbox:
        facts = self._agents[agent_id]
        names, plain = (
            inventory.names_of(self._servers, agent_id, facts),
            facts.get("plain_topics", ()),
        )
        return Outbox(self._servers.sender, facts["name"], names, self._vault.namespace, plain)

    async def run(self) -> Json:
        await key_log.create((await self._servers.reader()).admin, self._vault.namespace)
        await self._refuse_beside_older_workers()
        await self._save_business_keys(await self.look(math.inf))
        erasure = await self._record()
        found = await self.look(erasure.at)
        await each(self._blank_memory, found.memories)
        await self._stop_running(found.unfinished)
        # Until then, a worker that has not heard may start one more, which may write anything.
        await asyncio.sleep(TRUSTED_SECONDS)
        await self._stop_running(found.unfinished)
        later = await self.look(erasure.at)
        await each(self._blank_memory, later.memories)
        found.holdings = later.holdings
        await each(self._end, found.unfinished)

        await each(self.read_writes, found.tasks)
        erasure.writes_in_doubt = list(self._doubts.values())
        await self._save(erasure)
        await each(lambda value: self._erase_shared(*value), self._shared_names(found).items())

        await each(self._store.holdings.forget, found.tasks)
        for holding in found.of_kind(Kind.CHANGES):
            await self._store.control(holding.agent_id).remove_changes(
                holding.name.decode(), lambda change: self._is_meant(change.get("subject", ""))
            )
        await each(lambda h: self._store.holdings.drop(self._subject.id, h), found.holdings)
        return await self._destroy_keys(erasure, found)

    async def _refuse_beside_older_workers(self) -> None:
        await self._store.bells.read()  # The clock says which workers are alive.
        for agent_id in self._agents:
            for name, status in (await self._store.control(agent_id).workers()).items():
                if "master_key" not in status:
                    raise SteplineError(
                        f"The worker {name} is of a release that knows no erasures, and would run "
                        "erased events. Upgrade all workers first."
                    )

    async def _save_business_keys(self, found: Inventory) -> None:
        """Once the erasure is recorded, a rebuild no longer takes them from the journals."""

        async def save(name: str, writers: set[str]) -> None:
            stored, until = await self._store.shared.as_stored(name)
            if stored != seals.ERASED == await self._successor(name, stored, writers):
                await self._log({name: {"until": until}})

        await each(self.read_writes, found.tasks)
        names = self._shared_names(found).items()
        await each(lambda value: save(*value), (v for v in names if v[0].startswith(key_log.WRITE)))
        self._business_keys.clear()

    async def _stop_running(self, unfinished: list[str]) -> None:
        """Lets calls in flight be journaled."""
        statuses = await each(self._store.status, unfinished)
        running = [t for t, status in zip(unfinished, statuses, strict=True) if status == "running"]
        await each(self._store.holdings.interrupt, running)
        self._patient_until = self._patient_until or time.monotonic() + _CALLS_IN_FLIGHT_SECONDS
        while "running" in await each(self._store.status, running):
            if time.monotonic() > self._patient_until:
                break
            await asyncio.sleep(_POLL_SECONDS)

    async def _record(self) -> Erasure:
        store, subject = self._store, self._subject.id
        sources = {topic for facts in self._agents.values() for topic in facts["topics"]}
        bounds = await (await self._servers.reader()).bounds(sources)
        ends = {f"{tp.topic}:{tp.partition}": offsets.stop for tp, offsets in bounds.items()}
        await store.bells.read()  # The time is Redis's.
        before = (await self._vault.records.get(subject)).erasure or Erasure(0, {})
        erasure = Erasure(max(clock.now_ms(), before.at + 1), before.ends | ends)
        erasure.writes_in_doubt = before.writes_in_doubt
        self._doubts = {
            (doubt["task_id"], doubt["step"]): doubt for doubt in before.writes_in_doubt
        }
        await self._save(erasure)
        for agent_id in self._agents:
            await store.holdings.fence(agent_id, subject, erasure.at)
            await self._servers.copy_orders(agent_id)  # They may hold a signal's data.
        await store.bells.ring(BELL)
        await self._vault.refresh(now=True)
        return erasure

    async def _save(self, erasure: Erasure) -> None:
        await self._log({key_log.ERASURE + self._subject.id: dataclasses.asdict(erasure)})
        await self._vault.records.note_erasure(self._subject.id, erasure)

    async def _log(self, values: dict[str, Json | None]) -> None:
        await key_log.write(self._servers.sender, self._vault.namespace, values)

    async def _end(self, task_id: str) -> None:
        agent_id = task_ids.split(task_id)[0]
        facts = self._agents[agent_id]
        await endings.end(self._store, self._outbox(agent_id), facts, task_id, self._by)

    async def read_writes(self, task_id: str) -> None:
        if (journal := await endings.journal_of(self._store, task_id)) is None:
            return
        self._read.add(task_id)
        self._doubts |= {(task_id, d["step"]): d for d in endings.writes_in_doubt(journal)}
        for intent in (e for e in journal.history if isinstance(e, Intent) and e.business_key):
            place = (key_log.WRITE + intent.key, task_id)
            is_doubtful = bool(Intents(journal, intent.parent).doubtful)
            is_doubtful |= journal.get(intent.path) is not intent  # It is from before a replay.
            self._business_keys[place] = self._business_keys.get(place, False) or is_doubtful

    def _shared_names(self, found: Inventory) -> dict[str, set[str]]:
        """Each value's name, with the subject's tasks that have written it."""
        names: dict[str, set[str]] = {}
        held = (holding.name.decode().split() for holding in found.of_kind(Kind.SHARED))
        for name, task_id in (*held, *self._business_keys):
            names.setdefault(name, set()).add(task_id)
        return names

    def _is_meant(self, label: str) -> bool:
        return label.startswith(f"{self._subject.id}:") and self._vault.is_erased(label)

    async def _erase_shared(self, name: str, writers: set[str]) -> None:
        while True:
            stored, until = await self._store.shared.as_stored(name)
            if (
                stored == seals.ERASED
                or (new := await self._successor(name, stored, writers)) == stored
            ):
                return
            if new and name.startswith(key_log.WRITE):
                await self._log({name: {"until": until}})
            left_ms = until and max(until - clock.now_ms(), 1)
            left_ms = left_ms if stored else _LATE_CALLBACK_MS
            if await self._store.shared.replace(name, stored, new, left_ms) == new:
                return

    async def _successor(self, name: str, stored: bytes | None, writers: set[str]) -> bytes | None:
        """What is to stand in a shared value's place."""
        if not name.startswith(key_log.WRITE):
            return seals.ERASED if name.startswith("job:") else None
        try:
            opened = await self._vault.open(stored or b"{}", name, even_erased=True)
        except (Erased, Altered):
            return seals.ERASED
        holder = exact_json.load_stored(opened)
        if (task_id := holder.get("task_id")) not in writers:
            return stored
        was_never_sent = task_id in self._read and not self._business_keys.get((name, task_id))
        return None if was_never_sent and "data" not in holder else seals.ERASED

    async def _blank_memory(self, place: tuple[str, bytes]) -> None:
        agent_id, key = place
        if stored := await self._store.shared.stored_memory(agent_id, key):
            blank = memory.blank(exact_json.load_stored(stored), clock.now_ms())
            await self._outbox(agent_id).memory(key, seals.UNSEALED, exact_json.dumps(blank))
            await self._store.shared.restore_memory(agent_id, memory.write_of(key, blank))
            # Compaction keeps the last record, and a task may have sent one meanwhile.
            if latest := await self._store.shared.stored_memory(agent_id, key):
                await self._outbox(agent_id).memory(key, seals.UNSEALED, latest)

    async def _destroy_keys(self, erasure: Erasure, found: Inventory) -> Json:
        labels = (await self._vault.records.get(self._subject.id)).retired_keys
        await self._vault.save_keys(dict.fromkeys(labels))
        at = clock.to_text(erasure.at)
        receipt = {"id": f"{self._subject.id}:{erasure.at}", "erased_at": at, "by": self._by}
        receipt |= await self.report(found, len(labels))
        for agent_id in self._agents:
            nothing = dict.fromkeys(("user", "tenant", "tool", "round"))
            about = {"task_id": "", "trace_id": "", "step": "", "scope": [], "result": "erased"}
            about["action"] = "erasure"
            own = {"id": receipt["id"], "at": at, "by": self._by, "agent": agent_id}
            record = ErasureRecord.model_validate(nothing | about | own | {"receipt": receipt})
            await self._outbox(agent_id).erasure(record)
            await self._store.bells.ring(agent_id)
        await self._save(dataclasses.replace(erasure, is_done=True, writes_in_doubt=[]))
        await self._vault.save_keys(dict.fromkeys(labels))  # A rotation may have stored them again.
        return receipt

    async def report(self, found: Inventory, data_keys: int) -> Json:
        shared = [name.partition(":")[0] for name in self._shared_names(found)]
        return {
            "subject": self._subject.id,
            "encrypted": self._vault.is_on,
            "unfinished_tasks": len(found.unfinished),
            "finished_tasks": len(found.tasks) - len(found.unfinished),
            "memories": len(found.memories),
            "business_keys": shared.count("write"),
            "cached_reads": shared.count("cache"),
            "data_keys": data_keys,
            "writes_in_doubt": list(self._doubts.values()),
            "remains": await remains.of(
                self._servers, self._agents, self._subject, len(found.memories)
            ),
        }
