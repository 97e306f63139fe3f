"""Reasons not to make a call at all. Each raises StepFailed, which tells the model what to do."""

from typing import Any

from stepline.schemas.definitions import Tool
from stepline.schemas.errors import ExpressionError, JsonError, ReadsWithheld, StepFailed
from stepline.schemas.support import exact_json, expressions
from stepline.state.journal import Journal
from stepline.state.journal.entries import (
    STALE,
    UNCONFIRMED,
    VIOLATION,
    CallFailure,
    Failure,
    root_of,
)
from stepline.tools.calls import Call, ReadyTool

_NOT_MADE = ("repeated_call", "missing_prerequisite", STALE)


def first_unconfirmed(journal: Journal) -> Failure | None:
    """The first reply that the task needed and could not confirm."""
    for failure in journal.all(Failure):
        is_optional = isinstance(failure, CallFailure) and failure.optional
        if failure.cause in (UNCONFIRMED, VIOLATION) and not is_optional:
            return failure
    return None


def refuse_write_on_unconfirmed_data(journal: Journal) -> None:
    if failure := first_unconfirmed(journal):
        source = failure.tool if isinstance(failure, CallFailure) else failure.path
        raise StepFailed(
            f"Nothing was sent, because the reply of {source} was not confirmed.",
            cause="writes_blocked",
        )


def require_scope(call: Call, tools: list[Tool]) -> None:
    """For what no check at load can see: a child's narrower scope, or a framework's tool."""
    needed = {scope for tool in tools for scope in tool.scope}
    for scope in sorted(needed - set(call.event.identity.scope)):
        reason = f"{call.name} needs the scope '{scope}', which this task lacks."
        raise StepFailed(reason, cause="out_of_scope")


def require_prerequisites(call: Call, tool: ReadyTool) -> None:
    if missing := [name for name in tool.definition.requires if name not in call.results]:
        reason = f"{call.name} needs a result of {' and '.join(missing)} first."
        raise StepFailed(reason, cause="missing_prerequisite")


def with_bound_arguments(call: Call, tool: ReadyTool) -> dict[str, Any]:
    if not isinstance(call.arguments, dict):
        raise StepFailed(
            "Invalid arguments: they must be one JSON object", cause="invalid_arguments"
        )
    arguments = dict(call.arguments)
    for name, rule in tool.definition.bind.items():
        if name in arguments:
            reason = f"Invalid arguments: '{name}' is set for you; leave it out."
            raise StepFailed(reason, cause="invalid_arguments")
        try:
            value = exact_json.round_trip(expressions.evaluate(rule, call.variables()))[1]
        except ReadsWithheld as error:
            raise error.broken_contract() from None
        except (ExpressionError, JsonError) as error:
            problem = error.missing if isinstance(error, ExpressionError) else "no JSON"
            reason = f"The rule that binds '{name}' failed: {problem}."
            raise StepFailed(reason, cause="unbound_argument") from None
        if value is not None:
            arguments[name] = value
    return arguments


def refuse_repeat(call: Call, tool: ReadyTool, earlier: list[str], window_seconds: float) -> None:
    """`earlier` has the paths of the model's previous calls with this tool and these arguments."""
    journal = call.run.journal
    # Measured to when the model asked, since a call may have waited long for its turn.
    turn = journal.get(root_of(call.path))
    for path in reversed(earlier if window_seconds and not tool.definition.next_event else []):
        entry = journal.get(path)
        if isinstance(entry, Failure) and entry.cause in _NOT_MADE:
            continue
        if entry and turn and turn.at - entry.at >= window_seconds * 1000:
            return
        # After a write, the same read may have a new answer.
        if entry and tool.definition.effect == "read" and journal.wrote_since(entry):
            return
        reason = f"{call.name} has just been called with these arguments, and was not called again."
        raise StepFailed(reason, cause="repeated_call")
