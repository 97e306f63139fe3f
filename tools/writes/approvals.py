"""The second confirmation of a write."""

from typing import Any

from stepline.schemas.definitions.tool import Approval
from stepline.schemas.errors import ExpressionError, StepFailed
from stepline.schemas.support import expressions
from stepline.schemas.wire import task_ids
from stepline.state.journal.entries import Answered, Asked
from stepline.state.redis.meters import Window
from stepline.tools import questions, recording
from stepline.tools.calls import PUBLISH_PATH, Call, ReadyTool

_HOUR_MS = 3_600_000


def is_decided(call: Call) -> bool:
    journal = call.run.journal
    path = f"{call.path}/approval{journal.generation}"
    answered = journal.find(f"{path}/answer", Answered)
    return bool(answered.decision) if answered else path in journal.signals


async def withdraw(call: Call) -> None:
    """Take back an open request, whose write a newer event has stopped."""
    journal = call.run.journal
    if journal.get(path := f"{call.path}/approval{journal.generation}"):
        reason = "A newer event has come."
        await journal.answer(path, {"by": "Stepline", "approved": False, "reason": reason})
        await questions.answer(call.run, path, reason)


async def approved_arguments(call: Call, tool: ReadyTool) -> Any:
    """The arguments that may be sent. Parks the task while a person decides.

    A call's path fixes its tool and arguments, so a decision cannot apply to any other call.
    """
    journal = call.run.journal
    # A retried task keeps an approval, but asks again after a rejection or an expiry.
    for generation in range(1, journal.generation + 1):
        path = f"{call.path}/approval{generation}"
        earlier = journal.find(f"{path}/answer", Answered)
        if earlier and earlier.decision and earlier.decision.approved:
            break

    # A request that was made stands, even if today's definition would not have made it.
    if not journal.get(path):
        reason = (
            recording.reason_to_ask(call)
            or _outside_the_rule(call, tool.definition.approval)
            or await _too_many_writers(call)
        )
        if reason is None:
            return call.arguments
        await _ask(call, tool, path, reason)

    why = f"{call.name} needs approval; see `stepline approvals list`"
    asked, decision = await questions.answer(call.run, path, why)
    if decision is None:
        raise StepFailed("Nobody approved the call in time; it was not sent.", cause="expired")
    if not decision.approved:
        reason = decision.reason or "no reason was given"
        raise StepFailed(f"A person rejected the call: {reason}", cause="rejected")
    return asked.arguments if decision.arguments is None else decision.arguments


async def _ask(call: Call, tool: ReadyTool, path: str, reason: str) -> None:
    approval, schema = tool.definition.approval or Approval(), tool.invoker.parameters
    # An approver may no more change a bound argument than the model may.
    bound = {
        name: {"const": call.arguments[name]} if name in call.arguments else False
        for name in tool.definition.bind
    }
    schema = schema | {"properties": schema.get("properties", {}) | bound}
    question = Asked(
        path=path, kind="approval", reason=reason, group=approval.group, answer_schema=schema
    )
    if tool.definition.business_key:  # It shows which requests are for one and the same write.
        question.idempotency_key = call.idempotency_key
    await call.ask(question, call.run.journal.now_ms() + int(approval.expires_seconds * 1000))


def _outside_the_rule(call: Call, approval: Approval | None) -> str | None:
    if approval is None or call.is_approved:
        return None
    if approval.unless is None:
        return "Every call of this tool needs approval."
    rule = getattr(approval.unless, "__name__", approval.unless)
    try:
        if expressions.holds(approval.unless, call.variables()):
            return None
    except ExpressionError as error:
        return f"The rule `{rule}` could not be evaluated: {error}."
    return f"The call is outside the rule `{rule}`."


async def _too_many_writers(call: Call) -> str | None:
    """An agent whose writes come back as events would otherwise answer itself for ever."""
    key, limit = call.event.record.key, call.agent.max_writing_tasks_per_hour
    meters = call.run.journal.store.meters
    if not (key and limit and meters) or call.path == PUBLISH_PATH:
        return None
    event = call.event
    agent_id = task_ids.split(event.task_id)[0]
    # All children of one task count as that task.
    task = event.delegation["root"] if event.delegation else event.task_id
    name = f"writers:{agent_id}:{task_ids.key_hash(key)}"
    wait_ms, _ = await meters.admit(name, task[-12:], [Window("hour", limit, _HOUR_MS, 1)])
    if not wait_ms:
        return None
    return (
        f"{limit} tasks of this key have written within an hour (max_writing_tasks_per_hour). "
        "The agent may be answering its own writes."
    )
