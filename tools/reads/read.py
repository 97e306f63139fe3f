"""A read: from the cache or the tool, page by page if need be, and past a person if it must."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from stepline.schemas.definitions.tool import Approval
from stepline.schemas.errors import BrokenContract, Violation
from stepline.schemas.support import exact_json
from stepline.schemas.wire import files
from stepline.state.journal.entries import Asked, Result
from stepline.tools import questions
from stepline.tools.calls import Call, ReadyTool
from stepline.tools.contracts.check import with_files
from stepline.tools.downstream import attempts
from stepline.tools.kinds.invoker import RawReply

from . import cache, paging

T = TypeVar("T")


async def read(call: Call, tool: ReadyTool) -> Result:
    tool.check(call.arguments)
    question = f"{call.path}/confirmation{call.run.journal.generation}"
    if not call.run.journal.get(question):
        if cached := await cache.get(call, tool):
            return cached
        try:
            result, doubts = await fetch(call, tool)
        except BrokenContract as error:
            if not (tool.definition.contract and tool.definition.contract.on_failure == "ask"):
                raise
            result, doubts = Result(data=None), error.violations
        if not doubts:
            await cache.put(call, tool, result)
            return result
        await _ask(call, tool, question, result.data, doubts)
    return await _confirmed(call, question)


async def fetch(
    call: Call, tool: ReadyTool, *, url: str | None = None, retry: bool = True
) -> tuple[Result, list[Violation]]:
    """The result, and the broken rules that a person may overrule."""

    async def request(path: str, check: Callable[[RawReply], T], place: dict[str, Any]) -> T:
        # A server that honours keys on reads would repeat the first page.
        key = exact_json.digest(call.idempotency_key, place)[:32] if place else call.idempotency_key

        async def attempt() -> T:
            own = dataclasses.replace(call, idempotency_key=key) if place else call
            async with attempts.prepared(own, tool) as go:
                return await go.send(check, **{"url": url} | place)

        return await (
            tool.breaker.call(call.run, path, attempt, policy=call.execution)
            if retry
            else attempt()
        )

    def check_whole(reply: RawReply) -> tuple[Result, list[Violation]]:
        variables = call.variables()
        edition, body = tool.contract.open(reply, variables)
        data = with_files(edition.apply(body, variables), reply)
        if files.may_be_in(data):  # One that is too large must not reach the journal.
            files.replace_files(data, files.opened)
        return Result(data=data), edition.broken_rules(body, variables, "ask")

    if tool.definition.records:
        return await paging.read_all(call, tool, tool.definition.records, request), []
    return await request(call.path, check_whole, {})


async def _ask(call: Call, tool: ReadyTool, path: str, data: Any, doubts: list[Violation]) -> None:
    reason = f"The reply could not be confirmed: {BrokenContract(*doubts)}."
    schema = tool.contract.result_schema
    await call.ask(
        Asked(path=path, kind="confirmation", data=data, reason=reason, answer_schema=schema),
        call.run.journal.now_ms() + int(Approval().expires_seconds * 1000),
    )


async def _confirmed(call: Call, path: str) -> Result:
    why = f"the reply of {call.name} needs confirming; see `stepline approvals list`"
    asked, decision = await questions.answer(call.run, path, why)
    if not (decision and decision.approved):
        actual = "a rejection" if decision else "no answer in time"
        raise BrokenContract(Violation("", "a person's confirmation", actual))
    data = decision.data if "data" in decision.model_fields_set else asked.data
    return Result(data=data, confirmed_by=decision.by)
