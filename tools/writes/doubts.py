"""Finds out whether a write with an unknown result happened: by its lookup, or from a person."""

import dataclasses

from stepline.schemas import errors
from stepline.schemas.definitions.tool import Lookup
from stepline.schemas.support import Shape, brief, clock, expressions
from stepline.schemas.wire.messages import Decision
from stepline.state.journal.entries import Absent, Asked, Doubt, Result
from stepline.state.runs import Wait
from stepline.tools import questions
from stepline.tools.calls import Call, ReadyTool

from .intents import Intents

_LOOKUP_FAULTS = (
    errors.ExpressionError,
    errors.StepFailed,
    errors.Refused,
    errors.Uncertain,
    errors.BrokenContract,
    ValueError,
)


async def settle(call: Call, tool: ReadyTool | None, intents: Intents) -> Result | None:
    """The write's result if it happened. If it did not, the journal now says so."""
    inherited = intents.inherited
    sent = inherited["arguments"] if inherited else intents.doubtful[-1].arguments
    result = await _find_out(dataclasses.replace(call, arguments=sent), tool, intents)
    if result and inherited:
        result.done_by = inherited["task_id"]
    return result


async def _find_out(call: Call, tool: ReadyTool | None, intents: Intents) -> Result | None:
    run = call.run
    doubt = intents.get(Doubt) or await intents.mark(
        Doubt, "its worker stopped mid-call, or Redis lost the result"
    )
    # Until then, a frozen worker may still send it, or a slow server may still apply it.
    last_chance = max(doubt.at, intents.doubtful[-1].send_by)
    settled_at = last_chance + int(call.execution.settle_seconds * 1000)
    reason = f"The result is unknown: {doubt.reason}."

    if tool and tool.definition.lookup and not run.journal.get(intents.path("unknown")):
        had_settled = run.journal.now_ms() >= settled_at
        try:
            found = await _look_up(call, tool, tool.definition.lookup, intents.path("lookup"))
        except _LOOKUP_FAULTS as error:
            reason += f" The lookup failed: {brief(str(error))}"
        else:
            if found:
                return found
            if not had_settled:
                again = f"{call.name} will be looked up again"
                await run.waiting.park(Wait(again, settled_at))
            await intents.mark(Absent, "the lookup did not find it")
            return None

    answer = await _ask_person(call, tool, intents.path("unknown"), reason, settled_at)
    if answer.happened:
        return Result(data=answer.result, confirmed_by=answer.by)
    await run.waiting.sleep_until(settled_at, f"{call.name} will be sent again once it has settled")
    await intents.mark(Absent, f"{answer.by} said that it did not happen")
    return None


async def _look_up(call: Call, tool: ReadyTool, lookup: Lookup, path: str) -> Result | None:
    try:
        arguments = expressions.evaluate_all(lookup.arguments, call.variables())
        reply = await call.read_with(call, path, lookup.tool, arguments)
    except errors.RefusedByServer as refusal:
        if refusal.status == lookup.absent_status:
            return None
        raise
    variables = call.variables(result=reply)
    if lookup.found and not expressions.holds(lookup.found, variables):
        return None
    result = reply
    if lookup.result:
        result = expressions.evaluate(lookup.result, variables, may_have_gaps=True)
    return Result(data=Shape(tool.contract.result_schema).parse(result), confirmed_by="lookup")


async def _ask_person(
    call: Call, tool: ReadyTool | None, path: str, reason: str, settled_at: int
) -> Decision:
    approval = tool.definition.approval if tool else None
    question = Asked(
        path=path,
        kind="unknown_write",
        reason=reason,
        group=approval.group if approval else None,
        idempotency_key=call.idempotency_key,
        settles_at=clock.to_text(settled_at),
        answer_schema=tool.contract.result_schema if tool else {},
    )
    await call.ask(question, None)
    why = f"{call.name} may or may not have happened; answer with `stepline tasks resolve`"
    _, decision = await questions.answer(call.run, path, why)
    assert decision, "this question never expires"
    return decision
