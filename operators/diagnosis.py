"""Walks a task's records from their source to its answer, and names the hop that lost any."""

from collections.abc import Sequence
from typing import Any

from stepline.agents.models import integrity
from stepline.agents.records import ledger
from stepline.schemas.wire.messages import RecordCounts
from stepline.state.journal.entries import Entry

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


def diagnose(journal: Sequence[Entry], outcome: Report | None) -> Report:
    """`journal` holds the entries that stand, without those that a retry has superseded."""
    by_path = {entry.path: entry for entry in journal}
    loss = _first_loss(journal, outcome)
    turns = [e for e in journal if e.kind in ("model", "failure") and "sent" in e.value]
    lists = [_follow(counts, by_path, turns) for counts in ledger.counts(journal)]
    return {"lost": loss, "lists": lists, "requests": [_request(entry) for entry in turns]}


def _first_loss(journal: Sequence[Entry], outcome: Report | None) -> Report | None:
    failures = [(e.path, e.value) for e in journal if e.kind == "failure"]
    if outcome and outcome["cause"]:
        failures.append(("outcome", outcome))
    for step, failure in failures:
        incident: Report = failure.get("incident", {})
        hop = incident.get("hop") or _HOP_OF_CAUSE.get(failure["cause"])
        if hop:
            found = {"hop": hop, "step": step, "reason": failure["reason"], "advice": _ADVICE[hop]}
            return incident | found
    return None


def _follow(counts: RecordCounts, journal: dict[str, Entry], turns: list[Entry]) -> Report:
    first = journal[f"{counts.step}/fit1"].value
    call = journal.get(counts.step)
    source = call.value["source"] if call else first
    own = [e for e in journal.values() if e.path.startswith(f"{counts.step}/")]
    received = _received(counts, source["ids"], own)
    cited = journal[ledger.CITED].value.get(counts.source, []) if ledger.CITED in journal else []
    used = {*cited, *(i for e in own if e.kind == "batch" for i in e.value.get("verdicts", ()))}
    marks = [e.path.rpartition("/")[2] for e in own if e.kind == "batch"]
    planned = sum(len(e.value.get("batches", ())) for e in own if e.kind == "fit")
    return counts.model_dump() | {
        "stated_total": source.get("total"),
        "is_counted": source.get("is_counted", True),
        "pages": source.get("pages"),
        "identity": source.get("identity"),
        "parameters": source.get("parameters"),
        "choices": [e.value["as"] for e in own if e.kind == "fit"],
        "batches": {
            "pending": planned - marks.count("started"),
            "in_progress": marks.count("started") - marks.count("done"),
            "done": marks.count("done"),
        },
        "control_characters": first.get("control_characters", 0),
        "with_control_characters": first.get("with_control_characters", []),
        "never_received": [i for i in source["ids"] if i not in received],
        "received_but_not_used": [i for i in source["ids"] if i in received and i not in used],
        "capture": _compare_captures(counts.source, own, turns, source["ids"]),
    }


def _received(counts: RecordCounts, ids: list[str], own: list[Entry]) -> set[str]:
    """The IDs in requests that passed every check."""
    if counts.shown_as != "batches":
        return set(ids if counts.in_requests else ())
    plan = next(e for e in own if e.kind == "fit" and e.value["as"] == "batches")
    paths, start, found = {entry.path for entry in own}, 0, set()
    for number, size in enumerate(plan.value["batches"], 1):
        if f"{plan.path}/batch{number}/done" in paths:
            found.update(ids[start : start + size])
        start += size
    return found


def _compare_captures(
    name: str, own: list[Entry], turns: list[Entry], ids: list[str]
) -> Report | None:
    bodies = [turn.value["sent"]["body"] for turn in turns if "body" in turn.value["sent"]]
    if not bodies:
        return None
    sent = {
        integrity.id_of(r) for body in bodies for r in integrity.lists_in_body(body).get(name, [])
    }
    pages = [e.value for e in own if e.kind == "page" and "reply" in e.value]
    return {
        "replies": len(pages),
        "in_replies": sum(len(page["ids"]) for page in pages) if pages else len(ids),
        "in_requests": len(sent),
        "missing": [record_id for record_id in ids if record_id not in sent],
    }


def _request(entry: Entry) -> Report:
    sent = {name: value for name, value in entry.value["sent"].items() if name != "body"}
    usage = entry.usage or {}
    return {"step": entry.path, "model": entry.value["model"], **sent} | {
        "reported_tokens": usage.get("input_tokens"),
        "output_tokens": usage.get("output_tokens"),
        "result": entry.value.get("cause", "ok"),
    }
