"""What an earlier run of a task was told, for a replay to be told again."""

from collections.abc import Sequence
from typing import Any

from stepline.schemas.errors import Refused, StepFailed
from stepline.schemas.support import exact_json, secrets
from stepline.state.journal.entries import (
    CallFailure,
    CallResult,
    Entry,
    Failure,
    Intent,
    Result,
    StepResult,
)

from .calls import Call, ReadyTool

KEY_CHARS = 12


def calls_in(entries: Sequence[Entry]) -> list[CallResult | CallFailure]:
    return [e for e in entries if isinstance(e, CallResult | CallFailure) and e.key]


def in_order(
    calls: Sequence[CallResult | CallFailure], *, with_ok: bool = False
) -> list[dict[str, Any]]:
    """By round, since parallel calls end in any order. A call that was retried counts once."""
    ended = {call.path: call for call in calls}.values()
    ordered = sorted(ended, key=lambda c: (c.round, exact_json.digest(c.tool, c.arguments)))
    return [
        {"tool": call.tool, "arguments": call.arguments}
        | ({"ok": isinstance(call, CallResult)} if with_ok else {})
        for call in ordered
    ]


def earlier_write(call: Call) -> Result | None:
    """The result that this very write had before the task was run again."""
    for entry in reversed(calls_in(call.run.journal.before_replay)):
        if isinstance(entry, CallResult) and entry.key == call.idempotency_key[:KEY_CHARS]:
            return Result(data=entry.data, done_by=call.event.task_id)
    return None


def reason_to_ask(call: Call) -> str | None:
    """Why a write of a replayed task needs approval."""
    journal = call.run.journal
    if journal.replay is None:
        return None
    intents = (entry for entry in journal.before_replay if isinstance(entry, Intent))
    if any(intent.key == call.idempotency_key for intent in intents):
        return "An earlier generation tried this very write, and it may have happened."
    if journal.replay.send_writes:
        return None
    if not journal.replay.history_known:
        return "This is a replay, and what the task wrote before is no longer known."
    # A rerun that found a write done has a result for it too, under the same key.
    done = {
        entry.key: exact_json.dumps(entry.edited_to or entry.arguments).decode()
        for entry in reversed(calls_in(journal.before_replay))
        if isinstance(entry, CallResult) and entry.tool == call.name
    }.values()
    before = f"It has called {call.name} before, with {', '.join(done)}" if done else "This is new"
    return secrets.brief(f"The task is being replayed. {before}.")


class Recording:
    """Answers a shadow run's calls and steps, so that nothing but the model is reached."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._calls = calls_in(entries)[::-1]
        self._steps = {e.path: e for e in entries if isinstance(e, StepResult | Failure)}
        self.unrecorded: list[dict[str, Any]] = []

    def answer(self, call: Call, tool: ReadyTool, proposed: Any) -> Result | CallFailure | None:
        """None lets the call go on to its tool."""
        own = [entry for entry in self._calls if entry.tool == call.name]
        same = [e for e in own if e.key == call.idempotency_key[:KEY_CHARS]]
        content = exact_json.digest(proposed)
        for entry in same or (e for e in own if exact_json.digest(e.arguments) == content):
            return (
                CallFailure(**entry.given())
                if isinstance(entry, CallFailure)
                else Result(**entry.given())
            )
        tool.check(call.arguments)
        self.unrecorded.append({"tool": call.name, "arguments": proposed})
        if tool.definition.effect == "read":
            raise StepFailed("The tool is not available for these arguments.", cause="not_recorded")
        # A reworded write seems to go as the original did, so that the run can be compared.
        results = (entry.data for entry in own if isinstance(entry, CallResult))
        return Result(data=next(results, tool.contract.placeholder))

    def step(self, path: str) -> Any:
        entry = self._steps.get(path)
        if entry is None:
            self.unrecorded.append({"step": path})
            raise Refused("nothing was recorded for it")
        if isinstance(entry, Failure):
            raise Refused(entry.reason)
        return entry.value
