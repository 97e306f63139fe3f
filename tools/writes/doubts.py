"""Finds out whether a write with an unknown result happened: by its lookup, or from a person."""

import dataclasses
from typing import Any

from stepline.schemas.definitions.tool import Lookup
from stepline.schemas.errors import (
    BrokenContract,
    ExpressionError,
    Refused,
    RefusedByServer,
    StepFailed,
    Uncertain,
)
from stepline.schemas.support import clock, expressions
from stepline.schemas.support.secrets import brief
from stepline.schemas.support.shapes import Shape
from stepline.state.runs.run import Wait
from stepline.tools import questions
from stepline.tools.calls import Call, ReadyTool
from stepline.tools.writes.intents import Intents

_LOOKUP_FAULTS = (
    ExpressionError,
    StepFailed,
    Refused,
    Uncertain,
    BrokenContract,
    ValueError,
)


async def settle(call: Call, tool: ReadyTool | None, intents: Intents) -> dict[str, Any] | None:
    """The write's result if it happened. If it did not, the journal now says so."""
    inherited = intents.inherited
    sent = (inherited or intents.doubtful[-1].value)["arguments"]
    result = await _find_out(dataclasses.replace(call, arguments=sent), tool, intents)
    return result | {"done_by": inherited["task_id"]} if result and inherited else result


async def _find_out(call: Call, tool: ReadyTool | None, intents: Intents) -> dict[str, Any] | None:
    run = call.run
    doubt = intents.get("doubt") or await intents.mark(
        "doubt", "its worker stopped mid-call, or Redis lost the result"
    )
    # Until then, a frozen worker may still send it, or a slow server may still apply it.
    last_chance = max(doubt.at, intents.doubtful[-1].value["send_by"])
    settled_at = last_chance + int(call.execution.settle_seconds * 1000)
    reason = f"The result is unknown: {doubt.value['reason']}."

    if tool and tool.definition.lookup and not intents.get("unknown"):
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
                await run.park(Wait(again, settled_at))
            await intents.mark("absent", "the lookup did not find it")
            return None

    answer = await _ask_person(call, tool, intents.path("unknown"), reason, settled_at)
    if answer["happened"]:
        return {"data": answer["result"], "confirmed_by": answer["by"]}
    await run.sleep_until(settled_at, f"{call.name} will be sent again once it has settled")
    await intents.mark("absent", f"{answer['by']} said that it did not happen")
    return None


async def _look_up(call: Call, tool: ReadyTool, lookup: Lookup, path: str) -> dict[str, Any] | None:
    try:
        reply = await call.ask_helper(path, lookup.tool, lookup.arguments, call.variables())
    except RefusedByServer as refusal:
        if refusal.status == lookup.absent_status:
            return None
        raise
    variables = call.variables(result=reply)
    if lookup.found and not expressions.holds(lookup.found, variables):
        return None
    result = expressions.evaluate(lookup.result, variables) if lookup.result else reply
    return {"data": Shape(tool.contract.result_schema).parse(result), "confirmed_by": "lookup"}


async def _ask_person(
    call: Call, tool: ReadyTool | None, path: str, reason: str, settled_at: int
) -> Any:
    approval = tool.definition.approval if tool else None
    await questions.record(
        call.run,
        path,
        None,
        **call.as_question(),
        kind="unknown_write",
        reason=reason,
        group=approval.group if approval else None,
        idempotency_key=call.idempotency_key,
        settles_at=clock.to_text(settled_at),
        answer_schema=tool.contract.result_schema if tool else {},
    )
    why = f"{call.name} may or may not have happened; answer with `stepline tasks resolve`"
    return (await questions.answer(call.run, path, why))[1]
