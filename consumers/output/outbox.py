"""Publishes what an agent has to say: outcomes, journals, dead letters, questions and more."""

import asyncio
import contextlib
from typing import Any

from stepline.producers.kafka import Outgoing, Sender, archive
from stepline.producers.kafka.sender import Headers
from stepline.schemas.errors import TooLarge, Unavailable
from stepline.schemas.settings import KafkaNames
from stepline.schemas.support import exact_json, log
from stepline.schemas.wire import Event, Record
from stepline.schemas.wire.events import EVENT_ID_HEADER, MAX_KEY_BYTES
from stepline.schemas.wire.messages import AuditRecord, DeadLetter, ParkedTask, Position, Request

_HEADERS = [("content-type", b"application/json")]
_AT_POSITION = "The record was too large to copy here. It is at `position`."
_IN_JOURNAL = "This was too large for Kafka. `stepline tasks show TASK_ID --json` has it whole."
_PIECE_BYTES = (512 * 1024, 64 * 1024, 8 * 1024, 512)


class Outbox:
    def __init__(self, sender: Sender, agent: str, names: KafkaNames) -> None:
        self._sender = sender
        self._agent = agent
        self._names = names

    async def outcome(
        self,
        event: Event,
        message: bytes,
        journal: bytes,
        piece: archive.Piece,
        trail: list[AuditRecord],
    ) -> str:
        """Also archives the journal, and returns where."""
        key, names, identity = event.record.key, self._names, event.identity
        # With these, another agent can take outcomes as its events.
        carried = {
            EVENT_ID_HEADER: f"{event.task_id}:{piece.generation}",
            "traceparent": event.traceparent(piece.generation),
            "stepline-user": identity.user,
            "stepline-tenant": identity.tenant,
        }
        headers = _HEADERS + [(name, text.encode()) for name, text in carried.items() if text]
        with contextlib.suppress(TooLarge):
            pieces = archive.records(names.journals, event.task_id, journal, piece, _PIECE_BYTES[0])
            audits = (Outgoing(names.audit, key, _encoded(record), _HEADERS) for record in trail)
            outcome = Outgoing(names.outcomes, key, message, headers)
            first, *_ = await self._sender.send_all([*pieces, *audits, outcome])
            return f"{first.partition}:{first.offset}"
        await self.audit(event, trail)
        shortened = {"output": None, "verdicts": None, "omitted": _IN_JOURNAL}
        await self._send(names.outcomes, key, message, shortened, headers)
        return await self.journal(event, journal, piece)

    async def journal(self, event: Event, data: bytes, piece: archive.Piece) -> str:
        for size in _PIECE_BYTES:
            with contextlib.suppress(TooLarge):
                records = archive.records(self._names.journals, event.task_id, data, piece, size)
                first, *_ = await self._sender.send_all(records)
                return f"{first.partition}:{first.offset}"
        raise Unavailable(f"{self._names.journals} takes no record; raise its max.message.bytes")

    async def skip(self, event: Event, message: bytes) -> str:
        return await self._send(self._names.skipped, event.record.key, message, {})

    async def memory(self, event: Event, stored: bytes) -> None:
        await self._send(self._names.memory, event.record.key, stored, {"data": {}})

    async def dead_letter(self, record: Record, cause: str, reason: str, **task: Any) -> None:
        letter = DeadLetter(
            agent=self._agent,
            cause=cause,
            reason=reason,
            position=Position(**record.position),
            record=None if record.value is None else record.to_json(),
            **task,
        )
        await self._send_with_record(self._names.dead_letters, record, letter)
        details = record.position | task
        log.warning("dead letter", agent=self._agent, cause=cause, reason=reason, **details)

    async def parked(self, event: Event) -> None:
        notice = ParkedTask(
            agent=self._agent,
            task_id=event.task_id,
            event_id=event.id,
            position=Position(**event.record.position),
            record=event.record.to_json(),
        )
        await self._send_with_record(self._names.parked, event.record, notice)

    async def request(self, event: Event, request: Request) -> None:
        shortened = dict.fromkeys(["event", "arguments", "data", "answer_schema"])
        message = exact_json.dumps(request)
        await self._send(
            self._names.approvals, event.record.key, message, shortened | {"omitted": _IN_JOURNAL}
        )

    async def audit(self, event: Event, records: list[AuditRecord]) -> None:
        topic, key = self._names.audit, event.record.key
        await asyncio.gather(
            *(self._send(topic, key, _encoded(r), {"tool": None}) for r in records)
        )

    async def _send_with_record(self, topic: str, record: Record, message: Any) -> None:
        shortened = {"record": None, "omitted": _AT_POSITION}
        await self._send(topic, record.key, exact_json.dumps(message), shortened)

    async def _send(
        self,
        topic: str,
        key: bytes | None,
        message: bytes,
        shortened: dict[str, Any],
        headers: Headers = _HEADERS,
    ) -> str:
        try:
            sent = await self._sender.send(Outgoing(topic, key, message, headers))
        except TooLarge:
            whole = exact_json.load_stored(message)
            usable_key = key if len(key or b"") <= MAX_KEY_BYTES else None
            sent = await self._sender.send(
                Outgoing(topic, usable_key, exact_json.dumps(whole | shortened), headers)
            )
        return f"{sent.partition}:{sent.offset}"


def _encoded(record: AuditRecord) -> bytes:
    return record.model_dump_json().encode()
