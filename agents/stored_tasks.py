"""A journal's first and last entries: the task's event and its outcome."""

from typing import Any

from stepline.schemas.errors import BadEvent, UnusableJournal
from stepline.schemas.support import clock, exact_json
from stepline.schemas.wire import envelopes
from stepline.schemas.wire.events import Event
from stepline.schemas.wire.identity import Identity
from stepline.schemas.wire.records import Record
from stepline.state.journal.entries import Entry
from stepline.state.store import NewTask

EVENT, OUTCOME = "/event", "/outcome"
_NOBODY = Identity()


def new_task(event: Event, version: str, max_queue: int = 0) -> NewTask:
    stored = {"id": event.id, "version": version, "record": event.record.to_json()}
    if event.identity != _NOBODY:
        stored["identity"] = event.identity.to_json()
    if event.task_type:
        stored["task_type"] = event.task_type
    return NewTask(
        event_id=event.id,
        key=event.record.key,
        fingerprint=exact_json.digest(event.data)[:16],
        first_entry=Entry(EVENT, "event", stored, clock.now_ms()).encode(),
        max_queue=max_queue,
        trace_id=parent[0] if (parent := event.parent) else "",
    )


def stored_event(task_id: str, first: Entry | None) -> Event:
    try:
        if first is None:
            raise KeyError(EVENT)
        record = Record.from_json(first.value["record"])
        identity = Identity.from_json(first.value.get("identity", {}))
        labels = (identity, first.value.get("task_type"))
        return Event(task_id, first.value["id"], record, *envelopes.unwrap(record), *labels)
    except (LookupError, TypeError, ValueError, BadEvent):
        raise UnusableJournal("The journal's event cannot be read. Restore it in Redis.") from None


def message_in(outcome: Entry) -> dict[str, Any]:
    return dict(exact_json.loads(outcome.value["message"], max_depth=exact_json.ENVELOPE_DEPTH))
