"""Takes a claimed task as far as it can go: to a journaled outcome, or to a wait."""

from typing import Any

from stepline.agents.loop import converse
from stepline.agents.program import Program
from stepline.agents.task import Task
from stepline.schemas import clock, envelopes, exact_json
from stepline.schemas.errors import BadEvent, StepFailed
from stepline.schemas.events import Event
from stepline.schemas.logs import stack
from stepline.schemas.messages import Outcome, Status
from stepline.schemas.records import Record, bytes_to_json
from stepline.schemas.secrets import brief, describe_in_code
from stepline.schemas.shapes import ShapeError
from stepline.state.entries import Entry, UnusableJournal
from stepline.state.run import Run, Suspended, Wait
from stepline.state.store import CANCEL, NewTask, OwnershipLost
from stepline.tools.gateway import UNCONFIRMED
from stepline.tools.intents import unknown_writes

EVENT, OUTCOME = "/event", "/outcome"


def new_task(program: Program, event: Event) -> NewTask:
    stored = {"id": event.id, "version": program.version, "record": event.record.to_json()}
    return NewTask(
        event_id=event.id,
        key=event.record.key,
        fingerprint=exact_json.digest(event.data)[:16],
        first_entry=Entry(EVENT, "event", stored, clock.now_ms()).encode(),
        max_queue=program.agent.max_key_queue,
    )


def stored_event(task_id: str, first: Entry | None) -> Event:
    try:
        if first is None:
            raise KeyError(EVENT)
        record = Record.from_json(first.value["record"])
        return Event(task_id, first.value["id"], record, *envelopes.unwrap(record))
    except (LookupError, TypeError, ValueError, BadEvent):
        raise UnusableJournal("The journal's event cannot be read. Restore it in Redis.") from None


class Runner:
    def __init__(self, program: Program, run: Run, event: Event) -> None:
        self._program = program
        self._run = run
        self._journal = run.journal
        self._event = event
        first = self._journal.get(EVENT)
        self._version = first.value["version"] if first else program.version

    async def to_outcome(self) -> Entry:
        """Raises Suspended, OwnershipLost or UnusableJournal if there is none yet."""
        try:
            if not self._journal.cancel_requested:
                return await self._conclude("completed", output=await self._attempt())
        except StepFailed as error:
            return await self.fail(error)
        except (Suspended, UnusableJournal):
            if not self._journal.cancel_requested:
                raise
        # The journal knows of a cancellation that came mid-run, but not yet who asked for it.
        request = await self._journal.answer(CANCEL, {})
        reason = f"Cancelled by {request.get('by')}. {request.get('reason') or ''}".strip()
        return await self._conclude("cancelled", cause="cancelled", reason=brief(reason))

    async def fail(self, error: StepFailed) -> Entry:
        status: Status = "insufficient_information" if error.cause == UNCONFIRMED else "failed"
        # A handler can raise this too, with any text.
        cause, reason = brief(str(error.cause)), brief(str(error))
        return await self._conclude(status, cause=cause, reason=reason, step=error.step)

    async def _attempt(self) -> Any:
        try:
            return await self._run.drive(self._code())
        except (StepFailed, Suspended, OwnershipLost, UnusableJournal):
            raise
        except Exception as error:
            raise await self._after_exception(error) from None

    async def _code(self) -> Any:
        program = self._program
        handler = program.agent.handler
        if not callable(handler):
            assert program.model, "an agent without a handler has a model"
            return await converse(program, program.model, self._run, self._event)
        try:
            result = await handler(Task(program, self._run, self._event, self._version))
        except SystemExit as error:
            raise RuntimeError("the handler called sys.exit") from error
        except ExceptionGroup as group:
            failures = [error for error in group.exceptions if isinstance(error, StepFailed)]
            raise (failures[0] if failures else group) from None
        try:
            output = exact_json.loads(exact_json.dumps(result))
            if program.output_shape:
                program.output_shape.parse(output)
        except (exact_json.JsonError, ShapeError) as error:
            reason = f"The handler's result is not valid output: {error}"
            raise StepFailed(reason, cause="invalid_output") from None
        return output

    async def _after_exception(self, error: Exception) -> Exception:
        """An exception outside any step: count it, and run the task again later or fail it."""
        self._run.log.warning("exception", stack=stack(error))
        execution = self._program.app.tool_execution
        attempts = self._journal.count("/attempt") + 1
        reason = f"Attempt {attempts} raised {describe_in_code(error)}"
        if attempts > execution.max_retries:
            return StepFailed(reason, cause="handler_error")
        retry_at = self._journal.now_ms() + execution.backoff_ms(attempts)
        details = {"reason": reason, "retry_at": retry_at}
        await self._journal.append(f"/attempt{attempts}", "attempt", details)
        self._run.waits = [Wait(reason, retry_at)]
        return Suspended()

    async def _conclude(self, status: Status, *, step: str = "", **details: Any) -> Entry:
        event, journal = self._event, self._journal
        outcome = Outcome.model_validate(
            {
                "task_id": event.task_id,
                "generation": journal.generation,
                "agent": self._program.name,
                "agent_version": self._version,
                "event_id": event.id,
                "key": bytes_to_json(event.record.key),
                "position": event.record.position,
                "trace_id": event.trace_id,
                "status": status,
                "usage": journal.usage,
                "unknown_writes": unknown_writes(journal),
                "finished_at": clock.to_text(journal.now_ms()),
                **details,
            }
        )
        message = exact_json.dumps(outcome.model_dump()).decode()
        # Kept as text, so that every delivery has the same bytes whichever release sends it.
        value = {"status": status, "step": step, "message": message}
        return await self._run.record(OUTCOME, "outcome", value)
