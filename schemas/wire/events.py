"""Decides what a record is to an agent: a task, something to skip, or a dead letter."""

import contextlib
import hashlib
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypedDict

from jsonpointer import JsonPointer

from stepline.schemas.definitions import Agent
from stepline.schemas.errors import BadEvent, ExpressionError, ShapeError
from stepline.schemas.support import Expression, Shape, brief, describe, exact_json, expressions

from . import envelopes, subjects, task_ids
from .identity import Identity
from .records import Record

EVENT_ID_HEADER = "stepline-event-id"
MAX_KEY_BYTES = 4096
MAX_EVENT_ID_CHARS = 1024
MAX_LABEL_CHARS = 256
TRACEPARENT = re.compile(rb"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}")


class Delegation(TypedDict):
    """The tasks above a child."""

    parent: str
    root: str
    depth: int


@dataclass
class Event:
    task_id: str
    id: str
    record: Record
    data: Any
    attributes: dict[str, Any]
    identity: Identity = field(default_factory=Identity)
    task_type: str | None = None
    # The key's memory before this event, once the task has been admitted.
    memory: dict[str, Any] = field(default_factory=dict)
    delegation: Delegation | None = None
    # The later events of its key that its task has taken so far.
    joined: list["Event"] = field(default_factory=list)

    @property
    def queue_key(self) -> bytes | None:
        """A child knows its parent's key, but runs within its parent's turn."""
        return None if self.delegation else self.record.key

    @property
    def subject(self) -> str:
        return subjects.of(self.identity.user, self.record.key)

    @property
    def all_data(self) -> list[Any]:
        return [self.data, *(later.data for later in self.joined)]

    @cached_property
    def parent(self) -> tuple[str, str] | None:
        """The producer's trace and span, if the event carries them."""
        if not (self.record.headers or self.attributes):
            return None
        carried = [value for name, value in self.record.headers if name.lower() == "traceparent"]
        for value in (*carried, str(self.attributes.get("traceparent", "")).encode()):
            if value and (match := TRACEPARENT.match(value)):
                return match[1].decode(), match[2].decode()
        return None

    @cached_property
    def trace_id(self) -> str:
        """The producer's trace, or else one that stays the same across takeovers."""
        return (self.parent or task_ids.split(self.task_id)[2:])[0]

    def span_id(self, generation: int, path: str = "") -> str:
        """The same on every worker, so that one trace survives crashes and waits."""
        return hashlib.sha256(f"{self.task_id} {generation} {path}".encode()).hexdigest()[:16]

    def traceparent(self, generation: int, path: str = "") -> str:
        return f"00-{self.trace_id}-{self.span_id(generation, path)}-01"

    @property
    def variables(self) -> dict[str, Any]:
        return _variables(self.record, self.data, self.attributes)


