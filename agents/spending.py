"""What a task's entries cost, as the rows that the store adds up by day."""

from collections.abc import Sequence

import orjson

from stepline.schemas.wire import Event
from stepline.state.journal.entries import AboutCall, AboutModel, CallFailure, CallResult, Entry

# A row is named by task type, tenant, kind and name. Its last number is kept as a maximum.
COLUMNS = {
    "task": ("tasks", ""),
    "model": (
        *("model_calls", "input_tokens", "output_tokens", "cached_tokens", "lost_calls"),
        *("cache_write_tokens", ""),
    ),
    "tool": ("tool_calls", "result_bytes", "largest_result_bytes"),
}


def rows(event: Event, entries: Sequence[Entry], tasks: int = 1) -> list[bytes]:
    sums = {("task", ""): [tasks, 0]}
    for entry in entries:
        if isinstance(entry, AboutModel) and entry.usage:
            row = sums.setdefault(("model", entry.model), [0] * len(COLUMNS["model"]))
            for place, column in enumerate(COLUMNS["model"]):
                row[place] += entry.usage.get(column, 0)
        elif isinstance(entry, AboutCall) and entry.usage:
            # A model can make up any number of names.
            unknown = isinstance(entry, CallFailure) and entry.cause == "unknown_tool"
            row = sums.setdefault(("tool", "" if unknown else entry.tool), [0, 0, 0])
            size = entry.size if isinstance(entry, CallResult) else 0
            row[:] = row[0] + 1, row[1] + size, max(row[2], size)
    labels = (event.task_type, event.identity.tenant)
    return [
        part
        for name, row in sums.items()
        for part in (orjson.dumps(labels + name), " ".join(map(str, row)).encode())
    ]
