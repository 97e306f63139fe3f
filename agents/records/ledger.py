"""The count of each list at each hop, read off the journal."""

from stepline.schemas.wire.messages import RecordCounts, Verdict
from stepline.state.journal import Journal
from stepline.state.journal.entries import Batch, CallResult, Fit, ModelTurn, Note

# The entry that says which records the final answer names.
CITED = "answer/cited"


def counts(journal: Journal) -> list[RecordCounts]:
    return [_count(fit, journal) for fit in journal.all(Fit) if fit.path.endswith("/fit1")]


def _count(first: Fit, journal: Journal) -> RecordCounts:
    name = first.name
    done = [b for b in journal.all(Batch) if b.name == name and b.path.endswith("/done")]
    shown_as = [fit.form for fit in journal.all(Fit) if fit.name == name][-1]
    sent = (turn.sent.get("records", {}) for turn in journal.all(ModelTurn) if not turn.cause)
    in_turns = max((records.get(name, 0) for records in sent), default=0)
    call = journal.find(first.parent, CallResult)
    return RecordCounts(
        source=name,
        step=first.parent,
        at_source=len(call.source["ids"]) if call and call.source else first.count,
        after_contract=first.count,
        in_requests=sum(batch.count for batch in done) if shown_as == "batches" else in_turns,
        in_answer=sum(len(batch.verdicts) for batch in done) or len(cited(journal, name)),
        shown_as=shown_as,
    )


def cited(journal: Journal, name: str) -> list[str]:
    note = journal.find(CITED, Note)
    return note.value.get(name, []) if note else []


def verdicts(journal: Journal) -> list[Verdict]:
    return [
        Verdict(source=batch.name, id=record_id, verdict=verdict)
        for batch in sorted(journal.all(Batch), key=lambda b: (b.name, len(b.path), b.path))
        for record_id, verdict in batch.verdicts.items()
    ]
