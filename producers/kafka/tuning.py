"""The client settings that STEPLINE_KAFKA_OPTIONS passes through, and their defaults."""

import re
from typing import Any, Literal

from aiokafka import codec

from stepline.schemas import settings
from stepline.schemas.errors import SteplineError

Kind = Literal["admin", "consumer", "producer"]

# Event Hubs closes a connection at a larger request, and after 240 idle seconds.
REQUEST_BYTES = 1_046_528
_DEFAULTS = {
    "client_id": "stepline",
    "connections_max_idle_ms": 180_000,
    "metadata_max_age_ms": 180_000,
}
_EVENT_HUBS = {"max_request_size": REQUEST_BYTES, "request_timeout_ms": 60_000}
_OF_ALL = (*_DEFAULTS, "request_timeout_ms", "retry_backoff_ms")
# The others would touch a guarantee, or have settings of their own.
_NAMES = {
    "admin": _OF_ALL,
    "consumer": (*_OF_ALL, "client_rack", "fetch_max_bytes", "max_partition_fetch_bytes"),
    "producer": (*_OF_ALL, "compression_type", "linger_ms", "max_batch_size", "max_request_size"),
}
_TEXTS = ("client_id", "client_rack", "compression_type")
_SMALLEST_REQUEST = 65_536


def for_client(kind: Kind, servers: str, own: dict[str, Any]) -> dict[str, Any]:
    given = (_EVENT_HUBS if ".servicebus." in servers else {}) | _given()
    return _DEFAULTS | own | {name: value for name, value in given.items() if name in _NAMES[kind]}


def _given() -> dict[str, Any]:
    known = sorted({name for names in _NAMES.values() for name in names})
    given: dict[str, Any] = {}
    for spelling, text in pairs_in("STEPLINE_KAFKA_OPTIONS").items():
        name = spelling.replace(".", "_")
        if name not in known:
            raise SteplineError(
                f"STEPLINE_KAFKA_OPTIONS cannot set '{name}'. It takes: {', '.join(known)}."
            )
        if name not in _TEXTS and not (re.fullmatch(r"[0-9]{1,10}", text) and int(text) < 2**31):
            raise SteplineError(
                f"In STEPLINE_KAFKA_OPTIONS, {name} takes a whole number, up to {2**31 - 1}."
            )
        given[name] = text if name in _TEXTS else int(text)
    if given.get("max_request_size", _SMALLEST_REQUEST) < _SMALLEST_REQUEST:
        raise SteplineError(f"Set max_request_size to {_SMALLEST_REQUEST} or more.")
    if (compression := given.pop("compression_type", "none")) != "none":
        if not getattr(codec, f"has_{compression}", bool)():
            raise SteplineError("compression_type takes none, gzip, lz4, snappy or zstd.")
        given["compression_type"] = compression
    return given


def pairs_in(variable: str) -> dict[str, str]:
    items = (settings.variable(variable) or "").replace("\n", ",").split(",")
    found = [item.partition("=") for item in items if item.strip()]
    if not all(name.strip() and value.strip() for name, _, value in found):
        raise SteplineError(f"{variable} takes NAME=VALUE, with commas between several.")
    return {name.strip(): value.strip() for name, _, value in found}
