"""Adds to a task's journal what the model was shown of each entry, under today's screening."""

import contextlib
from typing import Any

from stepline.agents import stored_tasks
from stepline.agents.prompting import documents
from stepline.agents.prompting.attachments import Shown
from stepline.schemas.definitions.app import App
from stepline.schemas.errors import BusinessError, StepFailed, UnusableJournal
from stepline.schemas.wire import files
from stepline.state.journal.entries import Entry
from stepline.tools.policy.screening import Screen


def annotated(app: App, task: dict[str, Any]) -> dict[str, Any]:
    journal, screen = task["journal"], Screen(app.screening)
    for entry in journal:  # A page has no use for megabytes of base64.
        entry["value"] = files.replace_files(entry["value"], _in_short)
    if not any(entry["path"].partition("/")[0] == "turn1" for entry in journal):
        return task
    for entry in journal:
        kind, value = entry["kind"], entry["value"]
        if kind == "event":
            with contextlib.suppress(UnusableJournal):
                event = stored_tasks.stored_event(task["task_id"], Entry("", kind, value, 0))
                admissions = (e["value"] for e in journal if e["kind"] == "memory")
                event.memory = next(admissions, dict[str, Any]()).get("before", {})
                entry["shown"] = documents.of_event(
                    screen, event, Shown(files.replace_files(event.data, _in_short))
                )
        elif not entry["path"].startswith("turn"):
            continue
        elif kind == "tool" and "source" not in value:
            entry["shown"] = documents.of_result(screen, value, Shown(value["data"]))
        elif kind == "failure" and "tool" in value:
            error = StepFailed(value["reason"], cause=value["cause"])
            error = BusinessError(value["error"], value["data"]) if "error" in value else error
            entry["shown"] = documents.of_error(screen, error, app.tools.get(value["tool"]))
    return task


def _in_short(file: dict[str, Any]) -> dict[str, Any]:
    media_type = file["$file"].partition(";")[0].removeprefix("data:")[:100]
    return {"file": file.get("name"), "media_type": media_type}
