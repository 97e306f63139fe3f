"""Says in one line what a journal entry holds."""

import re

from stepline.schemas.support import clock
from stepline.state.journal import codec, entries

from .output import shown, to_json

_BOOKKEEPING = re.compile(r"/published\d+|.+/(published|posted)")


def is_bookkeeping(path: str) -> bool:
    """Whether the entry only notes that something has been sent to Kafka or a webhook."""
    return bool(_BOOKKEEPING.fullmatch(path))


def describe(entry: entries.Entry, limit: int) -> str:
    if isinstance(entry, entries.Failure | entries.FailedAttempt | entries.Finding):
        return shown(entry.reason)
    return "" if (text := _text(entry)) is None else shown(text, limit)


def _text(entry: entries.Entry) -> object:
    match entry:
        case entries.ModelTurn(cause=str()):
            return f"{entry.cause}; it is sent again in smaller parts"
        case entries.ModelTurn():
            calls = [f"{call['name']}({call['arguments']})" for call in entry.calls]
            return f"calls {', '.join(calls)}" if calls else f"says {entry.text}"
        case entries.Fit():
            sizes = f" of {to_json(entry.batches)}" if entry.batches else ""
            return f"{entry.count} of {entry.name} go as {entry.form}{sizes}"
        case entries.Page():
            return f"{len(entry.ids)} records"
        case entries.Asked():
            return f"{entry.tool}({to_json(entry.arguments)}): " * bool(entry.tool) + entry.reason
        case entries.CallResult():
            return f"{entry.tool} gave {to_json(entry.data)}"
        case entries.Created():
            return entry.record.get("value")
        case entries.Remembered():
            return entry.skip[1] if entry.skip else "admitted" if entry.data is None else entry.data
        case entries.Joined():
            values = (str(later["record"].get("value")) for later in entry.events)
            return ", ".join(values) or "no more came"
        case entries.Timer():
            return f"waits until {clock.to_text(entry.until)}"
        case entries.Delegated():
            return f"starts {entry.task_id} with {to_json(entry.data)}"
        case entries.Returned():
            return f"the child is {entry.status}"
        case entries.TakenOver():
            return f"its worker had stopped; {entry.value} goes on"
        case entries.Elapsed():
            return "a timer of asyncio's went off"
        case entries.Ended():
            return entry.status
        case entries.Intent():
            return f"about to send {to_json(entry.arguments)}"
    return codec.value_of(entry)
