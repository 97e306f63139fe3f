"""Takes a claimed task as far as it can go: to a journaled outcome, or to a wait."""

from typing import Any

from pydantic import BaseModel

from stepline.schemas.definitions.agent import Fallback
from stepline.schemas.errors import (
    ExpressionError,
    JsonError,
    OwnershipLost,
    ShapeError,
    Skipped,
    StepFailed,
    Suspended,
    UnusableJournal,
)
from stepline.schemas.support import brief, clock, exact_json, expressions, stack
from stepline.schemas.support.secrets import describe_in_code, scrub
from stepline.schemas.wire.messages import Outcome, Skip, Status
from stepline.schemas.wire.records import bytes_to_json
from stepline.state.journal import entries
from stepline.state.runs import Wait
from stepline.state.store import CANCEL
from stepline.tools.calls import FALLBACK_PATH, PUBLISH_PATH, task_variables
from stepline.tools.kinds.functions import on_exception
from stepline.tools.policy.gates import first_unconfirmed
from stepline.tools.writes.intents import Intents, unknown_writes

from . import admission
from .handler import defaults
from .handler.task import Task
from .loop.turns import converse
from .program import Context
from .records import ledger
from .relatives import arrivals

_DEFAULTS = "/defaults"
_NOT_CONFIRMED = "The information that is needed could not be confirmed."


