"""Reads the audit trail off a journal, so that the two cannot disagree."""

from collections.abc import Iterator, Sequence
from typing import Any

from stepline.schemas.support import clock
from stepline.schemas.wire import Event, task_ids
from stepline.schemas.wire.messages import AuditRecord, Decision
from stepline.state.journal.entries import (
    Answered,
    Asked,
    CallFailure,
    CallResult,
    Check,
    Entry,
    Intent,
    Published,
    Replayed,
    Retried,
)

_AUDITED = (Asked, CallResult, CallFailure, Check, Intent)
_AUDITED_TYPES = frozenset(_AUDITED)
# A retry or a replay follows an outcome, before which the trail was published.
_MARKS = (Published, Retried, Replayed)
_REFUSALS = frozenset(
    {
        *("unknown_tool", "invalid_arguments", "unbound_argument", "missing_prerequisite"),
        *("repeated_call", "writes_blocked", "over_budget", "no_identity", "host_not_allowed"),
        *("rejected", "expired", "abandoned", "no_business_key", "stale", "out_of_scope"),
        "erased",
    }
)


def trail(event: Event, entries: Sequence[Entry], start: int = 0) -> Iterator[AuditRecord]:
    questions = {entry.path: entry for entry in entries if isinstance(entry, Asked)}
    for index, entry in enumerate(entries[start:], start):
        about = questions.get(entry.parent) if isinstance(entry, Answered) else entry
        if isinstance(about, _AUDITED) and (described := _describe(entry)):
            decision = entry.decision if isinstance(entry, Answered) else None
            yield AuditRecord(
                id=f"{event.task_id}:{index}",
                at=clock.to_text(entry.at),
                task_id=event.task_id,
                agent=task_ids.split(event.task_id)[0],
                trace_id=event.trace_id,
                **event.identity.to_json(),
                step=entry.path,
                tool=about.tool,
                round=about.round,
                action=described[0],
                result=described[1],
                by=decision.by if decision else None,
            )


def unpublished(event: Event, entries: Sequence[Entry]) -> list[AuditRecord]:
    if _AUDITED_TYPES.isdisjoint(map(type, entries)):
        return []
    marks = [n for n, entry in enumerate(entries) if isinstance(entry, _MARKS)]
    return list(trail(event, entries, max(marks, default=0)))


def _describe(entry: Entry) -> tuple[Any, str] | None:
    """The action and its result."""
    match entry:
        case CallResult():
            return "call", "already_done" if entry.done_by else "cached" if entry.cached else "ok"
        case CallFailure() | Check():
            return "refusal" if entry.cause in _REFUSALS else "call", entry.cause or "ok"
        case Intent(tool=str()):
            return "call", "sending"
        case Asked():
            return "request", entry.kind
        case Answered(decision=None):
            return "decision", "expired"
        case Answered(decision=Decision(happened=bool(happened))):
            return "decision", "happened" if happened else "did_not_happen"
        case Answered(decision=Decision(approved=approved)):
            return "decision", "approved" if approved else "rejected"
    return None
