"""Every tool call passes through here, whatever its kind. This is the order of its checks:

schedule   prerequisites in flight; the cap on calls at once           schedule.py
gates      unconfirmed data, repeats, prerequisites, bound arguments   gates.py
budget     degrade, or ask a person                                    budgets.py
a write    arguments, approval, business key, intent, unknown results  writes.py
a read     arguments, cache, pages, a person's confirmation            read.py
retries    back-off and the breaker                                    retries.py
attempt    credential, quota, request, secrets, contract               attempts.py
journal    the result, from which the audit trail is read              audit.py
"""

import dataclasses
import time
from collections import Counter, defaultdict
from typing import Any

from stepline.schemas.definitions.agent import Agent
from stepline.schemas.errors import (
    BrokenContract,
    BusinessError,
    Declined,
    RecordsLost,
    Refused,
    StepFailed,
    TryAgain,
    Unavailable,
    Uncertain,
)
from stepline.schemas.support import exact_json
from stepline.schemas.support.secrets import brief, scrub
from stepline.schemas.wire.events import Event
from stepline.state.journal.entries import Entry
from stepline.state.journal.journal import UNCONFIRMED, VIOLATION
from stepline.state.runs.run import Run
from stepline.tools import jobs, recording
from stepline.tools.calls import FALLBACK_PATH, Call, ReadyTool
from stepline.tools.catalogue import Catalogue
from stepline.tools.policy import gates
from stepline.tools.policy.budgets import Spending
from stepline.tools.policy.schedule import Schedule
from stepline.tools.reads import read
from stepline.tools.recording import KEY_CHARS, Recording
from stepline.tools.writes import doubts
from stepline.tools.writes.intents import Intents
from stepline.tools.writes.write import Write

_FAULTS = (StepFailed, Refused, Uncertain, BrokenContract)


