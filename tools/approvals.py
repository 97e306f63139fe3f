"""The second confirmation of a write."""

from typing import Any

from stepline.schemas import clock, expressions
from stepline.schemas.errors import StepFailed
from stepline.schemas.tool_definition import Approval
from stepline.state.run import Wait
from stepline.tools.calls import Call, ReadyTool


async def approved_arguments(call: Call, tool: ReadyTool) -> Any:
    """The arguments that may be sent. Parks the task while a person decides.

    A call's path fixes its tool and arguments, so a decision cannot apply to any other call.
    """
    journal = call.run.journal
    # A retried task keeps an approval, but asks again after a rejection or an expiry.
    for generation in range(1, journal.generation):
        earlier = journal.get(f"{call.path}/approval{generation}/answer")
        if earlier and earlier.value and earlier.value["approved"]:
            return earlier.value.get("arguments", call.arguments)

    path = f"{call.path}/approval{journal.generation}"
    # A request that was made stands, even if today's definition would not have made it.
    asked = journal.get(path)
    if asked is None:
        approval = tool.definition.approval
        reason = _reason_to_ask(call, approval) if approval else None
        if approval is None or reason is None:
            return call.arguments
        request = {
            "id": path,
            "kind": "approval",
            "tool": call.name,
            "arguments": call.arguments,
            "reason": reason,
            "group": approval.group,
            "asked_at": clock.to_text(journal.now_ms()),
            "expires_at": clock.to_text(journal.now_ms() + int(approval.expires_seconds * 1000)),
            "answer_schema": tool.invoker.parameters,
        }
        asked = await call.run.record(path, "request", request)

    expires = clock.from_text(asked.value["expires_at"])
    wait = Wait(f"{call.name} needs approval; see `stepline approvals list`", expires, asked.value)
    decision = await call.run.receive(path, wait)
    if decision is None:
        raise StepFailed("Nobody approved the call in time; it was not sent.", cause="expired")
    if not decision["approved"]:
        reason = decision.get("reason") or "no reason was given"
        raise StepFailed(f"A person rejected the call: {reason}", cause="rejected")
    return decision.get("arguments", call.arguments)


def _reason_to_ask(call: Call, approval: Approval) -> str | None:
    if approval.unless is None:
        return "Every call of this tool needs approval."
    rule = getattr(approval.unless, "__name__", approval.unless)
    try:
        if expressions.holds(approval.unless, call.variables()):
            return None
    except expressions.ExpressionError as error:
        return f"The rule `{rule}` could not be evaluated: {error}."
    return f"The call is outside the rule `{rule}`."
