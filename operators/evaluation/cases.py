"""The cases of an evaluation: their form, their file, and how a real task becomes one."""

from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ValidationError, model_validator

from stepline.agents import stored_tasks
from stepline.agents.relatives import arrivals
from stepline.producers.files.formats import read_events
from stepline.schemas.definitions import parts
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import Expression, clock, exact_json, secrets
from stepline.schemas.wire import Event, envelopes
from stepline.state.journal import Journal
from stepline.state.journal.entries import (
    CallFailure,
    CallResult,
    Ended,
    Remembered,
    Replayed,
    StepResult,
)
from stepline.tools.recording import calls_in


class CallFault(parts.Definition):
    cause: str
    reason: str
    # A business error's name and fields.
    error: str | None = None
    data: dict[str, Any] = {}
    optional: bool = False
    message: str | None = None


class GivenResult(parts.Definition):
    """What one call gave, after its contract."""

    tool: str
    arguments: Any = {}
    result: Any = None
    failure: CallFault | None = None
    # For a list of records: their IDs and how they were counted.
    source: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _has_one_ending(self) -> Self:
        if ("result" in self.model_fields_set) == (self.failure is not None):
            raise ValueError("give either 'result' or 'failure'")
        return self


class Case(parts.Definition):
    name: str | None = None
    agent: str | None = None
    event: Any
    # Later events of the key, each after its seconds.
    events: list[tuple[float, Any]] = []
    key: str | None = None
    user: str | None = None
    tenant: str | None = None
    headers: dict[str, str] = {}
    memory: dict[str, Any] = {}
    now: datetime | None = None
    tools: dict[str, Any] = {}
    results: list[GivenResult] = []
    steps: dict[str, Any] = {}
    expect: Annotated[Expression, parts.rule("status", "output", "calls")] = 'status == "completed"'


def read(path: Path) -> dict[str, tuple[int, Case]]:
    """With their lines, by a name that stays the same when lines move."""
    cases, seen = {}, Counter[str]()
    for line, given in read_events(path, "jsonl"):
        try:
            case = Case.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            place = "".join(f"{part}: " for part in problem["loc"])
            message = problem["msg"].removeprefix("Value error, ")
            message = message if isinstance(given, dict) else "a case is a JSON object"
            raise SteplineError(f"{path}:{line}: {place}{message}") from None
        name = case.name or exact_json.digest(case.agent, case.event, case.key)[:8]
        seen[name] += 1
        cases[name if seen[name] == 1 else f"{name} ({seen[name]})"] = (line, case)
    if not cases:
        raise SteplineError(f"{path} holds no case. Write one JSON object per line, with `event`.")
    return cases


def of_task(agent: str, event: Event, journal: Journal) -> dict[str, Any]:
    """It expects the same status, and a call of each tool that the task called."""
    starts = [entry.index for entry in journal.history if isinstance(entry, Replayed)]
    entries = journal.history[max(starts, default=0) :]
    if not isinstance(ended := entries[-1], Ended):
        raise SteplineError(f"The task {event.task_id} has not ended, so it cannot be a case.")
    calls = {call.path: call for call in calls_in(entries)}.values()
    expected = [f'status == "{ended.status}"']
    expected += (
        f"calls.exists(call, call.tool == {exact_json.dumps(tool).decode()} && call.ok)"
        for tool in dict.fromkeys(call.tool for call in calls if isinstance(call, CallResult))
    )
    headers = envelopes.text_headers(event.record) | {
        f"ce_{name}": str(value) for name, value in event.attributes.items()
    }
    case = {
        "name": event.id,
        "agent": agent,
        "events": [
            [(later["at"] - journal.history[0].at) / 1000, stored_tasks.joined_event(later).data]
            for entry in arrivals.kept(entries)
            for later in entry.events
        ],
        "key": event.record.key_text,
        "user": event.identity.user,
        "tenant": event.identity.tenant,
        "headers": {k: v for k, v in headers.items() if k not in ("content-type", "traceparent")},
        "memory": next((e.before for e in journal.history if isinstance(e, Remembered)), None),
        "now": clock.to_text(journal.history[0].at),
        "results": list(map(_given_result, calls)),
        "steps": {e.path: e.value for e in entries if isinstance(e, StepResult)},
        "expect": " && ".join(expected),
    }
    return dict(secrets.scrub({"event": event.data} | {k: v for k, v in case.items() if v}))


def _given_result(call: CallResult | CallFailure) -> dict[str, Any]:
    about = {"tool": call.tool, "arguments": call.arguments}
    if isinstance(call, CallResult):
        return about | {"result": call.data} | ({"source": call.source} if call.source else {})
    fault = {name: value for name in CallFault.model_fields if (value := getattr(call, name))}
    return about | {"failure": fault}
