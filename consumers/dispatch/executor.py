"""A worker's driver: makes tasks of records, and publishes what comes of them."""

import contextlib
from collections.abc import Callable, Sequence

from stepline.agents import stored_tasks
from stepline.agents.driver import Driver, Left, Output, Placed
from stepline.agents.program import Program
from stepline.consumers.group.rewinds import Rewinds
from stepline.consumers.output.announcer import Announcer
from stepline.consumers.output.outbox import Outbox
from stepline.consumers.output.task_output import TaskOutput
from stepline.consumers.process import Process
from stepline.schemas import settings
from stepline.schemas.errors import BadEvent, Erased, Locked, RegistryUnavailable, Unavailable
from stepline.schemas.support import log
from stepline.schemas.wire import Event, Record
from stepline.state.journal import Journal
from stepline.state.runs import Run
from stepline.state.store import UNFINISHED, Denied, Snapshot

from . import conflation
from .followers import Followers
from .intake_gate import IntakeGate
from .peers import WorkerPeers
from .scheduler import Scheduler
from .stalls import Stall, Stalls

_CONFLICT = (
    "An earlier event had the same ID but other content. If event_id names the claim, order or "
    "user, point it at the event's own ID instead."
)
_REWOUND = (
    "Its offsets were set back to events whose tasks it does not remember, so it cannot tell what "
    "has been done. Run `stepline replay {} --mode recover --from earliest`, or set the offsets "
    "forward again."
)
_STOPPED = (
    "At least one task has just stopped, because its journal does not fit the code. Other tasks go "
    "on. See `stepline tasks show {}`."
)
# Takes a run that has ended, its event, and the index of its first new entry.
Observer = Callable[[Journal, Event, int], None]


