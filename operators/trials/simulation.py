"""Runs one event through the real agent and gateway, with no Kafka, no Redis and no waiting."""

import asyncio
import contextlib
import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepline.agents import stored_tasks
from stepline.agents.driver import Driver, Left, Output
from stepline.agents.models.routes import StandIn
from stepline.agents.program import Program
from stepline.schemas.definitions import App
from stepline.schemas.errors import OwnershipLost, SteplineError
from stepline.schemas.support import clock, exact_json
from stepline.schemas.support.logs import SILENT
from stepline.schemas.wire import Event, Record
from stepline.state.journal import Journal, codec
from stepline.state.journal.entries import STEP_KINDS, Ended, Entry, FailedAttempt
from stepline.state.memory_store import MemoryStore
from stepline.state.runs import LONGEST_PAUSE_SECONDS, Run, Wait
from stepline.state.runs.waiting import Waiting
from stepline.state.store import Append, Claim, Snapshot, StoredTask
from stepline.tools.calls import ReadyTool
from stepline.tools.catalogue import Catalogue
from stepline.tools.questions import full_request
from stepline.tools.recording import Recording

_MOST_WAKES = 10_000
_IN_AN_OUTAGE = "a worker would pause here"


@dataclass
class Result:
    """How a simulated task ended. `status` can also be waiting, filtered or skipped."""

    status: str
    output: Any = None
    reason: str | None = None
    steps: list[str] = field(default_factory=list)
    requests: list[dict[str, Any]] = field(default_factory=list)
    crashes: int = 0
    cause: str | None = None
    records: list[dict[str, Any]] = field(default_factory=list)
    verdicts: list[dict[str, Any]] | None = None
    memory: dict[str, Any] | None = None
    #: Give this to `simulate` as its `journal`, to go on from where the task stands.
    journal: Any = field(default=None, repr=False, compare=False)


def is_in_outage(result: Result) -> bool:
    return result.status == "waiting" and (result.reason or "").startswith(_IN_AN_OUTAGE)


@dataclass(frozen=True)
class Checkpoint:
    """All that a simulated task has stored, and its clock."""

    task: StoredTask
    shared: dict[str, tuple[bytes | None, float]] = field(default_factory=dict)
    memory: bytes | None = None
    skipped_ms: int = 0


def agent_name(app: App, chosen: str | None) -> str:
    names = list(app.agents)
    if chosen in names or (chosen is None and len(names) == 1):
        return chosen or names[0]
    raise SteplineError(f"Name one of the app's agents: {', '.join(names)}.")


def with_memory(app: App, chosen: str | None, memory: Mapping[str, Any]) -> App:
    name = agent_name(app, chosen)
    if (terms := app.agents[name].memory) is None:
        raise SteplineError(f"The agent '{name}' has no `memory`.")
    terms = terms.model_copy(update={"initial": terms.initial | dict(memory)})
    agent = app.agents[name].model_copy(update={"memory": terms})
    return app.model_copy(update={"agents": {name: agent}})


def identity_headers(user: str | None, tenant: str | None) -> dict[str, str | None]:
    return {"stepline-user": user, "stepline-tenant": tenant}


