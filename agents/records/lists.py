"""A list of records as a model may see it: masked, and each with its ID."""

import copy
from dataclasses import dataclass, field
from typing import Any

from jsonpointer import set_pointer

from stepline.agents.models.integrity import id_of
from stepline.agents.prompting.documents import CONTROL_CHARACTER
from stepline.schemas.definitions import RecordList
from stepline.schemas.errors import RecordsLost, Violation
from stepline.tools.policy.screening import Screen
from stepline.tools.reads import record_lists


@dataclass(slots=True)
class Listing:
    name: str
    # The step below which its fitting and batches are journaled.
    path: str
    key_fields: list[str]
    records: dict[str, Any] = field(default_factory=dict)
    is_search: bool = False
    is_suspect: bool = False
    # What the model is told beside the records, such as that more exist.
    remarks: dict[str, Any] = field(default_factory=dict)

    def take(self, ids: list[str], items: list[Any], screen: Screen) -> None:
        for record_id, item in zip(ids, items, strict=True):
            shown, suspect = screen.apply(item)
            self.records[record_id] = _with_id(record_id, shown)
            self.is_suspect |= suspect

    def slimmed(self) -> dict[str, Any]:
        kept = {*self.key_fields}
        return {
            record_id: _with_id(record_id, {k: v for k, v in record.items() if k in kept})
            for record_id, record in self.records.items()
        }

    def control_characters(self) -> dict[str, int]:
        counts = {i: _control_characters(record) for i, record in self.records.items()}
        return {record_id: count for record_id, count in counts.items() if count}


def _control_characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(
            map(
                _control_characters, [*value, *value.values()] if isinstance(value, dict) else value
            )
        )
    return len(CONTROL_CHARACTER.findall(value)) if isinstance(value, str) else 0


def _with_id(record_id: str, record: Any) -> Any:
    if id_of(record) == record_id:
        return record
    if isinstance(record, dict) and "record_id" not in record:
        return {"record_id": record_id, **record}
    return {"record_id": record_id, "value": record}


def split_event(spec: RecordList, data: Any) -> tuple[Any, list[str], list[Any]]:
    """The event without its list, and that list's IDs and records. Raises BrokenContract."""
    items, ids = record_lists.read(spec, data)
    total = record_lists.total(spec, data)
    details = {"hop": "source", "at_source": len(ids), "expected": total}
    if repeated := record_lists.repeated(ids):
        violation = Violation(spec.items, "each ID once", "a duplicate ID")
        raise RecordsLost(violation, **details, ids=repeated)
    if total not in (None, len(ids)):
        violation = Violation(spec.items, "as many records as the stated total", "another number")
        raise RecordsLost(violation, **details, ids=[])
    if not spec.items:
        return None, ids, items
    rest = copy.deepcopy(data, {id(items): []})
    return set_pointer(rest, spec.items, "(see records)"), ids, items