class Executor(Driver):
    peers: WorkerPeers

    def __init__(self, program: Program, process: Process, observers: Sequence[Observer]) -> None:
        super().__init__(program, process.store, process.name, log.bind(agent=program.name))
        self.process = process
        self.scheduler = Scheduler(self, program.agent.max_in_flight)
        self._vault = vault = process.store.vault
        terms = (program.name, program.names, vault.namespace, program.app.plain_topics)
        self.outbox = Outbox(process.sender, *terms)
        self.rewinds = Rewinds(process.store.control(program.id))
        self._followers = Followers(program, process.store, self.scheduler, self.rewinds)
        self.peers = WorkerPeers(
            program, process, self.outbox, self._queue_fetched, self._followers
        )
        self._announcer = Announcer(program, self.outbox)
        self._observers = observers
        self.commit_bell = process.pulse.listen(program.id)
        self.stalls = Stalls(self.log)
        self.gate = IntakeGate(program.agent, process.room, self.scheduler, self.stalls)

    def stir(self) -> None:
        self.process.pulse.stir(self.program.id)

    async def handle(self, record: Record, placed: Placed) -> bool:
        self.stir()
        try:
            try:
                record = await self.program.intake.decoded(record)
                return await self._handle(record, placed)
            except BadEvent as bad:
                if not self.rewinds.was_read(record):
                    seal = await self._vault.seal_for(
                        self.program.intake.subject_of(record), record
                    )
                    await self.outbox.dead_letter(record, seal, bad.cause, str(bad))
                    self.counts["dead_letters"] += 1
                return True
        except Erased:
            self.counts["erased"] += 1
            return True
        except Locked as error:
            self.stalls.note(Stall.ENCRYPTION, str(error))
            return False
        except RegistryUnavailable as error:
            self.stalls.note(Stall.REGISTRY, str(error))
            return False
        except Unavailable as error:
            self.note_undelivered(str(error))
            return False

    async def _handle(self, record: Record, placed: Placed) -> bool:
        event = None if record.value is None else self.program.intake.read(record)
        if event is None:
            self.counts["tombstones" if record.value is None else "filtered"] += 1
            return True
        if self.rewinds.was_read(record):
            if self.rewinds.is_covered(record) or await self.process.store.status(event.task_id):
                self.counts["already_finished"] += 1
                return True
            if await self._vault.covers(event.subject, record):
                raise Erased
            self.stalls.note(Stall.OFFSETS_SET_BACK, _REWOUND.format(settings.app_reference()))
            return False
        await self.process.room.take(record.size)
        try:
            left = await self.drive(
                event.task_id, event, self._followers.holding_back(event, placed)
            )
        finally:
            self._followers.let_go(event)
        if left is Denied.AWAITED:
            left = await self._bring_to_its_taker(event)
        elif left is Denied.FULL:
            self.gate.note_refused(record)
        elif left is Denied.PARKED and self.gate.parked:  # It may be behind one of those.
            self.gate.note_parked()
        if left is Denied.ERASED:
            raise Erased
        if left is Denied.CONFLICT:
            raise BadEvent("id_conflict", _CONFLICT)
        if left is Denied.FINISHED:
            self.counts["already_finished"] += 1
        if left in (Denied.PARKED, Left.PARKED, Left.STOPPED):
            await self.outbox.parked(event, await self._vault.seal_for(event.subject, record))
            return True
        return left in (Denied.FINISHED, Left.FINISHED)

    async def _bring_to_its_taker(self, event: Event) -> Denied | Left:
        """So that the event has joined by the time that its offset is committed."""
        store = self.process.store
        for head in (await store.locate(event.task_id)).key_queue[:1]:
            if await self.drive(head) is Denied.BUSY:
                return Denied.BUSY
        if (stored := await store.read(event.task_id, last_entry=0)) is None:
            return Denied.LOST  # Redis has lost it meanwhile, so only Kafka has the event.
        return Denied.PARKED if stored.snapshot.status in UNFINISHED else Left.FINISHED

    async def _queue_fetched(self, key: bytes, most: int) -> None:
        """Give a key's fetched records their places in Redis early. Their own turns still come."""
        for record in self.scheduler.next_with(key):
            if most <= 0 or self.rewinds.was_read(record):
                return
            try:
                event = await self.program.intake.load(record)
            except BadEvent:
                continue
            except Unavailable:
                return
            if event:
                new = stored_tasks.new_task(event, self.program.version, self.max_key_queue)
                claim = self.new_claim(event.task_id)
                # Should it be free to run, the heartbeat lets it go, as no run has this claim.
                try:
                    placed = await self.process.store.claim(claim, 0, new)
                except Unavailable:
                    return
                if placed in (Denied.FULL, Denied.LOST):
                    return
                most -= placed not in (Denied.FINISHED, Denied.CONFLICT, Denied.ERASED)

    async def resume(self, task_id: str) -> None:
        self.stir()
        try:
            await self.drive(task_id)
        except Locked as error:
            self.stalls.note(Stall.ENCRYPTION, str(error))
        except Unavailable as error:
            self.note_undelivered(str(error))

    def tenant_of(self, record: Record) -> str | None:
        return self.program.intake.tenant_of(record)

    @property
    def max_key_queue(self) -> int:
        return self.gate.max_key_queue

    def output(self, journal: Journal, event: Event) -> Output:
        return TaskOutput(self.outbox, self._announcer, journal, event)

    def running(self, run: Run, snapshot: Snapshot) -> contextlib.AbstractAsyncContextManager[None]:
        return self.process.quarantine.enter(run, snapshot.crashes, snapshot.strikes)

    async def has_newer(self, event: Event) -> bool:
        waiting = self.scheduler.waiting_with(event.record.key_on_kafka or b"")
        return await conflation.has_newer(self.program, self.process.store, event, waiting)

    def wake(self, task_id: str) -> None:
        self.scheduler.wake([task_id])

    def call_back(self, task_id: str) -> None:
        self.scheduler.call_back(task_id)

    def note_parked_for_service(self) -> None:
        self.gate.note_parked()

    def note_undelivered(self, reason: str) -> None:
        self.stalls.note(Stall.KAFKA, reason)

    def note_stopped(self, task_id: str, seconds: float) -> None:
        self.stalls.note(Stall.STOPPED_TASKS, _STOPPED.format(task_id), seconds)

    def observe(self, journal: Journal, event: Event, first_new: int) -> None:
        for observer in self._observers:
            observer(journal, event, first_new)