def _variables(record: Record, data: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    headers = envelopes.text_headers(record)
    return {"event": data, "key": record.key_text, "attributes": attributes, "headers": headers}


def stated_subject(record: Record) -> str:
    """Judging by the record's headers and key alone."""
    headers = envelopes.text_headers(record)
    return subjects.of(headers.get("stepline-user") or headers.get("ce_user"), record.key)


class Intake:
    def __init__(self, agent_id: str, agent: Agent) -> None:
        self._agent_id = agent_id
        self._agent = agent
        self._shape = Shape(source) if (source := agent.event_schema or agent.event_type) else None
        self._id_fields = [JsonPointer(pointer) for pointer in agent.event_id]

    def read(self, record: Record) -> Event | None:
        """The event, or None if the filter passes it over. Raises BadEvent."""
        self.check_size(record)
        envelopes.refuse_other_framing(record)
        data, attributes = envelopes.unwrap(record)
        # The filter comes first: a shared topic carries events that this agent's schema rejects.
        seen = _variables(record, data, attributes)
        is_tick = self.is_tick(record)
        if not (is_tick or self._wanted(seen)):
            return None
        self.typed(data)
        if self._agent.memory and not record.key:
            raise BadEvent("no_key", "The agent keeps a memory per key. Publish with a key.")
        stated = None if is_tick else attributes.get("id") or self._named_id(data)
        stated = stated or seen["headers"].get(EVENT_ID_HEADER)
        event_id = stated or _positional_id(record)
        if len(event_id) > MAX_EVENT_ID_CHARS:
            raise BadEvent("bad_event_id", f"The ID is over {MAX_EVENT_ID_CHARS} characters long.")
        task_id = task_ids.make(self._agent_id, record.key, attributes.get("source", ""), event_id)
        task_type = _label("task_type", self._agent.task_type, seen)
        return Event(task_id, event_id, record, data, attributes, self._identity(seen), task_type)

    def is_tick(self, record: Record) -> bool:
        return self._agent.schedule is not None and record.topic not in self._agent.topics

    def tenant_of(self, record: Record) -> str | None:
        """Asked of every record before its turn, so it reads the value only if it must."""
        rule = self._agent.identity.tenant
        if record.size > self._agent.max_event_bytes:
            return None
        try:
            if rule is None and b'"specversion"' not in (record.value or b""):
                headers = envelopes.text_headers(record)
                return headers.get("stepline-tenant") or headers.get("ce_tenant")
            return self._identity(_variables(record, *envelopes.unwrap(record))).tenant
        except BadEvent:
            return None

    def subject_of(self, record: Record) -> str:
        """For a record that may be no event. If its user cannot be read, that is its key."""
        with contextlib.suppress(BadEvent):
            self.check_size(record)
            identity = self._identity(_variables(record, *envelopes.unwrap(record)))
            return subjects.of(identity.user, record.key)
        return stated_subject(record)

    def _identity(self, seen: dict[str, Any]) -> Identity:
        rules = self._agent.identity

        def label(name: str, rule: Expression | None) -> str | None:
            stated = seen["headers"].get(f"stepline-{name}") or seen["attributes"].get(name)
            return _label(f"identity.{name}", rule, seen, stated)

        return Identity(
            label("user", rules.user), label("tenant", rules.tenant), tuple(rules.scope)
        )

    def typed(self, data: Any) -> Any:
        try:
            return self._shape.parse(data) if self._shape else data
        except Exception as error:  # A model's own validators can raise anything.
            problem = brief(str(error)) if isinstance(error, ShapeError) else describe(error)
            raise BadEvent("invalid_event", f"The event breaks event_schema: {problem}") from None

    def check_size(self, record: Record) -> None:
        if record.size > self._agent.max_event_bytes:
            raise BadEvent(
                "too_large",
                f"The record has {record.size} bytes. Send a reference instead of the content, "
                f"or raise max_event_bytes from {self._agent.max_event_bytes}.",
            )
        if len(record.key or b"") > MAX_KEY_BYTES:
            raise BadEvent("too_large", f"The key has more than {MAX_KEY_BYTES} bytes.")

    def _wanted(self, seen: dict[str, Any]) -> bool:
        if self._agent.filter is None:
            return True
        try:
            return expressions.holds(self._agent.filter, seen)
        except ExpressionError as error:
            raise BadEvent(
                "filter_error",
                f"The filter failed: {error}. Guard optional fields with has(event.name).",
            ) from None

    def _named_id(self, data: Any) -> str | None:
        parts = []
        for pointer in self._id_fields:
            value = pointer.resolve(data, None) if isinstance(data, dict | list) else None
            if value == "" or isinstance(value, bool) or not isinstance(value, str | int | float):
                raise BadEvent(
                    "bad_event_id",
                    f"event_id names {pointer.path}, but the event has no text or number there.",
                )
            parts.append(str(value))
        return exact_json.dumps(parts).decode() if len(parts) > 1 else next(iter(parts), None)


def _label(
    name: str, rule: Expression | None, seen: dict[str, Any], default: Any = None
) -> str | None:
    if rule is None and default is None:
        return None
    cause = "bad_task_type" if name == "task_type" else "bad_identity"
    try:
        value = default if rule is None else expressions.evaluate(rule, seen)
    except ExpressionError as error:
        raise BadEvent(cause, f"The rule {name} failed: {error}.") from None
    usable = isinstance(value, str | int) and not isinstance(value, bool)
    if not (usable and 0 < len(str(value)) <= MAX_LABEL_CHARS and str(value).isprintable()):
        expected = f"a whole number, or 1 to {MAX_LABEL_CHARS} printable characters"
        raise BadEvent(cause, f"{name} must be {expected}.")
    return str(value)


def _positional_id(record: Record) -> str:
    return f"{record.topic}:{record.partition}:{record.offset}:{record.fingerprint}"
