"""Gathers all that Redis and our topics hold on one subject."""

import contextlib
import math
from collections.abc import AsyncIterator
from typing import Any

from stepline.operators import dead_letters, reports
from stepline.operators.servers import Servers
from stepline.producers.kafka import archive
from stepline.schemas.errors import Altered, Erased
from stepline.schemas.settings import KafkaNames
from stepline.schemas.support import clock, exact_json
from stepline.schemas.wire import Record, subjects
from stepline.schemas.wire.events import stated_subject
from stepline.schemas.wire.records import bytes_to_json
from stepline.state.redis import sealing
from stepline.state.redis.holdings import Kind

from . import inventory
from .inventory import Inventory, Subject

Json = dict[str, Any]
_LISTS = ("outcomes", "requests", "audit", "skipped", "dead_letters")


async def export(servers: Servers, subject: Subject) -> Json:
    agents = await inventory.agents_if_intact(servers)
    found = await inventory.take(servers, agents, subject, math.inf)
    erasure = (await servers.store.vault.records.get(subject.id)).erasure
    gathering = _Gathering(servers, subject)
    await gathering.from_redis(found)
    for agent_id, facts in agents.items():
        await gathering.from_kafka(agent_id, inventory.names_of(servers, agent_id, facts))
    return {
        "user": subject.user,
        "key": bytes_to_json(subject.key),
        "exported_at": clock.to_text(clock.now_ms()),
        "erased_at": clock.to_text(erasure.at) if erasure else None,
        "tasks": list(gathering.tasks.values()),
        **gathering.lists,
    }


class _Gathering:
    def __init__(self, servers: Servers, subject: Subject) -> None:
        self._servers, self._store, self._vault = servers, servers.store, servers.store.vault
        self._subject = subject
        self.tasks: dict[str, Json] = {}
        self.lists: dict[str, list[Any]] = {name: [] for name in (*_LISTS, "memories", "shared")}

    def _add_task(self, task_id: str, entries: list[bytes], signals: dict[str, bytes]) -> None:
        journal = reports.journal_in(entries)
        if len(journal) > len(self.tasks.get(task_id, {}).get("journal", ())):
            sent = {name: exact_json.load_stored(raw) for name, raw in signals.items()}
            self.tasks[task_id] = {"task_id": task_id, "journal": journal, "signals": sent}

    async def from_redis(self, found: Inventory) -> None:
        for task_id in found.tasks:
            if stored := await self._store.read(task_id):
                self._add_task(task_id, stored.entries, stored.signals)
        for agent_id, key in found.memories:
            data = exact_json.load_stored(await self._store.recall(agent_id, key) or b"{}").get(
                "data"
            )
            self.lists["memories"].append(
                {"agent": agent_id, "key": bytes_to_json(key), "data": data}
            )
        for holding in found.of_kind(Kind.SHARED):
            name, task_id = holding.name.decode().split()
            with contextlib.suppress(Erased):
                value = exact_json.load_stored(await self._store.get(name) or b"null")
                # Another subject's task may have the business key by now.
                if value and not (name.startswith("write:") and value["task_id"] != task_id):
                    self.lists["shared"].append({"name": name, "value": value})

    async def _records(self, topic: str) -> AsyncIterator[Record]:
        reader = await self._servers.reader()
        async for batch in reader.scan(await reader.bounds([topic])):
            for record in batch:
                yield record

    async def from_kafka(self, agent_id: str, names: KafkaNames) -> None:
        await self._read_journals(names.journals)
        topics = (names.outcomes, names.approvals, names.audit, names.skipped)
        for name, topic in zip(_LISTS, topics, strict=False):
            found: dict[bytes, Json] = {}
            async for record in self._records(topic):
                if self._concerns(record, value := record.value or b""):
                    with contextlib.suppress(Erased):
                        found[value] = exact_json.load_stored(await self._vault.open_message(value))
            self.lists[name] += found.values()
        async for record in self._records(names.dead_letters):
            label = archive.stated_label(record)
            if self._may_own(label):
                letters = await dead_letters.letters_in(self._servers, agent_id, [record])
                self.lists["dead_letters"] += (x for x in letters if label or self._owns(x))

    def _may_own(self, label: str) -> bool:
        """Another subject's record is not looked into, so its damage stops no export."""
        return not label or label.startswith(f"{self._subject.id}:")

    def _concerns(self, record: Record, value: bytes) -> bool:
        """An erased task is in no list, so only what holds none of its data is still given."""
        message = exact_json.load_stored(value)
        if message["task_id"] in self.tasks:
            return True
        is_audit = "action" in message
        return is_audit and subjects.of(message["user"], record.key) == self._subject.id

    def _owns(self, letter: Json) -> bool:
        if letter["task_id"] or not letter["record"]:
            return letter["task_id"] in self.tasks
        return stated_subject(Record.from_json(letter["record"])) == self._subject.id

    async def _read_journals(self, topic: str) -> None:
        reader = await self._servers.reader()
        async for record in self._records(topic):
            label = archive.stated_label(record)
            if record.key == archive.ORDERS_KEY or not self._may_own(label):
                continue
            if archive.Piece.of(record).start:
                continue
            task_id, place = (record.key or b"").decode(), f"{record.partition}:{record.offset}"
            with contextlib.suppress(Erased, Altered):
                entries = await archive.read(reader, self._vault, topic, task_id, place)
                if label or sealing.origin_of(entries)[0] == self._subject.id:
                    self._add_task(task_id, entries, {})
