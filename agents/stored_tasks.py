"""A journal's first entry, which holds the task's event."""

from stepline.schemas.errors import BadEvent, UnusableJournal
from stepline.schemas.support import clock, exact_json
from stepline.schemas.wire import Event, Record, envelopes
from stepline.schemas.wire.identity import Identity
from stepline.state.journal import codec
from stepline.state.journal.entries import EVENT, Created, Entry, Json
from stepline.state.store import NEWEST_FORMAT, NewTask

_NOBODY = Identity()


def fingerprint_of(event: Event) -> str:
    """Tells a duplicate from another event with the same ID."""
    return exact_json.digest(event.data)[:16]


def new_task(event: Event, version: str, max_queue: int = 0, now: int = 0) -> NewTask:
    record, now = event.record.to_json(), now or clock.now_ms()
    created = Created(path=EVENT, at=now, id=event.id, version=version, record=record)
    if event.identity != _NOBODY:
        created.identity = event.identity.to_json()
    if event.task_type:
        created.task_type = event.task_type
    if event.delegation:
        created.delegation, created.format = event.delegation, NEWEST_FORMAT
    fingerprint, trace_id = fingerprint_of(event), (event.parent or [""])[0]
    stored = (codec.encode(created), max_queue, trace_id, created)
    return NewTask(event.id, event.queue_key, fingerprint, *stored, event.subject, event.record)


def stored_event(task_id: str, first: Entry | None) -> Event:
    try:
        if not isinstance(first, Created):
            raise KeyError(EVENT)
        record = Record.from_json(first.record)
        identity = Identity.from_json(first.identity)
        labels = (identity, first.task_type)
        if first.delegation:  # Its data is in no envelope, whatever it looks like.
            data = exact_json.loads(record.value or b"")
            return Event(task_id, first.id, record, data, {}, *labels, delegation=first.delegation)
        return Event(task_id, first.id, record, *envelopes.unwrap(record), *labels)
    except (LookupError, TypeError, ValueError, BadEvent):
        raise UnusableJournal("The journal's event cannot be read. Restore it in Redis.") from None


def joined_event(stored: Json) -> Event:
    """One of the events of a `Joined` entry."""
    return stored_event(stored["task_id"], Created(**stored))
