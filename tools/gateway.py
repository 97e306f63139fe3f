"""Every tool call passes through here, whatever its kind. This is the order of its checks:

schedule   prerequisites in flight; the cap on calls at once           policy/schedule.py
gates      unconfirmed data, repeats, prerequisites, bound arguments   policy/gates.py
budget     degrade, or ask a person                                    policy/budgets.py
a write    arguments, approval, business key, intent, unknown results  writes/write.py
a read     arguments, cache, pages, a person's confirmation            reads/read.py
retries    back-off and the circuit breaker                            downstream/breaker.py
attempt    credential, quota, request, secrets, contract               downstream/attempts.py
journal    the result, from which the audit trail is read              audit.py
"""

import dataclasses
import time
from collections import Counter, defaultdict
from functools import partial
from typing import Any

from stepline.schemas import errors
from stepline.schemas.definitions import Agent
from stepline.schemas.support import brief, exact_json
from stepline.schemas.support.secrets import scrub
from stepline.schemas.wire import Event
from stepline.state.journal import entries
from stepline.state.journal.entries import Json
from stepline.state.runs import Run

from . import jobs, recording
from .calls import FALLBACK_PATH, Call, ReadyTool, Relatives
from .catalogue import Catalogue
from .kinds.task_tool import TaskTool
from .policy import gates
from .policy.budgets import Spending
from .policy.schedule import Schedule
from .reads import read
from .recording import KEY_CHARS, Recording
from .writes import doubts
from .writes.intents import Intents
from .writes.write import Write

_FAULTS = (errors.StepFailed, errors.Refused, errors.Uncertain, errors.BrokenContract)


