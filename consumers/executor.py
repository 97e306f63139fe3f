"""Claims a task, runs it, and leaves it either finished and delivered, or parked."""

import itertools
from collections import Counter
from collections.abc import Callable
from enum import Enum, auto

from stepline.agents import runner
from stepline.agents.program import Program
from stepline.consumers.announcer import Announcer
from stepline.consumers.floor import Floor
from stepline.consumers.outbox import Outbox
from stepline.schemas import exact_json
from stepline.schemas.errors import BadEvent, StepFailed, Unavailable
from stepline.schemas.events import Event
from stepline.schemas.logs import log
from stepline.schemas.records import Record
from stepline.state.entries import Entry, UnusableJournal
from stepline.state.journal import Journal
from stepline.state.run import Run, Suspended
from stepline.state.store import Denied, Ending, OwnershipLost, Store, StoredTask, Ticket, Wake
from stepline.tools import audit

CRASHES_BEFORE_ALONE = 2
CRASHES_ALONE = 2
_RECHECK_UNUSABLE_MS = 30_000
_CONFLICT = (
    "An earlier event had the same ID but other content. If event_id names the ticket, order or "
    "user, point it at the event's own ID instead."
)


class _Left(Enum):
    FINISHED = auto()
    PARKED = auto()
    UNFINISHED = auto()


