"""Adds to a task's journal what the model was shown of each entry, under today's screening."""

import contextlib
from typing import Any

from stepline.agents import stored_tasks
from stepline.agents.prompting import documents
from stepline.agents.prompting.attachments import Shown
from stepline.agents.relatives.arrivals import BURST
from stepline.schemas.definitions import App
from stepline.schemas.errors import BusinessError, StepFailed, UnusableJournal
from stepline.schemas.wire import files
from stepline.state.journal import codec
from stepline.state.journal.entries import CallFailure, CallResult, Created, Joined, Remembered
from stepline.tools.policy.screening import Screen


def annotated(app: App, task: dict[str, Any]) -> dict[str, Any]:
    journal, screen = task["journal"], Screen(app.screening)
    for entry in journal:  # A page has no use for megabytes of base64.
        entry["value"] = files.replace_files(entry["value"], _in_short)
    if not any(entry["path"].partition("/")[0] == "turn1" for entry in journal):
        return task
    entries = [codec.from_value(raw["kind"], raw["value"], path=raw["path"]) for raw in journal]
    for raw, entry in zip(journal, entries, strict=True):
        if isinstance(entry, Created):
            with contextlib.suppress(UnusableJournal):
                event = stored_tasks.stored_event(task["task_id"], entry)
                event.memory = next(
                    (e.before or {} for e in entries if isinstance(e, Remembered)), {}
                )
                bursts = (e for e in entries if isinstance(e, Joined) and e.path.startswith(BURST))
                later = (own for e in bursts if not e.is_repeat for own in e.events)
                event.joined = list(map(stored_tasks.joined_event, later))
                data = files.replace_files(
                    event.all_data if event.joined else event.data, _in_short
                )
                describe = documents.of_burst if event.joined else documents.of_event
                raw["shown"] = describe(screen, event, Shown(data))
        elif not entry.path.startswith("turn"):
            continue
        elif isinstance(entry, CallResult) and entry.source is None:
            raw["shown"] = documents.of_result(screen, entry, Shown(entry.data))
        elif isinstance(entry, CallFailure):
            error = StepFailed(entry.reason, cause=entry.cause)
            error = BusinessError(entry.error, entry.data) if entry.error else error
            raw["shown"] = documents.of_error(screen, error, app.tools.get(entry.tool))
    return task


def _in_short(file: dict[str, Any]) -> dict[str, Any]:
    media_type = file["$file"].partition(";")[0].removeprefix("data:")[:100]
    return {"file": file.get("name"), "media_type": media_type}
