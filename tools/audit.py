"""Reads the audit trail off a journal, so that the two cannot disagree."""

from collections.abc import Iterator, Sequence
from typing import Any

from stepline.schemas.support import clock
from stepline.schemas.wire import task_ids
from stepline.schemas.wire.events import Event
from stepline.schemas.wire.messages import AuditRecord
from stepline.state.journal.entries import PUBLISHED, Entry

_REFUSALS = frozenset(
    {
        *("unknown_tool", "invalid_arguments", "unbound_argument", "missing_prerequisite"),
        *("repeated_call", "writes_blocked", "over_budget", "no_identity", "host_not_allowed"),
        *("rejected", "expired", "abandoned", "no_business_key"),
    }
)


def trail(event: Event, entries: Sequence[Entry], start: int = 0) -> Iterator[AuditRecord]:
    requests = {entry.path: entry.value for entry in entries if entry.kind == "request"}
    for index, entry in enumerate(entries[start:], start):
        if found := _describe(entry, requests):
            about, details = found
            yield AuditRecord(
                id=f"{event.task_id}:{index}",
                at=clock.to_text(entry.at),
                task_id=event.task_id,
                agent=task_ids.split(event.task_id)[0],
                trace_id=event.trace_id,
                **event.identity.to_json(),
                step=entry.path,
                tool=about.get("tool"),
                round=about.get("round"),
                **details,
            )


def unpublished(event: Event, entries: Sequence[Entry]) -> list[AuditRecord]:
    # A retry follows an outcome, before which the trail was published.
    marks = [n for n, entry in enumerate(entries) if entry.kind in (PUBLISHED, "retry", "replay")]
    return list(trail(event, entries, max(marks, default=0)))


def _describe(entry: Entry, requests: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    value = entry.value
    if entry.kind in ("tool", "failure", "check") and "tool" in value:
        result = value.get("cause") or ("cached" if value.get("cached") else "ok")
        return value, {"action": "refusal" if result in _REFUSALS else "call", "result": result}
    if entry.kind == "intent" and "tool" in value:
        return value, {"action": "call", "result": "sending"}
    if entry.kind == "request":
        return value, {"action": "request", "result": value["kind"]}
    if entry.kind == "answer" and (request := requests.get(entry.path.removesuffix("/answer"))):
        return request, {
            "action": "decision",
            "result": _verdict(value),
            "by": value and value["by"],
        }
    return None


def _verdict(answer: dict[str, Any] | None) -> str:
    if answer is None:
        return "expired"
    if "happened" in answer:
        return "happened" if answer["happened"] else "did_not_happen"
    return "approved" if answer["approved"] else "rejected"
