"""The one place where a journal entry becomes JSON, and JSON an entry."""

import contextlib
from typing import Any, get_type_hints

import orjson

from stepline.schemas.errors import UnusableJournal
from stepline.schemas.support import exact_json
from stepline.state.store import NEWEST_FORMAT

from . import entries
from .entries import Bare, Entry

_TYPES: dict[tuple[str, str], type[Entry]] = {
    (found.KIND, found.TOLD_BY): found
    for found in vars(entries).values()
    if isinstance(found, type) and issubclass(found, Entry) and hasattr(found, "KIND")
}
_VARIANTS = {
    kind: [(name, own) for (of, name), own in _TYPES.items() if of == kind and name]
    for kind, _ in _TYPES
}
# Fields whose stored names are Python's own words.
_STORED_AS = {"size": "bytes", "name": "list", "form": "as"}
_READ_AS = {stored: name for name, stored in _STORED_AS.items()}
_REQUIRED = {
    kind: {name for name in get_type_hints(kind) if not hasattr(kind, name)}
    for kind in _TYPES.values()
}


def value_of(entry: Entry) -> Any:
    return entry.value if isinstance(entry, Bare) else _as_stored(entry.given())


def _as_stored(fields: dict[str, Any]) -> dict[str, Any]:
    if _STORED_AS.keys().isdisjoint(fields):
        return fields
    return {_STORED_AS.get(name, name): value for name, value in fields.items()}


def from_value(kind: str, value: Any, **envelope: Any) -> Entry:
    """Raises LookupError, TypeError or AttributeError if the value does not fit the kind."""
    plain = _TYPES[kind, ""]
    if issubclass(plain, Bare):
        return plain(value=value, **envelope)
    told = next((own for name, own in _VARIANTS[kind] if name in value), plain)
    if not _READ_AS.keys().isdisjoint(value.keys()):
        value = {_READ_AS.get(name, name): item for name, item in value.items()}
    if not value.keys() >= _REQUIRED[told]:
        raise KeyError(*(_REQUIRED[told] - value.keys()))
    return told(**value, **envelope)


def encode(entry: Entry) -> bytes:
    """Also replaces its fields with what a resumed task would read, so that both agree."""
    if isinstance(entry, Bare):
        value, entry.value = exact_json.round_trip(entry.value)
    else:
        given = entry.given()
        value, copy = exact_json.round_trip(_as_stored(given))
        entry.__dict__.update(zip(given, copy.values(), strict=True))
    stored = {"v": entry.format, "path": entry.path, "kind": entry.KIND, "at": entry.at}
    if entry.duration_ms:
        stored["ms"] = entry.duration_ms
    if entry.usage:
        stored["usage"] = entry.usage
    if entry.branch:
        stored["branch"] = entry.branch
    stored["value"] = orjson.Fragment(value)
    return exact_json.dumps_trusted(stored)


def decode(raw: bytes, index: int = 0) -> Entry:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        stored = exact_json.load_stored(raw)
        if isinstance(version := stored["v"], int) and version > NEWEST_FORMAT:
            raise UnusableJournal(
                f"Journal entry {index} has format {version}. Run a newer Stepline."
            )
        path, at = stored["path"], stored["at"]
        if version in (1, 2, 3) and isinstance(path, str) and isinstance(at, int):
            took = {"duration_ms": stored.get("ms", 0), "usage": stored.get("usage")}
            took |= {"branch": stored.get("branch", ""), "format": version}
            return from_value(
                stored["kind"], stored["value"], path=path, at=at, index=index, **took
            )
    # Without its first entry, the event, a task cannot even be given an outcome.
    fix = "Restore it in Redis, or cancel the task" if index else "Restore it in Redis"
    raise UnusableJournal(f"Journal entry {index} cannot be read. {fix}.")