class Executor:
    def __init__(
        self,
        program: Program,
        worker: str,
        store: Store,
        outbox: Outbox,
        announcer: Announcer,
        floor: Floor,
    ) -> None:
        self._program = program
        self._worker = worker
        self._store = store
        self._outbox = outbox
        self._announcer = announcer
        self._floor = floor
        self._tokens = itertools.count()
        self._stalls_after_ms = int(program.app.agent_session.idle_ttl_seconds * 1000)
        self._log = log.bind(agent=program.name)
        self.lease_ms = int(program.app.worker.session_timeout_seconds * 1000)
        # By token, from before a claim is sent until the task has been let go.
        self.attempts: dict[str, Run | None] = {}
        self.counts: Counter[str] = Counter()
        self.on_successor: Callable[[list[str]], None] = lambda _: None

    async def handle(self, record: Record, placed: Callable[[], None]) -> bool:
        try:
            try:
                return await self._handle(record, placed)
            except BadEvent as bad:
                await self._outbox.dead_letter(record, bad.cause, str(bad))
                self.counts["dead_letters"] += 1
                return True
        except Unavailable as error:
            self._log.warning("paused", service="kafka", reason=str(error))
            return False

    async def _handle(self, record: Record, placed: Callable[[], None]) -> bool:
        event = None if record.value is None else self._program.intake.read(record)
        if event is None:
            self.counts["tombstones" if record.value is None else "filtered"] += 1
            return True
        left = await self._claim_and_run(event.task_id, event, placed)
        if left is Denied.CONFLICT:
            raise BadEvent("id_conflict", _CONFLICT)
        if left is Denied.FINISHED:
            self.counts["already_finished"] += 1
        if left in (Denied.PARKED, _Left.PARKED):
            await self._outbox.parked(event)
            return True
        return left in (Denied.FINISHED, _Left.FINISHED)

    async def resume(self, task_id: str) -> None:
        await self._claim_and_run(task_id, None, lambda: None)

    async def _claim_and_run(
        self, task_id: str, event: Event | None, placed: Callable[[], None]
    ) -> Denied | _Left:
        new = runner.new_task(self._program, event) if event else None
        token = f"{self._worker}/{next(self._tokens)}"
        ticket = Ticket(task_id, self._worker, token, self.lease_ms)
        self.attempts[token] = None
        try:
            claimed = await self._store.claim(ticket, self._stalls_after_ms, new)
            if claimed is not Denied.FULL:
                placed()
            if claimed is Denied.NEWER:
                self._log.warning("left to a newer release", task_id=task_id)
            if isinstance(claimed, Denied):
                return claimed
            # A duplicate can come from another position, so only a new task trusts its copy.
            is_new = new is not None and claimed.entries == [new.first_entry]
            return await self._run(ticket, claimed, event if is_new else None)
        except OwnershipLost:
            self._log.warning("taken over by another worker", task_id=task_id)
            return _Left.UNFINISHED
        finally:
            del self.attempts[token]

    async def _run(self, ticket: Ticket, stored: StoredTask, event: Event | None) -> _Left:
        journal = Journal(self._store, ticket, stored)
        try:
            journal.load(skip_unreadable=journal.cancel_requested)
            event = event or runner.stored_event(ticket.task_id, journal.get(runner.EVENT))
            run = Run(journal, self._log.bind(task_id=ticket.task_id, trace_id=event.trace_id))
            self.attempts[ticket.token] = run
            try:
                outcome = await self._to_outcome(run, event, stored)
            except Suspended:
                return await self._park(run, event)
            await self._deliver(run, event, outcome)
        except UnusableJournal as error:
            self._log.error("task stopped", task_id=ticket.task_id, reason=str(error))
            await self._release(journal, _RECHECK_UNUSABLE_MS, f"stopped: {error}")
            return _Left.PARKED
        except Unavailable as error:
            # If only this worker is cut off from Kafka, another one can deliver it.
            self._log.warning("paused", service="kafka", reason=str(error))
            await self._release(journal, 0, str(error))
            return _Left.UNFINISHED
        return _Left.FINISHED

    async def _to_outcome(self, run: Run, event: Event, stored: StoredTask) -> Entry:
        snapshot = stored.snapshot
        task = runner.Runner(self._program, run, event)
        if snapshot.crashes:
            run.log.info("taking over", after_step=snapshot.step or None)
        if outcome := run.journal.get(runner.OUTCOME):
            return outcome
        if snapshot.strikes >= CRASHES_ALONE:
            reason = f"Its worker died {snapshot.strikes} times while this task ran alone."
            return await task.fail(StepFailed(reason, cause="kills_worker"))
        async with self._floor.enter(run, alone=snapshot.crashes >= CRASHES_BEFORE_ALONE):
            return await task.to_outcome()

    async def _park(self, run: Run, event: Event) -> _Left:
        await self._announcer.announce(run, event)
        if await self._publish_audit(run, event):
            await run.journal.append(f"/audited{len(run.journal.history)}", audit.PUBLISHED, None)
        if run.handing_over or not run.waits:
            await self._release(run.journal, 0, "")
            return _Left.UNFINISHED
        times = [wait.until for wait in run.waits if wait.until is not None]
        after_ms = max(1, min(times) - run.journal.now_ms()) if times else None
        reason = "; ".join(dict.fromkeys(wait.reason for wait in run.waits))
        await self._release(run.journal, after_ms, reason)
        run.log.info("waiting", reason=reason)
        return _Left.PARKED

    async def _publish_audit(self, run: Run, event: Event) -> bool:
        records = audit.unpublished(event, run.journal.history)
        await self._outbox.audit(event, records)
        return bool(records)

    async def _release(self, journal: Journal, after_ms: int | None, reason: str) -> None:
        hold_key = self._program.agent.hold_key_while_waiting
        wake = Wake(after_ms, reason, len(journal.signals), hold_key)
        if successor := await self._store.release(journal.ticket, wake):
            self.on_successor([successor])

    async def _deliver(self, run: Run, event: Event, outcome: Entry) -> None:
        agent, status, message = (
            self._program.agent,
            outcome.value["status"],
            outcome.value["message"],
        )
        reason = ""
        if status != "completed":
            details = exact_json.loads(message, max_depth=exact_json.ENVELOPE_DEPTH)
            reason = details["reason"]
            if status == "failed":
                task = {name: details[name] for name in ("task_id", "generation", "event_id")}
                await self._outbox.dead_letter(event.record, details["cause"], reason, **task)
        await self._publish_audit(run, event)
        await self._outbox.outcome(event, message.encode())
        window_ms = int(agent.deduplicate_seconds * 1000)
        keep_ms = min(int(agent.keep_journal_seconds * 1000), window_ms)
        ending = Ending(status, reason, keep_ms, window_ms)
        if successor := await self._store.close(run.journal.ticket, ending):
            self.on_successor([successor])
        self.counts[status] += 1
        run.log.info("finished", status=status)
