"""Claims a task, runs it, and leaves it either finished and delivered, or parked."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto

from stepline.agents import runner, spending, stored_tasks
from stepline.agents.program import Program
from stepline.consumers.dispatch import conflation
from stepline.consumers.dispatch.quarantine import Quarantine
from stepline.consumers.dispatch.scheduler import Placed
from stepline.consumers.group.rewinds import Rewinds
from stepline.consumers.output.announcer import Announcer
from stepline.consumers.output.backup import Backup
from stepline.consumers.output.outbox import Outbox
from stepline.schemas.errors import (
    BadEvent,
    OwnershipLost,
    StepFailed,
    Suspended,
    Unavailable,
    UnusableJournal,
)
from stepline.schemas.support.logs import log
from stepline.schemas.wire.events import Event
from stepline.schemas.wire.records import Record
from stepline.state.journal.entries import PUBLISHED, Entry
from stepline.state.journal.journal import Journal
from stepline.state.runs.run import Run
from stepline.state.store import Claim, Denied, Ending, Store, StoredTask, Wake
from stepline.tools import audit

CRASHES_BEFORE_ALONE = 2
CRASHES_ALONE = 2
_RECHECK_UNUSABLE_MS = 30_000
_CONFLICT = (
    "An earlier event had the same ID but other content. If event_id names the claim, order or "
    "user, point it at the event's own ID instead."
)
_REWOUND = (
    "Its offsets were set back to events whose tasks it does not remember, so it cannot tell what "
    "has been done. Run `stepline replay APP --mode recover --from earliest`, or set the offsets "
    "forward again."
)
_HELD_UP_SECONDS = 5
# Takes a run that has ended, its event, and the index of its first new entry.
Observer = Callable[[Journal, Event, int], None]


class _Left(Enum):
    FINISHED = auto()
    PARKED = auto()
    UNFINISHED = auto()


async def _too_late() -> None:
    raise OwnershipLost


class Executor:
    def __init__(
        self,
        program: Program,
        worker: str,
        store: Store,
        outbox: Outbox,
        announcer: Announcer,
        floor: Quarantine,
        rewinds: Rewinds,
        observers: Sequence[Observer],
    ) -> None:
        self.rewinds = rewinds
        self._observers = observers
        self._program = program
        self._worker = worker
        self._store = store
        self._outbox = outbox
        self._announcer = announcer
        self._quarantine = floor
        self._tokens = itertools.count()
        self._stalls_after_ms = int(program.app.agent_session.idle_ttl_seconds * 1000)
        self._log = log.bind(agent=program.name)
        self.lease_ms = int(program.app.worker.session_timeout_seconds * 1000)
        # By token, from before a claim is sent until the task has been let go.
        self.attempts: dict[str, Run | None] = {}
        self.counts: Counter[str] = Counter()
        self.on_successor: Callable[[list[str]], None] = lambda _: None
        self.waiting_with: Callable[[bytes], Iterable[Record]] = lambda _: ()
        self.runs_ended = 0
        self._held_up = ("", 0.0)

    @property
    def held_up_by(self) -> str:
        reason, at = self._held_up
        return reason if time.monotonic() - at < _HELD_UP_SECONDS else ""

    def _hold_up(self, service: str, reason: str) -> None:
        if reason != self.held_up_by:
            self._log.warning("paused", service=service, reason=reason)
        self._held_up = (reason, time.monotonic())

    async def handle(self, record: Record, placed: Placed) -> bool:
        try:
            try:
                return await self._handle(record, placed)
            except BadEvent as bad:
                if not self.rewinds.was_read(record):
                    await self._outbox.dead_letter(record, bad.cause, str(bad))
                    self.counts["dead_letters"] += 1
                return True
        except Unavailable as error:
            self._hold_up("kafka", str(error))
            return False

    async def _handle(self, record: Record, placed: Placed) -> bool:
        event = None if record.value is None else self._program.intake.read(record)
        if event is None:
            self.counts["tombstones" if record.value is None else "filtered"] += 1
            return True
        if self.rewinds.was_read(record):
            if self.rewinds.is_covered(record) or await self._store.read(
                event.task_id, last_entry=0
            ):
                self.counts["already_finished"] += 1
                return True
            self._hold_up("agent", _REWOUND)
            return False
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
        await self._claim_and_run(task_id, None, lambda _: None)

    async def _claim_and_run(
        self, task_id: str, event: Event | None, placed: Placed
    ) -> Denied | _Left:
        new = (
            stored_tasks.new_task(event, self._program.version, self._program.agent.max_key_queue)
            if event
            else None
        )
        token = f"{self._worker}/{next(self._tokens)}"
        claim = Claim(task_id, self._worker, token, self.lease_ms)
        self.attempts[token] = None
        try:
            claimed = await self._store.claim(claim, self._stalls_after_ms, new)
            if claimed not in (Denied.FULL, Denied.LOST):
                placed(claimed is Denied.PARKED)
            if claimed is Denied.NEWER:
                self._log.warning("left to a newer release", task_id=task_id)
            if isinstance(claimed, Denied):
                return claimed
            # A duplicate can come from another position, so only a new task trusts its copy.
            is_new = new is not None and claimed.entries == [new.first_entry]
            return await self._run(claim, claimed, event if is_new else None)
        except OwnershipLost:
            self._log.warning("no longer the owner", task_id=task_id)
            return _Left.UNFINISHED
        finally:
            self.runs_ended += 1
            del self.attempts[token]

    async def _run(self, claim: Claim, stored: StoredTask, event: Event | None) -> _Left:
        journal = Journal(self._store, claim, stored)
        try:
            journal.load(skip_unreadable=journal.cancel_requested)
            event = event or stored_tasks.stored_event(
                claim.task_id, journal.get(stored_tasks.EVENT)
            )
            run = Run(journal, self._log.bind(task_id=claim.task_id, trace_id=event.trace_id))
            self.attempts[claim.token] = run
            backup = Backup(self._outbox, journal, event)
            journal.back_up, first_new = backup.save, len(journal.history)
            try:
                outcome = await self._to_outcome(run, event, stored)
            except Suspended:
                left = await self._park(run, event, backup)
            else:
                left = await self._deliver(run, event, backup, outcome)
            for observe in self._observers:
                observe(journal, event, first_new)
            return left
        except UnusableJournal as error:
            self._log.error("task stopped", task_id=claim.task_id, reason=str(error))
            await self._release(journal, _RECHECK_UNUSABLE_MS, f"stopped: {error}")
            return _Left.PARKED
        except Unavailable as error:
            # If only this worker is cut off from Kafka, another one can deliver it.
            self._hold_up("kafka", str(error))
            await self._release(journal, 0, str(error))
            return _Left.UNFINISHED
        finally:
            # The backup and the journal would keep each other in memory until a full collection.
            journal.back_up = _too_late

    async def _to_outcome(self, run: Run, event: Event, stored: StoredTask) -> Entry:
        snapshot = stored.snapshot
        task = runner.Runner(
            self._program,
            run,
            event,
            lambda: conflation.has_newer(self._program, self._store, event, self.waiting_with),
        )
        if snapshot.crashes:
            run.follows_crash = True
            self.counts["takeovers"] += 1
            run.log.info("taking over", after_step=snapshot.step or None)
        if outcome := run.journal.get(stored_tasks.OUTCOME):
            return outcome
        if snapshot.crashes and snapshot.strikes < CRASHES_ALONE:
            await run.journal.append(f"/takeover{snapshot.takeovers}", "takeover", self._worker)
        if snapshot.strikes >= CRASHES_ALONE:
            reason = f"Its worker died {snapshot.strikes} times while this task ran alone."
            return await task.fail(StepFailed(reason, cause="kills_worker"))
        async with self._quarantine.enter(run, alone=snapshot.crashes >= CRASHES_BEFORE_ALONE):
            return await task.to_outcome()

    async def _park(self, run: Run, event: Event, backup: Backup) -> _Left:
        await self._announcer.announce(run, event)
        await self._outbox.audit(event, audit.unpublished(event, run.journal.history))
        await backup.save()
        if run.journal.history[-1].kind != PUBLISHED:
            await run.journal.append(f"/published{len(run.journal.history)}", PUBLISHED, None)
        if run.handing_over or not run.waits:
            await self._release(run.journal, 0, "")
            return _Left.UNFINISHED
        times = [wait.until for wait in run.waits if wait.until is not None]
        after_ms = max(1, min(times) - run.journal.now_ms()) if times else None
        reason = "; ".join(dict.fromkeys(wait.reason for wait in run.waits))
        await self._release(run.journal, after_ms, reason)
        self.counts["waits"] += 1
        run.log.info("waiting", reason=reason)
        return _Left.PARKED

    async def _release(self, journal: Journal, after_ms: int | None, reason: str) -> None:
        hold_key = self._program.agent.hold_key_while_waiting
        wake = Wake(after_ms, reason, len(journal.signals), hold_key)
        if successor := await self._store.release(journal.claim, wake):
            self.on_successor([successor])

    async def _deliver(self, run: Run, event: Event, backup: Backup, outcome: Entry) -> _Left:
        agent, status, reason = self._program.agent, outcome.value["status"], ""
        if status != "completed":
            details = stored_tasks.message_in(outcome)
            reason = details["reason"]
            if status == "failed":
                task = {name: details[name] for name in ("task_id", "generation", "event_id")}
                await self._outbox.dead_letter(event.record, details["cause"], reason, **task)
        archive = await backup.finish(status, outcome.value["message"].encode())
        window_ms = int(agent.deduplicate_seconds * 1000)
        ending = Ending(status, reason, 0, window_ms, archive)
        if status != "skipped":
            ending.keep_journal_ms = min(int(agent.keep_journal_seconds * 1000), window_ms)
            ending.costs = spending.rows(event, run.journal.this_generation)
        if successor := await self._store.close(run.journal.claim, ending):
            self.on_successor([successor])
        self.counts[status] += 1
        (run.log.debug if status == "skipped" else run.log.info)("finished", status=status)
        return _Left.FINISHED