class Gateway:
    """One task's way to its tools."""

    def __init__(
        self,
        catalogue: Catalogue,
        agent: Agent,
        run: Run,
        event: Event,
        shadow: Recording | None = None,
    ) -> None:
        self.shadow = shadow
        self._catalogue = catalogue
        self._agent = agent
        self._run = run
        self._event = event
        self._schedule = Schedule(catalogue.app.agent_session.max_parallel_calls)
        self._occurrences: Counter[str] = Counter()
        self._paths_by_content: defaultdict[str, list[str]] = defaultdict(list)
        self.spending = Spending([] if shadow else agent.budgets, run, event)
        self.results: dict[str, Any] = {}
        self._latest: dict[str, int] = {}

    def identify(self, name: str, arguments: Any) -> str:
        """The idempotency key of the next call with these arguments."""
        content = exact_json.digest(name, arguments)
        self._occurrences[content] += 1
        return exact_json.digest(self._event.task_id, content, self._occurrences[content])[:32]

    async def call(self, path: str, round: int, name: str, arguments: Any, key: str) -> Any:
        """The journaled result: `data`, and notes on how it came about. Raises StepFailed."""
        run, catalogue = self._run, self._catalogue
        allowed = name in self._agent.tools or path == FALLBACK_PATH
        tool = catalogue.tools[name] if allowed else None
        execution = tool.execution if tool else catalogue.app.tool_execution
        call = Call(
            run,
            self._event,
            self._agent,
            execution,
            catalogue.screen,
            path,
            round,
            name,
            arguments,
            key,
            self.results,
            self._read_with,
        )
        same_calls = self._note_content(call)
        intents = Intents(run.journal, path)
        writes = tool is not None and tool.definition.effect == "write"
        requires = tool.definition.requires if tool else []
        try:
            async with self._schedule.turn(
                name, requires, run.journal.has_begun(path), bool(run.journal.get(path))
            ):
                step = run.step(
                    path, "tool", lambda: self._record(call, tool, same_calls), writes=writes
                )
                if writes or intents.count:
                    step = run.see_through(path, step, intents.unsettled)
                result = await step
        except StepFailed:
            failure = run.journal.get(path)
            self._note_result(name, failure)
            if failure and "error" in failure.value:
                raise BusinessError(failure.value["error"], failure.value["data"], path) from None
            raise
        self._note_result(name, run.journal.get(path))
        return result

    def _note_result(self, name: str, entry: Entry | None) -> None:
        """The journal's order decides, as it is the same after a crash. A failure leaves none."""
        if entry and entry.index >= self._latest.get(name, 0):
            if entry.kind == "tool":
                self.results[name] = entry.value["data"]
            elif entry.value["cause"] == "repeated_call":
                return
            else:
                self.results.pop(name, None)
            self._latest[name] = entry.index

    def _note_content(self, call: Call) -> list[str]:
        """The model's earlier calls that were just like this one. A handler's repeats are meant."""
        if self._agent.handler or call.path == FALLBACK_PATH:
            return []
        paths = self._paths_by_content[exact_json.digest(call.name, call.arguments)]
        paths.append(call.path)
        return paths[:-1]

    async def _record(self, call: Call, tool: ReadyTool | None, same_calls: list[str]) -> Entry:
        run, started = self._run, time.monotonic()
        # A call that began as a write stays one, whatever today's definition says.
        begun = Intents(run.journal, call.path).count > 0
        write = Write(call, tool) if tool and (begun or tool.definition.effect == "write") else None
        asked = {"arguments": scrub(call.arguments), "key": call.idempotency_key[:KEY_CHARS]}
        try:
            if tool and not (write and write.recall()):
                await self._admit(call, tool, same_calls)
            if tool and self.shadow:
                kind, value = self.shadow.answer(call, tool, asked["arguments"])
            else:
                kind, value = "tool", await self._perform(call, tool, write)
        except _FAULTS as error:
            kind, value = "failure", _failure(call, tool, error)
        value = value | {"tool": call.name, "round": call.round} | asked
        if kind == "tool":
            value["bytes"] = len(exact_json.dumps(value["data"]))
        ms = int((time.monotonic() - started) * 1000)
        entry = await run.record(call.path, kind, value, duration_ms=ms, usage={"tool_calls": 1})
        if write and kind == "failure":
            await write.free_key()
        await self.spending.add(calls=1)
        result = value.get("cause", "ok")
        run.log.info("tool call", step=call.path, tool=call.name, round=call.round, result=result)
        return entry

    async def _admit(self, call: Call, tool: ReadyTool, same_calls: list[str]) -> None:
        writes, is_fallback = tool.definition.effect == "write", call.path == FALLBACK_PATH
        if not is_fallback:
            if writes:
                gates.refuse_write_on_unconfirmed_data(call)
            window = self._catalogue.app.agent_session.repeat_window_seconds
            gates.refuse_repeat(call, tool, same_calls, window)
            gates.require_prerequisites(call, tool)
        call.arguments = gates.with_bound_arguments(call, tool)
        if not is_fallback:
            await self.spending.allow_call(writes=writes)

    async def _perform(
        self, call: Call, tool: ReadyTool | None, write: Write | None
    ) -> dict[str, Any]:
        if write and (earlier := recording.earlier_write(call)):
            return earlier
        job_path = f"{call.path}/job"
        job = tool.definition.job if tool else None
        created = self._run.journal.get(job_path)
        if created is None:
            if write:
                result = await write.perform()
            elif tool:
                result = await read.read(call, tool)
            else:
                result = await self._without_tool(call)
            if job is None:
                return result
            created = await self._run.record(job_path, "page", result)
        if job is None:
            raise StepFailed(
                "The job was created, but the app no longer says how to follow it. It may still "
                "finish; do not create it again.",
                cause="job_unfollowed",
            )
        return dict(created.value, data=await jobs.wait_for(call, job, created))

    async def _without_tool(self, call: Call) -> dict[str, Any]:
        # A deploy may have removed the tool while its write was in doubt.
        intents = Intents(self._run.journal, call.path)
        if intents.doubtful and (result := await doubts.settle(call, None, intents)):
            return result
        known = ", ".join(self._agent.tools) or "none"
        raise StepFailed(f"There is no tool '{call.name}'. Tools: {known}.", cause="unknown_tool")

    async def _read_with(
        self, call: Call, path: str, name: str, arguments: dict[str, Any], **options: Any
    ) -> Any:
        """A lookup or a job's check. It is audited, but no earlier answer ever stands in for it."""
        path, tool = f"{path}-{time.time_ns()}", self._catalogue.tools[name]
        helper = dataclasses.replace(
            call,
            execution=tool.execution,
            path=path,
            name=name,
            arguments=tool.without_bound(arguments),
            idempotency_key=self.identify(path, {}),
        )
        note = {"tool": name, "round": call.round}
        try:
            helper.arguments = gates.with_bound_arguments(helper, tool)
            tool.check(helper.arguments)
            result, unconfirmed = await read.fetch(helper, tool, **options)
            if unconfirmed:
                raise BrokenContract(*unconfirmed)
        except (*_FAULTS, Unavailable, TryAgain) as error:
            await self._run.record(
                path, "check", note | {"cause": _failure(helper, tool, error)["cause"]}
            )
            raise
        await self._run.record(path, "check", note)
        return result["data"]


def _failure(call: Call, tool: ReadyTool | None, error: Exception) -> dict[str, Any]:
    if isinstance(error, StepFailed):
        return {"cause": error.cause, "reason": str(error)}
    if isinstance(error, Declined):
        return {
            "cause": "business_error",
            "reason": str(error),
            "error": error.name,
            "data": error.data,
        }
    if isinstance(error, Refused):
        return {"cause": "refused", "reason": brief(str(error))}
    if not isinstance(error, BrokenContract):
        return {"cause": "tool_failed", "reason": f"The tool failed: {brief(str(error))}"}

    contract = tool.definition.contract if tool else None
    optional = bool(tool and tool.definition.optional)
    stops = contract is not None and contract.on_failure == "stop" and not optional
    incident = {"hop": "contract"} if tool and tool.definition.records else None
    incident = error.details if isinstance(error, RecordsLost) else incident
    return {
        "cause": VIOLATION if stops else UNCONFIRMED,
        "reason": f"The reply of {call.name} could not be confirmed: {brief(str(error))}",
        "correlation_id": call.event.trace_id,
        "violations": [violation._asdict() for violation in error.violations],
        "optional": optional,
        "message": contract.message if contract else None,
    } | ({"incident": incident} if incident else {})