@dataclasses.dataclass
class Gateway:
    """One task's way to its tools."""

    _catalogue: Catalogue
    _agent: Agent
    _run: Run
    _event: Event
    _relatives: Relatives
    shadow: Recording | None

    def __post_init__(self) -> None:
        self._schedule = Schedule(self._catalogue.app.agent_session.max_parallel_calls)
        self._occurrences: Counter[str] = Counter()
        self._paths_by_content: defaultdict[str, list[str]] = defaultdict(list)
        self.spending = Spending([] if self.shadow else self._agent.budgets, self._run, self._event)
        self.results: dict[str, Any] = {}
        self._latest: dict[str, int] = {}

    def identify(self, name: str, arguments: Any) -> str:
        """The idempotency key of the next call with these arguments."""
        content = exact_json.digest(name, arguments)
        self._occurrences[content] += 1
        return self.key_of(content, self._occurrences[content])

    def key_of(self, content: str, number: int) -> str:
        return exact_json.digest(self._event.task_id, content, number)[:32]

    async def call(
        self,
        path: str,
        round: int,
        name: str,
        arguments: Any,
        key: str,
        options: Json | None = None,
        *,
        foreign: ReadyTool | None = None,
        is_approved: bool = False,
    ) -> entries.CallResult:
        """Raises StepFailed."""
        run, catalogue = self._run, self._catalogue
        allowed = name in self._agent.tools or path == FALLBACK_PATH
        tool = foreign or (catalogue.tools[name] if allowed else None)
        execution = tool.execution if tool else catalogue.app.tool_execution
        execution = execution.model_copy(update=options) if options else execution
        call = Call(
            run=run,
            event=self._event,
            agent=self._agent,
            relatives=self._relatives,
            screen=catalogue.screen,
            resources=catalogue.resources,
            results=self.results,
            read_with=self._read_with,
            execution=execution,
            path=path,
            round=round,
            name=name,
            arguments=arguments,
            idempotency_key=key,
            is_approved=is_approved,
        )
        same_calls = self._note_content(call)
        intents = Intents(run.journal, path)
        writes = tool is not None and tool.definition.effect == "write"
        requires = tool.definition.requires if tool else []
        try:
            async with self._schedule.turn(
                name, requires, run.journal.has_begun(path), bool(run.journal.get(path))
            ):
                work = partial(self._record, call, tool, same_calls)
                step = run.step(path, entries.CallResult, work)
                if writes or intents.count:
                    step = run.see_through(path, step, intents.unsettled)
                result = await step
        except errors.StepFailed:
            failure = run.journal.find(path, entries.CallFailure)
            self._note_result(name, failure)
            if failure and failure.error is not None:
                raise errors.BusinessError(
                    failure.error, exact_json.copy(failure.data), path
                ) from None
            raise
        self._note_result(name, result)
        return result

    def _note_result(
        self, name: str, entry: entries.CallResult | entries.CallFailure | None
    ) -> None:
        """The journal's order decides, as it is the same after a crash. A failure leaves none."""
        if entry and entry.index >= self._latest.get(name, 0):
            if isinstance(entry, entries.CallResult):
                self.results[name] = entry.data
            elif entry.cause == "repeated_call":
                return
            else:
                self.results.pop(name, None)
            self._latest[name] = entry.index

    def _note_content(self, call: Call) -> list[str]:
        """The model's earlier calls that were just like this one. A handler's repeats are meant."""
        if self._agent.handler or call.is_closing:
            return []
        paths = self._paths_by_content[exact_json.digest(call.name, call.arguments)]
        paths.append(call.path)
        return paths[:-1]

    async def _record(
        self, call: Call, tool: ReadyTool | None, same_calls: list[str]
    ) -> entries.Entry:
        run, started = self._run, time.monotonic()
        # A call that began as a write stays one, whatever today's definition says.
        begun = Intents(run.journal, call.path).count > 0
        write = Write(call, tool) if tool and (begun or tool.definition.effect == "write") else None
        proposed, key = scrub(call.arguments), call.idempotency_key[:KEY_CHARS]
        try:
            if tool and not (write and write.recall()):
                await self._admit(call, tool, same_calls)
            recorded = self.shadow.answer(call, tool, proposed) if tool and self.shadow else None
            entry = recorded or await self._perform(call, tool, write)
        except _FAULTS as error:
            entry = _failure(call, tool, error)
        if isinstance(entry, entries.Result):
            entry = entries.CallResult(**entry.given())
            entry.tool, entry.size = call.name, len(exact_json.dumps(entry.data))
        entry.path, entry.round, entry.arguments, entry.key = call.path, call.round, proposed, key
        entry.duration_ms, entry.usage = int((time.monotonic() - started) * 1000), {"tool_calls": 1}
        await run.record(entry)
        if write and isinstance(entry, entries.Failure):
            await write.free_key()
        await self.spending.add(calls=1)
        result = entry.cause if isinstance(entry, entries.Failure) else "ok"
        run.log.info("tool call", step=call.path, tool=call.name, round=call.round, result=result)
        return entry

    async def _admit(self, call: Call, tool: ReadyTool, same_calls: list[str]) -> None:
        writes = tool.definition.effect == "write"
        if not call.is_closing:
            if writes:
                gates.refuse_write_on_unconfirmed_data(call.run.journal)
            window = self._catalogue.app.agent_session.repeat_window_seconds
            gates.refuse_repeat(call, tool, same_calls, window)
            gates.require_prerequisites(call, tool)
        if call.event.delegation or tool.definition.scope:
            helpers = (self._catalogue.app.tools[name] for name in tool.definition.helpers)
            gates.require_scope(call, [tool.definition, *helpers])
        call.arguments = gates.with_bound_arguments(call, tool)
        if not call.is_closing:
            await self.spending.allow_call(writes=writes)

    async def _perform(
        self, call: Call, tool: ReadyTool | None, write: Write | None
    ) -> entries.Result:
        if write and (earlier := recording.earlier_write(call)):
            return earlier
        if tool and isinstance(tool.invoker, TaskTool):
            tool.check(call.arguments)
            return entries.Result(data=await self._relatives.perform(call, tool.definition))
        job_path = f"{call.path}/job"
        job = tool.definition.job if tool else None
        created = self._run.journal.find(job_path, entries.JobCreated)
        if created is None:
            if write:
                result = await write.perform()
            elif tool:
                result = await read.read(call, tool)
            else:
                result = await self._without_tool(call)
            if job is None:
                return result
            created = await self._run.record(entries.JobCreated(path=job_path, **result.given()))
        if job is None:
            raise errors.StepFailed(
                "The job was created, but the app no longer says how to follow it. It may still "
                "finish; do not create it again.",
                cause="job_unfollowed",
            )
        return entries.Result(**created.given() | {"data": await jobs.wait_for(call, job, created)})

    async def _without_tool(self, call: Call) -> entries.Result:
        # A deploy may have removed the tool while its write was in doubt.
        intents = Intents(self._run.journal, call.path)
        if intents.doubtful and (result := await doubts.settle(call, None, intents)):
            return result
        known = ", ".join(self._agent.tools) or "none"
        raise errors.StepFailed(
            f"There is no tool '{call.name}'. Tools: {known}.", cause="unknown_tool"
        )

    async def _read_with(
        self, call: Call, path: str, name: str, arguments: dict[str, Any], **options: Any
    ) -> Any:
        """A lookup or a job's check. It is audited, but no earlier answer ever stands in for it."""
        path, tool = f"{path}-{time.time_ns()}", self._catalogue.tools[name]
        helper = dataclasses.replace(call, execution=tool.execution, path=path, name=name)
        helper.arguments, helper.idempotency_key = (
            tool.without_bound(arguments),
            self.identify(path, {}),
        )
        check = entries.Check(path=path, tool=name, round=call.round)
        try:
            helper.arguments = gates.with_bound_arguments(helper, tool)
            tool.check(helper.arguments)
            result, unconfirmed = await read.fetch(helper, tool, **options)
            if unconfirmed:
                raise errors.BrokenContract(*unconfirmed)
        except (*_FAULTS, errors.Unavailable, errors.TryAgain) as error:
            check.cause = _failure(helper, tool, error).cause
            await self._run.record(check)
            raise
        await self._run.record(check)
        return result.data


def _failure(call: Call, tool: ReadyTool | None, error: Exception) -> entries.CallFailure:
    failed = partial(entries.CallFailure, tool=call.name, round=call.round)
    if isinstance(error, errors.StepFailed):
        return failed(cause=error.cause, reason=str(error))
    if isinstance(error, errors.Declined):
        return failed(cause="business_error", reason=str(error), error=error.name, data=error.data)
    if isinstance(error, errors.Refused):
        return failed(cause="refused", reason=brief(str(error)))
    if not isinstance(error, errors.BrokenContract):
        return failed(cause="tool_failed", reason=f"The tool failed: {brief(str(error))}")
    contract = tool.definition.contract if tool else None
    optional = bool(tool and tool.definition.optional)
    stops = contract is not None and contract.on_failure == "stop" and not optional
    failure = failed(
        cause=entries.VIOLATION if stops else entries.UNCONFIRMED,
        reason=f"The reply of {call.name} could not be confirmed: {brief(str(error))}",
        correlation_id=call.event.trace_id,
        violations=[violation._asdict() for violation in error.violations],
        optional=optional,
        message=contract.message if contract else None,
    )
    if isinstance(error, errors.RecordsLost) or (tool and tool.definition.records):
        failure.incident = (
            error.details if isinstance(error, errors.RecordsLost) else {"hop": "contract"}
        )
    return failure
