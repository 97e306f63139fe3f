"""The count of each list at each hop, read off the journal."""

from collections.abc import Iterable
from typing import Any

from stepline.schemas.wire.messages import RecordCounts, Verdict
from stepline.state.journal.entries import Entry

# The entry that says which records the final answer names.
CITED = "answer/cited"


def counts(entries: Iterable[Entry]) -> list[RecordCounts]:
    journal = {entry.path: entry for entry in entries}
    firsts = [e for e in journal.values() if e.kind == "fit" and e.path.endswith("/fit1")]
    return [_count(first, journal) for first in firsts]


def _count(first: Entry, journal: dict[str, Entry]) -> RecordCounts:
    name, step = first.value["list"], first.path.removesuffix("/fit1")
    own = [e for e in journal.values() if e.kind in ("fit", "batch") and e.value["list"] == name]
    done = [e.value for e in own if e.path.endswith("/done")]
    shown_as = [e.value["as"] for e in own if e.kind == "fit"][-1]
    if shown_as == "batches":
        in_requests = sum(batch["count"] for batch in done)
    else:
        turns = (e.value for e in journal.values() if e.kind == "model" and "cause" not in e.value)
        in_requests = max(
            (turn["sent"].get("records", {}).get(name, 0) for turn in turns), default=0
        )
    call, cited = journal.get(step), journal.get(CITED)
    judged = sum(len(batch.get("verdicts", ())) for batch in done)
    return RecordCounts(
        source=name,
        step=step,
        at_source=len(call.value["source"]["ids"]) if call else first.value["count"],
        after_contract=first.value["count"],
        in_requests=in_requests,
        in_answer=judged or (len(cited.value.get(name, ())) if cited else 0),
        shown_as=shown_as,
    )


def verdicts(entries: Iterable[Entry]) -> list[Verdict]:
    done = [e for e in entries if e.kind == "batch" and "verdicts" in e.value]
    return [
        Verdict(source=entry.value["list"], id=record_id, verdict=verdict)
        for entry in sorted(done, key=_in_list_order)
        for record_id, verdict in entry.value["verdicts"].items()
    ]


def _in_list_order(entry: Entry) -> tuple[Any, ...]:
    return entry.value["list"], len(entry.path), entry.path
