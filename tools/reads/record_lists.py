"""Finds a list of records and their IDs, in a reply or in an event."""

from collections.abc import Container
from typing import Any

from stepline.schemas.definitions import RecordList
from stepline.schemas.errors import BrokenContract, Violation
from stepline.schemas.support.shapes import json_type
from stepline.tools.contracts.pointers import require

MAX_ID_CHARS = 256


def read(records: RecordList, body: Any) -> tuple[list[Any], list[str]]:
    """The records, and their IDs as text, so that 7 and "7" are one."""
    items, at = require(body, records.items), f"{records.items}/*"
    if not isinstance(items, list):
        raise BrokenContract(Violation(records.items, "array", json_type(items)))
    ids = [require(item, records.id, at) for item in items]
    for found in ids:
        if json_type(found) not in ("string", "integer") or not 0 < len(str(found)) <= MAX_ID_CHARS:
            expected = f"an integer, or 1 to {MAX_ID_CHARS} characters"
            raise BrokenContract(Violation(at + records.id, expected, json_type(found)))
    return items, list(map(str, ids))


def total(records: RecordList, body: Any) -> int | None:
    if records.total is None:
        return None
    stated = require(body, records.total)
    if json_type(stated) != "integer":
        raise BrokenContract(Violation(records.total, "integer", json_type(stated)))
    return int(stated)


def repeated(ids: list[str], earlier: Container[str] = ()) -> list[str]:
    seen: set[str] = set()
    found = []
    for record_id in ids:
        if record_id in seen or record_id in earlier:
            found.append(record_id)
        seen.add(record_id)
    return found