@dataclass
class Simulation:
    app: App
    agent: str | None = None
    model: StandIn | None = None
    replace_tools: Callable[[dict[str, ReadyTool]], None] = lambda _: None
    # Whether an MCP server is asked about its tools even if they are replaced.
    describe_first: bool = False
    approve: Callable[[Mapping[str, Any]], bool | None] = lambda _: None
    crash_after: Collection[int] = ()
    on_entry: Callable[[Entry], None] = lambda _: None
    starts_at: int | None = None
    stop_at_wait: bool = False
    # Whether it ends before the first step that is not in its journal.
    only_replays: bool = False
    # If given, it answers calls and steps, as in a shadow run.
    recording: Recording | None = None

    def __post_init__(self) -> None:
        self._skipped_ms = 0 if self.starts_at is None else self.starts_at - clock.now_ms()
        self._store = _Store(self)
        self._result = Result("waiting")

    def now_ms(self) -> int:
        return clock.now_ms() + self._skipped_ms

    async def run(
        self, data: Any, key: str | None, headers: Mapping[str, str | None] = {}
    ) -> Result:
        topic = self.app.agents[agent_name(self.app, self.agent)].topics[0]
        record = Record(
            *(topic, 0, 0, self.now_ms()),
            key.encode() if key else None,
            exact_json.dumps(data),
            [(header, text.encode()) for header, text in headers.items() if text],
        )
        return await self._go_on(record)

    async def resume(self, checkpoint: Checkpoint) -> Result:
        store, checkpoint = self._store, copy.deepcopy(checkpoint)
        store.task, store.shared, store.memory = (
            checkpoint.task,
            checkpoint.shared,
            checkpoint.memory,
        )
        self._skipped_ms = checkpoint.skipped_ms
        self._result.steps.clear()
        for entry in map(codec.decode, store.task.entries):
            self._note_result(entry)
        return await self._go_on(None)

    async def _go_on(self, record: Record | None) -> Result:
        async with contextlib.aclosing(Catalogue(self.app)) as catalogue:
            name = agent_name(self.app, self.agent)
            if self.describe_first:
                await catalogue.start([name])
            self.replace_tools(catalogue.tools)
            await catalogue.start([name])
            program = Program(catalogue, name, self.model)
            task = self._store.task
            if record:
                if (event := program.intake.read(record)) is None:
                    return Result("filtered")
                task.snapshot.task_id = event.task_id
                task.entries.append(stored_tasks.new_task(event, program.version).first_entry)
            event = stored_tasks.stored_event(task.snapshot.task_id, codec.decode(task.entries[0]))
            await self._to_the_end(program, event, has_waited=record is None)
        store, result = self._store, self._result
        result.memory = exact_json.loads(store.memory)["data"] if store.memory else None
        result.journal = Checkpoint(store.task, store.shared, store.memory, self._skipped_ms)
        return result

    async def _to_the_end(self, program: Program, event: Event, *, has_waited: bool) -> None:
        store, result = self._store, self._result
        driver = _Driver(program, store, "simulation", SILENT)
        driver.only_replays, driver.recording = self.only_replays, self.recording
        for _ in range(_MOST_WAKES):
            before = len(result.steps)
            left = await driver.drive(event.task_id)
            # A resumed task first comes back to the wait at which it stood.
            has_waited &= len(result.steps) == before
            if left is Left.STOPPED:
                problem = store.wake.reason.removeprefix("stopped: ")
                raise SteplineError(f"The handler is not repeatable. {problem}")
            if left is Left.LOST:
                result.crashes += 1
            elif left is Left.FINISHED:
                return
            elif self.only_replays:
                result.reason = driver.waits[0].reason if driver.waits else None
                result.reason = (
                    result.reason or f"its journal ends before the step '{driver.next_step}'"
                )
                return
            elif not await self._end_waits(
                program, event, driver.waits, self.stop_at_wait and not has_waited
            ):
                return
        raise SteplineError(f"The task has not ended after waking {_MOST_WAKES} times.")

    @property
    def journal(self) -> Journal:
        journal = Journal(self._store, Claim("", "", "", 0), self._store.task)
        journal.load()
        return journal

    async def _end_waits(
        self, program: Program, event: Event, waits: list[Wait], stops: bool
    ) -> bool:
        """Answer what can be answered, or else skip to the next timer."""
        answered = False
        for question in (wait.question for wait in waits if wait.question):
            request = dict(full_request(program.name, event, question))
            request = exact_json.copy(request)
            if all(question.id != known["id"] for known in self._result.requests):
                self._result.requests.append(request)
            has_proposal = not stops and (question.kind == "approval" or question.data is not None)
            if has_proposal and (verdict := self.approve(request)) is not None:
                decision = exact_json.dumps({"approved": verdict, "by": "simulation"})
                await self._store.signal(event.task_id, question.id, decision)
                answered = True
        times = [wait.until for wait in waits if wait.until and not (wait.question or stops)]
        if times and not answered:
            self._skipped_ms += max(min(times) - self.now_ms(), 0)
        self._result.reason = waits[0].reason
        return answered or bool(times)

    def note(self, entry: Entry) -> bool:
        """True if the worker is to crash now."""
        self.on_entry(entry)
        return self._note_result(entry) and len(self._result.steps) in self.crash_after

    def _note_result(self, entry: Entry) -> bool:
        """True for a step."""
        if isinstance(entry, Ended):
            for name in ("status", "reason", "output", "cause", "records", "verdicts"):
                setattr(self._result, name, entry.published.get(name, getattr(self._result, name)))
        elif entry.KIND in STEP_KINDS:
            self._result.steps.append(entry.path)
            return True
        return False


class _Store(MemoryStore):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__(StoredTask(Snapshot(""), []))
        self._simulation = simulation

    def now_ms(self) -> int:
        return self._simulation.now_ms()

    async def append(self, claim: Claim, new: Append) -> bool:
        await super().append(claim, new)
        if self._simulation.note(codec.decode(new.entry, new.index)):
            self.owner = None
            raise OwnershipLost
        return False


class _Waiting(Waiting):
    async def pause(self, seconds: float, reason: str, until: asyncio.Event | None = None) -> None:
        await self._activity.checkpoint()

    async def back_off(self, attempt: FailedAttempt) -> None:
        if attempt.retry_at - self._journal.now_ms() > LONGEST_PAUSE_SECONDS * 1000:
            await super().back_off(attempt)
        await self._activity.checkpoint()

    async def _park(self, waits: Sequence[Wait], seconds: float | None) -> None:
        for wait in (wait for wait in waits if wait.is_outage):
            wait.reason, wait.until = f"{_IN_AN_OUTAGE}: {wait.reason}", wait.gives_up_at
            wait.once_parked = None
        await super()._park(waits, seconds)


class _Driver(Driver, Output):
    waiting = _Waiting
    waits: list[Wait]
    only_replays = False

    def output(self, journal: Journal, event: Event) -> Output:
        return self

    async def parked(self, run: Run) -> None:
        self.waits, self.next_step = run.waiting.parked, run.first_new_step

    def running(self, run: Run, snapshot: Snapshot) -> contextlib.AbstractAsyncContextManager[None]:
        run.activity.handing_over = self.only_replays
        return contextlib.nullcontext()
