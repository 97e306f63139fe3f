"""Looks on Kafka for an event that has no task, and says why it has none."""

import contextlib
import json
from typing import Any

from stepline.operators.servers import Servers
from stepline.producers.kafka import topics
from stepline.schemas.definitions import App
from stepline.schemas.errors import BadEvent
from stepline.schemas.support import clock
from stepline.schemas.wire import Intake, Record
from stepline.tools.formats.decoding import DecodingIntake

from .letters import Letters

# Of each agent's topics: the newest records, and as many of the oldest that have not been read.
RECORDS_SEARCHED = 20_000
_MOST_FOUND = 20


async def find(servers: Servers, letters: Letters, app: App, text: str) -> list[dict[str, Any]]:
    reader, found = await servers.reader(), list[dict[str, Any]]()
    await letters.refresh()
    for name, agent in app.agents.items():
        intake = DecodingIntake(app.agent_id(name), agent, servers.store.vault)
        # Without these, a record that was passed over still shows its ID.
        plain = dict.fromkeys(("filter", "event_schema", "handler", "memory"))
        lenient = Intake(app.agent_id(name), agent.model_copy(update=plain))
        committed = await topics.group_offsets(reader.admin, app.kafka_names(name).group)
        bounds = await reader.bounds(app.sources(name))
        for tp, offsets in bounds.items():
            share = RECORDS_SEARCHED // len(bounds)
            newest = offsets[-share:]
            unread = max(committed[tp].offset if tp in committed else 0, offsets.start)
            for part in (range(unread, min(unread + share, newest.start)), newest):
                async for batch in reader.scan({tp: part}, skip_damaged=True):
                    decoded = [await _decoded(intake, record) for record in batch]
                    for record in (r for r in decoded if _is_meant(r, text, lenient)):
                        fate = await _fate(servers, intake, record, is_read=record.offset < unread)
                        about: dict[str, Any] = {
                            "agent": name,
                            "at": clock.to_text(record.timestamp),
                        }
                        about |= {"position": record.position, "key": record.key_text}
                        found += [about | fate | {"letter": letters.about(record.position)}] * bool(
                            fate
                        )
                        if len(found) >= _MOST_FOUND:
                            return found
    return found


async def _decoded(intake: DecodingIntake, record: Record) -> Record:
    with contextlib.suppress(BadEvent):
        return await intake.decoded(record)
    return record


def _is_meant(record: Record, text: str, lenient: Intake) -> bool:
    if record.key_text == text or text == ":".join(map(str, record.position.values())):
        return True
    places = (record.value, *(value for _, value in record.headers))
    spellings = (text.encode(errors="replace"), json.dumps(text)[1:-1].encode())
    if not any(spelling in place for place in places if place for spelling in spellings):
        return False
    with contextlib.suppress(BadEvent):
        return (event := lenient.read(record)) is not None and event.id == text
    return True  # Its ID cannot be read, and it holds the text.


async def _fate(
    servers: Servers, intake: DecodingIntake, record: Record, *, is_read: bool
) -> dict[str, Any]:
    try:
        event = await intake.load(record)
    except BadEvent as error:
        if await servers.store.vault.covers(intake.subject_of(record), record):
            return {"fate": "erased"}
        return {"fate": "bad", "reason": str(error)}
    if event is None:
        return {"fate": "filtered"}
    if await servers.store.status(event.task_id):
        return {}
    if await servers.store.vault.covers(event.subject, event.record):
        return {"fate": "erased"}
    return {"fate": "forgotten" if is_read else "not_read_yet"}
