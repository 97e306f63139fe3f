"""Publishes an agent's outcomes, dead letters, parked events, questions and audit trail."""

import asyncio
from typing import Any

from stepline.producers.sender import Sender, TooLarge
from stepline.schemas import exact_json
from stepline.schemas.events import MAX_KEY_BYTES, Event
from stepline.schemas.logs import log
from stepline.schemas.messages import AuditRecord, DeadLetter, ParkedTask, Position, Request
from stepline.schemas.records import Record
from stepline.schemas.settings import KafkaNames

_HEADERS = [("content-type", b"application/json")]
_AT_POSITION = "The record was too large to copy here. It is at `position`."
_IN_JOURNAL = "This was too large for Kafka. `stepline tasks show TASK_ID --json` has it whole."


class Outbox:
    def __init__(self, sender: Sender, agent: str, names: KafkaNames) -> None:
        self._sender = sender
        self._agent = agent
        self._names = names

    async def outcome(self, event: Event, message: bytes) -> None:
        shortened = {"output": None, "verdicts": None, "omitted": _IN_JOURNAL}
        await self._send(self._names.outcomes, event.record.key, message, shortened)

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
        shortened = dict.fromkeys(["event", "arguments", "data", "answer_schema"]) | {
            "omitted": _IN_JOURNAL
        }
        message = exact_json.dumps(request)
        await self._send(self._names.approvals, event.record.key, message, shortened)

    async def audit(self, event: Event, records: list[AuditRecord]) -> None:
        topic, key = self._names.audit, event.record.key
        messages = (record.model_dump_json().encode() for record in records)
        await asyncio.gather(
            *(self._send(topic, key, message, {"tool": None}) for message in messages)
        )

    async def _send_with_record(self, topic: str, record: Record, message: Any) -> None:
        shortened = {"record": None, "omitted": _AT_POSITION}
        await self._send(topic, record.key, exact_json.dumps(message), shortened)

    async def _send(
        self, topic: str, key: bytes | None, message: bytes, shortened: dict[str, Any]
    ) -> None:
        try:
            await self._sender.send(topic, key, message, _HEADERS)
        except TooLarge:
            whole = exact_json.loads(message, max_depth=exact_json.ENVELOPE_DEPTH)
            usable_key = key if len(key or b"") <= MAX_KEY_BYTES else None
            await self._sender.send(
                topic, usable_key, exact_json.dumps(whole | shortened), _HEADERS
            )
