"""Publishes what an agent has to say: outcomes, journals, dead letters, questions and more."""

import asyncio
import contextlib
from collections.abc import Collection
from typing import Any

from stepline.producers.kafka import Outgoing, Sender, archive
from stepline.producers.kafka.sender import Headers
from stepline.schemas.errors import TooLarge, Unavailable
from stepline.schemas.settings import KafkaNames
from stepline.schemas.support import exact_json, log, private
from stepline.schemas.wire import Event, Record
from stepline.schemas.wire.events import EVENT_ID_HEADER, MAX_KEY_BYTES
from stepline.schemas.wire.messages import (
    AuditRecord,
    DeadLetter,
    ErasureRecord,
    ParkedTask,
    Position,
    Request,
)
from stepline.state.redis.shared import memory_place
from stepline.state.vault import seals
from stepline.state.vault.seals import UNSEALED, Seal

_HEADERS = [("content-type", b"application/json")]
_AT_POSITION = "The record was too large to copy here. It is at `position`."
_IN_JOURNAL = "This was too large for Kafka. `stepline tasks show TASK_ID --json` has it whole."
_PIECE_BYTES = (512 * 1024, 64 * 1024, 8 * 1024, 512)


class Outbox:
    def __init__(
        self, sender: Sender, agent: str, names: KafkaNames, namespace: str, plain: Collection[str]
    ) -> None:
        self._sender = sender
        self._agent = agent
        self._names = names
        self._marked_as_sealed = [(seals.SEALED_HEADER, namespace.encode())]
        self._plain = {getattr(names, kind) for kind in plain}

    async def outcome(
        self,
        event: Event,
        seal: Seal,
        message: bytes,
        journal: bytes,
        piece: archive.Piece,
        trail: list[AuditRecord],
    ) -> str:
        """Also archives the journal, and returns where."""
        key, names = event.record.key, self._names
        headers = _outcome_headers(event, piece.generation)
        with contextlib.suppress(TooLarge):
            about = (journal, piece, _PIECE_BYTES[0], seal)
            pieces = archive.records(names.journals, event.task_id, *about)
            audits = (Outgoing(names.audit, key, _encoded(record), _HEADERS) for record in trail)
            outcome = self._sealed(Outgoing(names.outcomes, key, message, headers), seal)
            first, *_ = await self._sender.send_all([*pieces, *audits, outcome])
            return f"{first.partition}:{first.offset}"
        await self.audit(event, trail)
        await self.outcome_alone(event, seal, message, piece.generation)
        return await self.journal(event, seal, journal, piece)

    async def outcome_alone(
        self, event: Event, seal: Seal, message: bytes, generation: int
    ) -> None:
        shortened = {"output": None, "verdicts": None, "omitted": _IN_JOURNAL}
        topic, headers = self._names.outcomes, _outcome_headers(event, generation)
        await self._send(Outgoing(topic, event.record.key, message, headers), shortened, seal)

    async def journal(self, event: Event, seal: Seal, data: bytes, piece: archive.Piece) -> str:
        topic = self._names.journals
        for size in _PIECE_BYTES:
            with contextlib.suppress(TooLarge):
                records = archive.records(topic, event.task_id, data, piece, size, seal)
                first, *_ = await self._sender.send_all(records)
                return f"{first.partition}:{first.offset}"
        raise Unavailable(f"{topic} takes no record; raise its max.message.bytes")

    async def skip(self, event: Event, message: bytes) -> str:
        return await self._send(_about(event.record, self._names.skipped, message), {})

    async def skips(self, event: Event, messages: list[bytes]) -> list[str]:
        """For events with this one's key."""
        records = (_about(event.record, self._names.skipped, message) for message in messages)
        try:
            return [f"{at.partition}:{at.offset}" for at in await self._sender.send_all(records)]
        except TooLarge:
            return [await self.skip(event, message) for message in messages]

    async def memory(self, key: bytes, seal: Seal, stored: bytes) -> None:
        record = Outgoing(self._names.memory, key, stored, _HEADERS)
        await self._send(record, {"data": {}}, seal, memory_place(key))

    async def dead_letter(
        self, record: Record, seal: Seal, cause: str, reason: str, **task: Any
    ) -> None:
        letter = DeadLetter(
            agent=self._agent,
            cause=cause,
            reason=reason,
            position=Position(**record.position),
            record=None if record.value is None else record.to_json(),
            **task,
        )
        await self._send_with_record(self._names.dead_letters, record, seal, letter)
        details = record.position | task
        log.warning(
            "dead letter", agent=self._agent, cause=cause, reason=private(reason), **details
        )

    async def parked(self, event: Event, seal: Seal) -> None:
        notice = ParkedTask(
            agent=self._agent,
            task_id=event.task_id,
            event_id=event.id,
            position=Position(**event.record.position),
            record=event.record.to_json(),
        )
        await self._send_with_record(self._names.parked, event.record, seal, notice)

    async def request(self, event: Event, seal: Seal, request: Request) -> None:
        shortened = dict.fromkeys(["event", "arguments", "data", "answer_schema"])
        record = _about(event.record, self._names.approvals, exact_json.dumps(request))
        await self._send(record, shortened | {"omitted": _IN_JOURNAL}, seal)

    async def audit(self, event: Event, records: list[AuditRecord]) -> None:
        outgoing = (_about(event.record, self._names.audit, _encoded(r)) for r in records)
        await asyncio.gather(*(self._send(record, {"tool": None}) for record in outgoing))

    async def erasure(self, record: ErasureRecord) -> None:
        await self._send(Outgoing(self._names.audit, None, _encoded(record), _HEADERS), {})

    async def _send_with_record(self, topic: str, record: Record, seal: Seal, message: Any) -> None:
        headers = [*_HEADERS, (seals.SUBJECT_HEADER, seal.label.encode())]
        outgoing = Outgoing(topic, record.key, exact_json.dumps(message), headers)
        await self._send(outgoing, {"record": None, "omitted": _AT_POSITION}, seal)

    def _sealed(self, record: Outgoing, seal: Seal, place: str = "") -> Outgoing:
        if not seal.has_key or record.topic in self._plain:
            return record
        value = seal.close_message(record.value or b"", place)
        return record._replace(value=value, headers=[*record.headers, *self._marked_as_sealed])

    async def _send(
        self, record: Outgoing, shortened: dict[str, Any], seal: Seal = UNSEALED, place: str = ""
    ) -> str:
        try:
            sent = await self._sender.send(self._sealed(record, seal, place))
        except TooLarge:
            value = exact_json.dumps(exact_json.load_stored(record.value or b"") | shortened)
            key = record.key if len(record.key or b"") <= MAX_KEY_BYTES else None
            shorter = record._replace(key=key, value=value)
            sent = await self._sender.send(self._sealed(shorter, seal, place))
        return f"{sent.partition}:{sent.offset}"


def _about(record: Record, topic: str, message: bytes) -> Outgoing:
    return Outgoing(topic, record.key, message, _HEADERS)


def _outcome_headers(event: Event, generation: int) -> Headers:
    """With these, another agent can take outcomes as its events."""
    carried = {
        EVENT_ID_HEADER: f"{event.task_id}:{generation}",
        "traceparent": event.traceparent(generation),
        "stepline-user": event.identity.user,
        "stepline-tenant": event.identity.tenant,
    }
    return _HEADERS + [(name, text.encode()) for name, text in carried.items() if text]


def _encoded(record: AuditRecord) -> bytes:
    return record.model_dump_json().encode()
