"""Claims a task, runs it, and leaves it finished or parked.

A worker, the simulator and a shadow run all drive their tasks here. They differ only in their
store, and in the methods at the end of `Driver`.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any

from stepline.schemas import errors
from stepline.schemas.errors import CodeChanged
from stepline.schemas.support import Logger, private
from stepline.schemas.wire import Event
from stepline.state.journal import Journal
from stepline.state.journal.entries import EVENT, OUTCOME, Ended, Remembered, TakenOver
from stepline.state.runs import Run, Slots
from stepline.state.runs.waiting import Waiting
from stepline.state.store import (
    CANCEL,
    Claim,
    Denied,
    Ending,
    Snapshot,
    Store,
    StoredTask,
    Trouble,
    Wake,
)
from stepline.tools import questions
from stepline.tools.recording import Recording

from . import admission, spending, stored_tasks
from .program import Context, Program
from .relatives import arrivals, children
from .relatives.peers import Peers
from .runner import Runner

_STRIKES = 2
_RECHECK_UNUSABLE_MS = 30_000


class Place(Enum):
    RUNNING = auto()
    WAITING = auto()
    AWAITED = auto()  # It waits too, and the task that is to take it runs in its slot.
    NOT_NEEDED = auto()  # The event makes no task, or its task has ended or is another worker's.

    @property
    def is_queued(self) -> bool:
        return self in (Place.WAITING, Place.AWAITED)

    @property
    def starts_work(self) -> bool:
        return self in (Place.RUNNING, Place.AWAITED)


# Called once an event's task has its place in the store.
Placed = Callable[[Place], None]


class Left(Enum):
    FINISHED = auto()
    PARKED = auto()
    STOPPED = auto()  # Its journal does not fit the code. It is parked, and tried again.
    UNFINISHED = auto()  # Any worker may go on with it at once.
    LOST = auto()  # Another worker has taken it over.


class Output:
    """What others are told of one run. This one tells nobody. Each may raise Unavailable."""

    async def back_up(self) -> None: ...

    async def parked(self, run: Run) -> None: ...

    async def finished(self, ended: Ended) -> str:
        """Returns where the task's history is kept."""
        return ""

    async def remembered(self) -> None:
        """Comes last, or a rebuilt memory could count an event that is then run again."""


