"""Builds the record for an event, in the format that the manual gives for any Kafka client."""

from collections.abc import Mapping
from typing import Any

from stepline.schemas.errors import ExpressionError, SteplineError
from stepline.schemas.support import Expression, clock, exact_json, expressions
from stepline.schemas.wire import events

from .kafka import Outgoing

_LONGEST = {"key": events.MAX_KEY_BYTES, "event ID": events.MAX_EVENT_ID_CHARS}


def label(name: str, value: Any) -> bytes | None:
    """A key, ID, user or tenant, as bytes."""
    if value is None:
        return None
    try:
        if type(value) is str and 0 < len(encoded := value.encode()) <= events.MAX_LABEL_CHARS:
            return encoded
    except UnicodeEncodeError:
        raise SteplineError(f"The {name} is not UTF-8.") from None
    if isinstance(value, bool) or not isinstance(value, bytes | str | int | float) or value == "":
        raise SteplineError(f"The {name} must be text or a number, and not empty.")
    encoded = value if isinstance(value, bytes) else str(value).encode()
    if len(encoded) > (limit := _LONGEST.get(name, events.MAX_LABEL_CHARS)):
        raise SteplineError(f"The {name} is longer than {limit} bytes.")
    return encoded


def by_rules(rules: Mapping[str, Expression | None], variables: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, rule in rules.items():
        try:
            found |= {} if rule is None else {name: expressions.evaluate(rule, variables)}
        except ExpressionError as error:
            raise SteplineError(f"The rule for {name} failed: {error}.") from None
        if isinstance(found.get(name), float) and abs(found[name]) >= 2**53:
            raise SteplineError(f"The rule for {name} gave a number too large to be exact.")
    return found


def cloudevent_headers(attributes: Mapping[str, str], event_id: str, at: int) -> dict[str, str]:
    if not (attributes.get("source") and attributes.get("type")):
        raise SteplineError("A CloudEvent needs 'source' and 'type'.")
    given = {"specversion": "1.0", "time": clock.to_text(at), **attributes, "id": event_id}
    return {f"ce_{name}": text for name, text in given.items()}


def event_record(
    topic: str,
    data: Any,
    *,
    key: Any = None,
    event_id: Any = None,
    user: Any = None,
    tenant: Any = None,
    traceparent: str | None = None,
    headers: Mapping[str, str] = {},
) -> Outgoing:
    """`data` in bytes is taken as encoded already."""
    is_trace = traceparent and events.TRACEPARENT.fullmatch(traceparent.encode(errors="replace"))
    named = {name: text.encode(errors="replace") for name, text in headers.items()} | {
        events.EVENT_ID_HEADER: label("event ID", event_id),
        "stepline-user": label("user", user),
        "stepline-tenant": label("tenant", tenant),
        "traceparent": label("traceparent", traceparent) if is_trace else None,
    }
    value = data if isinstance(data, bytes) else exact_json.dumps(data)
    return Outgoing(topic, label("key", key), value, [(n, v) for n, v in named.items() if v])
