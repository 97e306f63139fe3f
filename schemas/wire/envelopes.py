"""Unwraps a record's JSON: plain, CloudEvents in either Kafka mode, or Confluent-framed."""

import base64
from typing import Any

from stepline.schemas.errors import BadEvent, JsonError
from stepline.schemas.support import exact_json

from . import framing
from .records import Record

_REQUIRED_ATTRIBUTES = ("specversion", "id", "source", "type")


def text_headers(record: Record) -> dict[str, str]:
    return {
        name.lower(): value.decode(errors="backslashreplace")
        for name, value in record.headers
        if value is not None
    }


def refuse_other_framing(record: Record) -> None:
    """Avro's bytes for 25 are also JSON's for 2, so only an object or an array is taken as JSON."""
    found = None if record.origin else framing.split(record, "value")
    if found and found[1][:1] not in (b"{", b"["):
        raise _needs_registry(found[0])


def _needs_registry(schema_id: object) -> BadEvent:
    return BadEvent(
        "unsupported_encoding",
        f"The value names schema {schema_id} of a schema registry, and is no JSON object or "
        "array. Set STEPLINE_SCHEMA_REGISTRY to read Avro or Protobuf.",
    )


def unwrap(record: Record) -> tuple[Any, dict[str, Any]]:
    """The event's data, and its CloudEvents attributes if it has any."""
    headers = text_headers(record)
    content_type = headers.get("content-type", "").lower()
    value = record.value or b""
    if content_type.startswith("application/cloudevents"):
        return _structured(_parse(value))
    if "ce_specversion" in headers:
        attributes = {name[3:]: text for name, text in headers.items() if name.startswith("ce_")}
        if content_type:
            attributes["datacontenttype"] = headers["content-type"]
        return _parse(value), _checked(attributes)
    data = _parse(value)
    # Console producers and bridges often send a structured event without its header.
    if isinstance(data, dict) and all(name in data for name in _REQUIRED_ATTRIBUTES):
        return _structured(data)
    return data, {}


def _parse(value: bytes) -> Any:
    if not value:
        raise BadEvent("not_json", "The value is empty. Publish a JSON document.")
    framed = value[0] == 0 and len(value) > framing.PREFIX_BYTES
    try:
        return exact_json.loads(value[framing.PREFIX_BYTES :] if framed else value)
    except JsonError as error:
        if framed:
            raise _needs_registry(int.from_bytes(value[1 : framing.PREFIX_BYTES])) from None
        raise BadEvent("not_json", f"The value is not usable JSON: {error}.") from None


def _structured(envelope: Any) -> tuple[Any, dict[str, Any]]:
    if not isinstance(envelope, dict):
        raise BadEvent(
            "bad_cloudevent", "Expected one CloudEvent. Publish a batch as one record per event."
        )
    data, encoded = envelope.pop("data", None), envelope.pop("data_base64", None)
    attributes = _checked({name: value for name, value in envelope.items() if value is not None})
    if encoded is None:
        return data, attributes
    try:
        return _parse(base64.b64decode(encoded, validate=True)), attributes
    except (ValueError, TypeError):
        raise BadEvent("bad_cloudevent", "The event's data_base64 is not base64.") from None


def _checked(attributes: dict[str, Any]) -> dict[str, Any]:
    for name in _REQUIRED_ATTRIBUTES:
        if not attributes.get(name) or not isinstance(attributes[name], str):
            raise BadEvent("bad_cloudevent", f"The CloudEvent needs '{name}' as non-empty text.")
    return attributes