class Driver:
    waiting = Waiting
    recording: Recording | None = None
    peers = Peers()

    def __init__(self, program: Program, store: Store, worker: str, log: Logger) -> None:
        self.program = program
        self.log = log
        self.lease_ms = int(program.app.worker.session_timeout_seconds * 1000)
        # By fencing token, from before a claim is sent until the task has been let go.
        self.runs: dict[str, Run | None] = {}
        self.runs_ended = 0
        self.counts: Counter[str] = Counter()
        self._slots = Slots(program.agent.max_in_flight)
        self._store = store
        self._worker = worker
        self._tokens = itertools.count()
        self._stalls_after_ms = int(program.app.agent_session.idle_ttl_seconds * 1000)

    async def drive(
        self, task_id: str, event: Event | None = None, placed: Placed = lambda _: None
    ) -> Denied | Left:
        """With an event, the task is created if it is unknown."""
        version, max_queue = self.program.version, self.max_key_queue
        new = stored_tasks.new_task(event, version, max_queue) if event else None
        claim = self.new_claim(task_id)
        self.runs[claim.token] = None
        try:
            claimed = await self._store.claim(claim, self._stalls_after_ms, new)
            if claimed not in (Denied.FULL, Denied.LOST):
                placed(_place_of(claimed))
            if claimed is Denied.NEWER:
                self.log.warning("left to a newer release", task_id=task_id)
            if isinstance(claimed, Denied):
                return claimed
            # A duplicate can come from another position, so only a new task trusts its copy.
            is_new = new is not None and claimed.entries == [new.first_entry]
            journal = Journal(self._store, claim, claimed)
            if new and is_new:
                journal.begin(new.created)
            return await self._run(journal, claimed, event if is_new else None)
        except errors.OwnershipLost:
            self.log.warning("no longer the owner", task_id=task_id)
            return Left.LOST
        finally:
            self.runs_ended += 1
            del self.runs[claim.token]

    def new_claim(self, task_id: str) -> Claim:
        return Claim(task_id, self._worker, f"{self._worker}/{next(self._tokens)}", self.lease_ms)

    async def _run(self, journal: Journal, stored: StoredTask, event: Event | None) -> Left:
        claim = journal.claim
        try:
            journal.load(skip_unreadable=journal.cancel_requested)
            event = event or stored_tasks.stored_event(claim.task_id, journal.get(EVENT))
            log = self.log.bind(task_id=claim.task_id, trace_id=event.trace_id)
            output, first_new = self.output(journal, event), len(journal.history)
            run = self._new_run(journal, event, log, output)
            try:
                try:
                    ended = await self._to_outcome(run, event, stored.snapshot)
                except CodeChanged:
                    if not journal.is_from_format_1:
                        raise
                    # Its later steps may rest on the order in which that release replayed.
                    run = self._new_run(journal, event, log, output)
                    run.as_format_1 = True
                    ended = await self._to_outcome(run, event, replace(stored.snapshot, crashes=0))
            except errors.Suspended:
                await self._settle_relatives(run, run.waiting.given_up)
                await output.parked(run)
                left = await self._park(run, has_moved=len(journal.history) > first_new)
            else:
                await self._settle_relatives(run, None)
                archive = await output.finished(ended)
                await self._settle_passed(journal, event)
                await output.remembered()
                left = await self._finish(run, event, ended, archive)
            self.observe(journal, event, first_new)
            return left
        except errors.UnusableJournal as error:
            self.log.error("task stopped", task_id=claim.task_id, reason=private(str(error)))
            self.note_stopped(claim.task_id, _RECHECK_UNUSABLE_MS / 1000)
            await self._release(journal, _RECHECK_UNUSABLE_MS, f"stopped: {error}")
            return Left.STOPPED
        except errors.Unavailable as error:
            # If only this worker is cut off from Kafka, another one can deliver it.
            self.note_undelivered(str(error))
            await self._release(journal, 0, str(error))
            return Left.UNFINISHED

    def _new_run(self, journal: Journal, event: Event, log: Logger, output: Output) -> Run:
        run = self.runs[journal.claim.token] = Run(journal, log, output.back_up, self.waiting)
        run.tenant, run.slots = event.identity.tenant or event.identity.user or "", self._slots
        return run

    async def _to_outcome(self, run: Run, event: Event, snapshot: Snapshot) -> Ended:
        event.joined = []
        context = Context(self.program, run, event, self.peers, self.recording)
        runner = Runner(context, lambda: self.has_newer(event))
        if snapshot.crashes:
            run.waiting.follows_crash = True
            self.counts["takeovers"] += 1
            run.log.info("taking over", after_step=snapshot.step or None)
        if ended := run.journal.find(OUTCOME, Ended):
            return ended
        # Redis may have lost its parent's request to cancel it.
        if event.delegation and snapshot.generation == 1 and await self.peers.is_orphan(event):
            await run.journal.answer(CANCEL, {"by": "its parent", "reason": "That has ended."})
            run.journal.cancel_requested = True
        if snapshot.strikes >= _STRIKES:
            reason = f"Its worker died {snapshot.strikes} times when this task alone had begun."
            return await runner.fail(errors.StepFailed(reason, cause="kills_worker"))
        if snapshot.crashes:
            path = f"/takeover{snapshot.takeovers}"
            await run.journal.append(TakenOver(path=path, value=self._worker))
        async with self.running(run, snapshot):
            return await runner.to_outcome()

    async def _settle_relatives(self, run: Run, given_up: list[str] | None) -> None:
        """End the tasks whose events have joined, and cancel children: those given up, or all."""
        if not run.journal.has_relatives:
            return
        if joined := arrivals.unsettled(run.journal, self.program.name):
            await run.back_up()  # Or a loss of Redis could leave them joined to nothing.
            await self.peers.end_joined(joined)
            self.counts["joined"] += len(joined)
        if given_up != []:
            await children.cancel_open(run.journal, self.peers, given_up)

    async def _settle_passed(self, journal: Journal, event: Event) -> None:
        """End the tasks of the events that were skipped with this one."""
        decided = journal.has_relatives and journal.find(admission.PATH, Remembered)
        if decided and decided.passed and journal.generation == 1:
            await self.peers.end_passed(event, decided.passed)
            self.counts["skipped"] += len(decided.passed)

    async def _park(self, run: Run, *, has_moved: bool) -> Left:
        waits, journal = run.waiting.parked, run.journal
        if run.activity.handing_over or not waits:
            await self._release(journal, 0, "")
            return Left.UNFINISHED
        times = [wait.until for wait in waits if wait.until is not None]
        after_ms = max(1, min(times) - journal.now_ms()) if times else None
        reason = "; ".join(dict.fromkeys(wait.reason for wait in waits))
        trouble = Trouble.BACK_OFF if any(wait.is_back_off for wait in waits) else Trouble.NONE
        trouble = Trouble.OUTAGE if any(wait.is_outage for wait in waits) else trouble
        # A fault of a service must not let a key's events change places.
        hold_key = self.program.agent.hold_key_while_waiting or bool(trouble) or run.waiting.listens
        wake = Wake(after_ms, reason, len(journal.signals), hold_key, trouble, run.waiting.listens)
        wake.children = sum(wait.is_for_child for wait in waits)
        wake.asks_nothing = not (any(w.question for w in waits) or questions.any_open(journal))
        await self._let_go(journal, wake)
        if trouble:
            self.note_parked_for_service()
        for wait in waits:
            if wait.once_parked:
                wait.once_parked(partial(self.call_back, journal.claim.task_id))
        if has_moved or not trouble:  # Otherwise it has only looked whether the service is back.
            self.counts["waits"] += 1
            run.log.info("waiting", reason=private(reason))
        return Left.PARKED

    async def _release(self, journal: Journal, after_ms: int, reason: str) -> None:
        # An event that it has taken must not get its own turn.
        hold_key = self.program.agent.hold_key_while_waiting or journal.has_relatives
        await self._let_go(journal, Wake(after_ms, reason, len(journal.signals), hold_key))

    async def _let_go(self, journal: Journal, wake: Wake) -> None:
        if successor := await self._store.release(journal.claim, wake):
            self.wake(successor)

    async def _finish(self, run: Run, event: Event, ended: Ended, archive: str) -> Left:
        agent, status = self.program.agent, ended.status
        window_ms = int(agent.deduplicate_seconds * 1000)
        reason = "" if status == "completed" else ended.outcome.reason or ""
        ending = Ending(status, reason, 0, window_ms, archive)
        if status != "skipped":
            ending.keep_journal_ms = min(int(agent.keep_journal_seconds * 1000), window_ms)
            ending.costs = spending.rows(event, run.journal.this_generation)
        if event.delegation:
            name = children.report_name(event.task_id, run.journal.generation)
            await self.peers.signal(event.delegation["parent"], name, ended.message.encode())
        if successor := await self._store.close(run.journal.claim, ending):
            self.wake(successor)
        self.counts[status] += 1
        self._slots.finished += 1
        (run.log.debug if status == "skipped" else run.log.info)("finished", status=status)
        return Left.FINISHED

    @property
    def max_key_queue(self) -> int:
        return self.program.agent.max_key_queue

    def output(self, journal: Journal, event: Event) -> Output:
        return Output()

    def running(self, run: Run, snapshot: Snapshot) -> contextlib.AbstractAsyncContextManager[Any]:
        """Surrounds the task's code. The snapshot says whether it may be killing its workers."""
        return contextlib.nullcontext()

    async def has_newer(self, event: Event) -> bool:
        """Whether a later event of the key is sure to get a task."""
        return False

    def wake(self, task_id: str) -> None:
        """It has become the first in its key's queue."""

    def call_back(self, task_id: str) -> None:
        """It is parked in an outage, and its turn has come to try the service."""

    def note_parked_for_service(self) -> None: ...

    def note_undelivered(self, reason: str) -> None: ...

    def note_stopped(self, task_id: str, seconds: float) -> None:
        """Its journal does not fit the code, and it is tried again after this long."""

    def observe(self, journal: Journal, event: Event, first_new: int) -> None:
        """A run has ended. Its entries begin at the index `first_new`."""


def _place_of(claimed: StoredTask | Denied) -> Place:
    if not isinstance(claimed, Denied):
        return Place.RUNNING
    if claimed is Denied.AWAITED:
        return Place.AWAITED
    return Place.WAITING if claimed is Denied.PARKED else Place.NOT_NEEDED
