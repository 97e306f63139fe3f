"""Debezium's change events, less all that differs when a connector sends one again."""

import contextlib
from typing import Any

from stepline.schemas.errors import BadEvent
from stepline.schemas.support import exact_json

from . import scalars, times

_OF_THE_CONNECTOR = {"version", "snapshot", "sequence", "thread", "xmin", "ts_us", "ts_ns"}
# A snapshot that is begun again reads the same rows at another time and position.
_OF_A_SNAPSHOT = {"connector", "name", "db", "keyspace", "schema", "table", "collection"}
_OF_THE_DELIVERY = {"ts_ms", "ts_us", "ts_ns", "transaction"}


def payload(value: Any) -> Any:
    """Without the envelope of Connect's JSON converter, whose schema gives the values' types."""
    if not (isinstance(value, dict) and value.keys() == {"schema", "payload"}):
        return value
    try:
        return _typed(value["payload"], value["schema"] or {})
    except (ValueError, TypeError, LookupError, AttributeError):
        raise BadEvent("bad_change", "The payload does not fit its envelope's schema.") from None


def _typed(value: Any, schema: dict[str, Any]) -> Any:
    name = schema.get("name")
    if name in times.CONNECT and type(value) is int:
        return times.CONNECT[name].read(value)
    if name == "org.apache.kafka.connect.data.Decimal" and isinstance(value, str):
        return scalars.read_decimal(scalars.BYTES.write(value), int(schema["parameters"]["scale"]))
    if name == "io.debezium.data.VariableScaleDecimal" and isinstance(value, dict):
        return scalars.read_decimal(scalars.BYTES.write(value["value"]), int(value["scale"]))
    if isinstance(value, dict):
        fields = {field["field"]: field for field in schema.get("fields", ())}
        other = schema.get("values", {})
        return {key: _typed(item, fields.get(key, other)) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item, schema.get("items", {})) for item in value]
    return value


def change(value: Any) -> dict[str, Any]:
    source = value.get("source") if isinstance(value, dict) else None
    if not (isinstance(source, dict) and isinstance(value.get("op"), str)):
        raise BadEvent(
            "bad_change",
            "The event has no `op` and `source`. For a topic of flattened rows or of heartbeats, "
            "remove `debezium` from the agent.",
        )
    kept = _OF_A_SNAPSHOT if value["op"] == "r" else source.keys() - _OF_THE_CONNECTOR
    own = {name: item for name, item in value.items() if name not in _OF_THE_DELIVERY}
    source = {name: item for name, item in source.items() if name in kept}
    return {"op": None, "before": None, "after": None} | own | {"source": source}


def readable_key(key: bytes) -> bytes:
    """The value of a primary key, or an object if that has several columns."""
    with contextlib.suppress(ValueError):
        if isinstance(columns := payload(exact_json.loads(key)), dict):
            columns.pop("__dbz__physicalTableIdentifier", None)
            only = next(iter(columns.values())) if len(columns) == 1 else columns
            return only.encode() if isinstance(only, str) else exact_json.dumps(only)
    return key
