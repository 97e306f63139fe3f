"""Walks a task's records from their source to its answer, and names the hop that lost any."""

from typing import Any

from stepline.agents.models import integrity
from stepline.agents.records import ledger
from stepline.schemas.wire.messages import RecordCounts
from stepline.state.journal import Journal, entries

Report = dict[str, Any]

_HOP_OF_CAUSE = {
    "context_overflow": "window",
    "truncated_at_gateway": "gateway",
    "truncated_at_server": "server",
    "output_cut_off": "answer",
    "records_unanswered": "answer",
}
_ADVICE = {
    "source": "Compare the source's paging, and what this identity may see, with another account.",
    "contract": "A page or a record breaks the contract. See `stepline contracts`.",
    "request": "Something changed the request after it was built. Check the model's `options`.",
    "window": "It does not fit. Raise context_tokens, or list fewer fields.",
    "gateway": "Something on the way cuts the body. `stepline drill` finds the size.",
    "server": "The server drops messages to fit its window, or a gateway shortens them. "
    "`stepline drill` tells a cap on tokens from a cap on bytes.",
    "answer": "The model received the records, but its answer was incomplete.",
}


def diagnose(journal: Journal) -> Report:
    lists = [_follow(counts, journal) for counts in ledger.counts(journal)]
    requests = list(map(_request, journal.all(entries.AboutModel)))
    return {"lost": _first_loss(journal), "lists": lists, "requests": requests}


def _first_loss(journal: Journal) -> Report | None:
    failures = [(e.path, e.cause, e.reason, e.incident or {}) for e in journal.all(entries.Failure)]
    for outcome in (ended.outcome for ended in journal.all(entries.Ended)):
        failures.append(("outcome", str(outcome.cause), str(outcome.reason), {}))
    for step, cause, reason, incident in failures:
        if hop := incident.get("hop") or _HOP_OF_CAUSE.get(cause):
            return incident | {"hop": hop, "step": step, "reason": reason, "advice": _ADVICE[hop]}
    return None


def _follow(counts: RecordCounts, journal: Journal) -> Report:
    below = f"{counts.step}/"
    fits = [fit for fit in journal.all(entries.Fit) if fit.path.startswith(below)]
    batches = [batch for batch in journal.all(entries.Batch) if batch.path.startswith(below)]
    call = journal.find(counts.step, entries.CallResult)
    source = call.source if call else None
    ids = source["ids"] if source else fits[0].ids
    received = _received(counts, ids, fits, journal)
    used = {*ledger.cited(journal, counts.source), *(i for b in batches for i in b.verdicts)}
    marks = [batch.path.rpartition("/")[2] for batch in batches]
    return counts.model_dump() | {
        "stated_total": source and source["total"],
        "is_counted": source is None or source["is_counted"],
        "pages": source and source["pages"],
        "identity": source and source["identity"],
        "parameters": source and source["parameters"],
        "choices": [fit.form for fit in fits],
        "batches": {
            "pending": sum(len(fit.batches or ()) for fit in fits) - marks.count("started"),
            "in_progress": marks.count("started") - marks.count("done"),
            "done": marks.count("done"),
        },
        "control_characters": fits[0].control_characters,
        "with_control_characters": fits[0].with_control_characters,
        "never_received": [i for i in ids if i not in received],
        "received_but_not_used": [i for i in ids if i in received and i not in used],
        "capture": _compare_captures(counts, journal, ids),
    }


def _received(
    counts: RecordCounts, ids: list[str], fits: list[entries.Fit], journal: Journal
) -> set[str]:
    """The IDs in requests that passed every check."""
    if counts.shown_as != "batches":
        return set(ids if counts.in_requests else ())
    plan, start, found = next(fit for fit in fits if fit.form == "batches"), 0, set()
    for number, size in enumerate(plan.batches or (), 1):
        if journal.get(f"{plan.path}/batch{number}/done"):
            found.update(ids[start : start + size])
        start += size
    return found


def _compare_captures(counts: RecordCounts, journal: Journal, ids: list[str]) -> Report | None:
    bodies = [turn.sent["body"] for turn in journal.all(entries.AboutModel) if "body" in turn.sent]
    if not bodies:
        return None
    lists = (integrity.lists_in_body(body).get(counts.source, []) for body in bodies)
    sent = {integrity.id_of(record) for records in lists for record in records}
    pages = [
        p for p in journal.all(entries.Page) if p.parent == counts.step and p.reply is not None
    ]
    return {
        "replies": len(pages),
        "in_replies": sum(len(page.ids) for page in pages) if pages else len(ids),
        "in_requests": len(sent),
        "missing": [record_id for record_id in ids if record_id not in sent],
    }


def _request(turn: entries.AboutModel) -> Report:
    sent = {name: value for name, value in turn.sent.items() if name != "body"}
    usage = turn.usage or {}
    return {"step": turn.path, "model": turn.model, **sent} | {
        "reported_tokens": usage.get("input_tokens"),
        "output_tokens": usage.get("output_tokens"),
        "result": (isinstance(turn, entries.Failure | entries.ModelTurn) and turn.cause) or "ok",
    }
