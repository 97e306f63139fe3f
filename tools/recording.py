"""What an earlier run of a task was told, for a replay to be told again."""

from collections.abc import Sequence
from typing import Any

from stepline.schemas.errors import Refused, StepFailed
from stepline.schemas.support import exact_json, secrets
from stepline.state.journal.entries import Entry
from stepline.tools.calls import Call, ReadyTool

KEY_CHARS = 12


def calls_in(entries: Sequence[Entry]) -> list[Entry]:
    return [e for e in entries if e.kind in ("tool", "failure") and "key" in e.value]


def earlier_write(call: Call) -> dict[str, Any] | None:
    """The result that this very write had before the task was run again."""
    for entry in reversed(calls_in(call.run.journal.before_replay)):
        if entry.kind == "tool" and entry.value["key"] == call.idempotency_key[:KEY_CHARS]:
            return {"data": entry.value["data"], "done_by": call.event.task_id}
    return None


def reason_to_ask(call: Call) -> str | None:
    """Why a write of a replayed task needs approval."""
    journal = call.run.journal
    if journal.replay is None:
        return None
    intents = (entry.value for entry in journal.before_replay if entry.kind == "intent")
    if any(intent["key"] == call.idempotency_key for intent in intents):
        return "An earlier generation tried this very write, and it may have happened."
    if journal.replay["send_writes"]:
        return None
    if not journal.replay["history_known"]:
        return "This is a replay, and what the task wrote before is no longer known."
    done = [
        exact_json.dumps(entry.value["arguments"]).decode()
        for entry in calls_in(journal.before_replay)
        if entry.kind == "tool" and entry.value["tool"] == call.name
    ]
    before = f"It has called {call.name} before, with {', '.join(done)}" if done else "This is new"
    return secrets.brief(f"The task is being replayed. {before}.")


class Recording:
    """Answers a shadow run's calls and steps, so that nothing but the model is reached."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._calls = calls_in(entries)[::-1]
        self._steps = {e.path: e for e in entries if e.kind in ("step", "failure")}
        self.unrecorded: list[dict[str, Any]] = []

    def answer(self, call: Call, tool: ReadyTool, proposed: Any) -> tuple[str, dict[str, Any]]:
        """The kind and value of the call's entry."""
        own = [entry for entry in self._calls if entry.value["tool"] == call.name]
        same = [e for e in own if e.value["key"] == call.idempotency_key[:KEY_CHARS]]
        content = exact_json.digest(proposed)
        for entry in same or (e for e in own if exact_json.digest(e.value["arguments"]) == content):
            return entry.kind, entry.value
        tool.check(call.arguments)
        self.unrecorded.append({"tool": call.name, "arguments": proposed})
        if tool.definition.effect == "read":
            raise StepFailed("The tool is not available for these arguments.", cause="not_recorded")
        # A reworded write seems to go as the original did, so that the run can be compared.
        results = (entry.value["data"] for entry in own if entry.kind == "tool")
        return "tool", {"data": next(results, tool.contract.placeholder)}

    def step(self, path: str) -> Any:
        entry = self._steps.get(path)
        if entry is None:
            self.unrecorded.append({"step": path})
            raise Refused("nothing was recorded for it")
        if entry.kind == "failure":
            raise Refused(entry.value["reason"])
        return entry.value