class Runner:
    def __init__(self, context: Context, has_newer: admission.HasNewer) -> None:
        self._context = context
        self._has_newer = has_newer
        self._program, self._run, self._event = context.program, context.run, context.event
        self._journal = context.run.journal

    async def to_outcome(self) -> entries.Ended:
        """Raises Suspended, OwnershipLost or UnusableJournal if there is none yet."""
        try:
            if not self._journal.cancel_requested:
                output = await self._attempt()
                verdicts = ledger.verdicts(self._journal) if self._program.verdict_shape else None
                return await self._conclude("completed", output=output, verdicts=verdicts)
        except StepFailed as error:
            return await self.fail(error)
        except Skipped as skipped:
            skip = Skip(**self._about(), cause=skipped.cause, reason=str(skipped))
            return await self._record(skip, "")
        except (Suspended, UnusableJournal):
            if not self._journal.cancel_requested:
                raise
        # The journal knows of a cancellation that came mid-run, but not yet who asked for it.
        request = await self._journal.answer(CANCEL, {})
        reason = f"Cancelled by {request.get('by')}. {request.get('reason') or ''}".strip()
        return await self._conclude("cancelled", cause="cancelled", reason=brief(reason))

    async def fail(self, error: StepFailed) -> entries.Ended:
        status: Status = (
            "insufficient_information" if error.cause == entries.UNCONFIRMED else "failed"
        )
        # A handler can raise this too, with any text.
        cause, reason = brief(str(error.cause)), brief(str(error))
        output = self._message() if error.cause == entries.UNCONFIRMED else None
        return await self._conclude(
            status, output=output, cause=cause, reason=reason, step=error.step
        )

    def _message(self) -> str:
        """What stands in for an answer that rests on unconfirmed data."""
        failure = first_unconfirmed(self._journal)
        return (
            failure.message if isinstance(failure, entries.CallFailure) else None
        ) or _NOT_CONFIRMED

    async def _attempt(self) -> Any:
        try:
            return await self._run.execute(self._code())
        except (StepFailed, Suspended, Skipped, OwnershipLost, UnusableJournal):
            raise
        except Exception as error:
            raise await self._after_exception(error) from None

    async def _code(self) -> Any:
        """Whatever the model or the handler makes of an unconfirmed reply, it ends the task."""
        context = self._context
        await admission.admit(context, self._has_newer)
        if context.agent.debounce_seconds or self._journal.has_relatives:
            await context.arrivals.gather_burst()
        try:
            output = await (self._handle(context) if context.agent.handler else converse(context))
        except (OwnershipLost, UnusableJournal):
            raise
        except Exception:
            await self._end_if_unconfirmed(context)
            raise
        await self._end_if_unconfirmed(context)
        memory, terms, changes = context.memory, context.agent.memory, None
        if memory and terms and terms.after_task and not self._event.delegation:
            seen = self._event.variables | {"output": output, "events": self._event.all_data}
            changes = memory.evaluate(terms.after_task, memory.data, seen)
        # Between the two, so that a task which fails does neither.
        output = await self._publish(context, output)
        if memory and changes is not None:
            await memory.remember("/remembered", changes)
        return output

    async def _publish(self, context: Context, output: Any) -> Any:
        """Returns the output as it was sent, which an earlier run may have done."""
        if not (context.agent.publish and self._program.output_tool):
            return output
        gateway, when = context.gateway, context.agent.publish.when
        name, tool = self._program.output_tool
        arguments = {"output": output}
        if not self._journal.has_begun(PUBLISH_PATH):
            variables = task_variables(self._run, self._event, gateway.results) | arguments
            try:
                if when and not expressions.holds(when, variables):
                    return output
                tool.invoker.check(arguments)
            except ExpressionError as error:
                raise StepFailed(f"publish.when failed: {error}.", cause="invalid_output") from None
            except ShapeError as error:
                reason = f"The output breaks the schema of its topic: {error}"
                raise StepFailed(reason, cause="invalid_output") from None
        key = gateway.identify(PUBLISH_PATH, arguments)
        await gateway.call(PUBLISH_PATH, 0, name, arguments, key, foreign=tool)
        sent = Intents(self._journal, PUBLISH_PATH).get(entries.Intent)
        return sent.arguments["output"] if sent else output

    async def _end_if_unconfirmed(self, context: Context) -> None:
        failure = first_unconfirmed(self._journal)
        if failure is None:
            return
        cause, reason = failure.cause, failure.reason
        if cause == entries.UNCONFIRMED and context.agent.fallback:
            try:
                await self._fall_back(context, context.agent.fallback)
            except (StepFailed, ExpressionError, JsonError) as error:
                reason += f". The fallback was not sent: {error}"
        raise StepFailed(reason, cause=cause, step=failure.path)

    async def _fall_back(self, context: Context, fallback: Fallback) -> None:
        gateway = context.gateway
        variables = task_variables(self._run, self._event, gateway.results)
        variables["message"] = self._message()
        given = expressions.evaluate_all(fallback.arguments, variables)
        key = gateway.identify(FALLBACK_PATH, {})
        await gateway.call(FALLBACK_PATH, 0, fallback.tool, exact_json.round_trip(given)[1], key)

    async def _handle(self, context: Context) -> Any:
        program = self._program
        handler: Any = program.agent.handler
        try:
            task: Task = Task(context)
            # Noted later than the first step, they would have to wait for the replay's end.
            if isinstance(task.event, BaseModel) and (
                self._journal.get(_DEFAULTS) or not any(entry.root for entry in self._journal)
            ):
                await defaults.fix(self._run, _DEFAULTS, task.event)
                for number, later in enumerate(task.events[1:], 2):
                    await defaults.fix(self._run, f"{_DEFAULTS}{number}", later)
            result = await handler(task)
        except SystemExit as error:
            raise RuntimeError("the handler called sys.exit") from error
        except ExceptionGroup as group:
            found: BaseException = group.subgroup(StepFailed) or group
            while found is not group and isinstance(found, ExceptionGroup):
                found = found.exceptions[0]
            raise found from None
        try:
            output = scrub(exact_json.plain(result))
            if program.output_shape:
                program.output_shape.parse(output)
        except (JsonError, ShapeError) as error:
            reason = f"The handler's result is not valid output: {error}"
            raise StepFailed(reason, cause="invalid_output") from None
        return output

    async def _after_exception(self, error: Exception) -> Exception:
        """An exception outside any step: count it, and run the task again later or fail it."""
        on_exception.get()(error)
        self._run.log.warning("exception", stack=stack(error))
        execution = self._program.app.tool_execution
        attempts = self._journal.count("/attempt") + 1
        reason = f"Attempt {attempts} raised {describe_in_code(error)}"
        if attempts > execution.max_retries:
            return StepFailed(reason, cause="handler_error")
        retry_at = self._journal.now_ms() + execution.backoff_ms(attempts)
        attempt = entries.FailedAttempt(
            path=f"/attempt{attempts}", reason=reason, retry_at=retry_at
        )
        await self._journal.append(attempt)
        self._run.waiting.parked = [Wait(reason, retry_at)]
        return Suspended()

    def _about(self) -> dict[str, Any]:
        event = self._event
        return {
            "task_id": event.task_id,
            "generation": self._journal.generation,
            "agent": self._program.name,
            "event_id": event.id,
            "key": bytes_to_json(event.record.key),
            "position": event.record.position,
            "trace_id": event.trace_id,
            "finished_at": clock.to_text(self._journal.now_ms()),
        }

    async def _conclude(self, status: Status, *, step: str = "", **details: Any) -> entries.Ended:
        event, journal = self._event, self._journal
        details |= {
            "agent_version": self._context.version,
            "replay": journal.replay.id if journal.replay else None,
            "user": event.identity.user,
            "tenant": event.identity.tenant,
            "task_type": event.task_type,
            "parent_task_id": event.delegation["parent"] if event.delegation else None,
            "joined_event_ids": arrivals.ids_in(journal) if journal.has_relatives else [],
            "status": status,
            "records": [] if self._program.agent.handler else ledger.counts(journal),
            "usage": journal.usage,
            "unknown_writes": unknown_writes(journal) if journal.has_written else [],
        }
        return await self._record(Outcome.model_validate(self._about() | details), step)

    async def _record(self, ending: Outcome | Skip, step: str) -> entries.Ended:
        message = exact_json.dumps(ending.model_dump()).decode()
        ended = entries.Ended(
            path=entries.OUTCOME, status=ending.status, step=step, message=message
        )
        return await self._run.record(ended)
