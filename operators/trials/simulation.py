"""Runs an event through the real agent and gateway, with no Kafka, no Redis and no waiting."""

import contextlib
import copy
import itertools
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from operator import itemgetter
from typing import Any

from stepline.agents import stored_tasks
from stepline.agents.driver import Left
from stepline.agents.models.routes import StandIn
from stepline.agents.program import Program
from stepline.agents.relatives import signals
from stepline.schemas.definitions import App
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import clock, exact_json
from stepline.schemas.support.logs import SILENT
from stepline.schemas.wire import Record, task_ids
from stepline.schemas.wire.records import bytes_to_json
from stepline.state.journal import Journal, codec
from stepline.state.journal.entries import STEP_KINDS, Asked, Ended, Entry
from stepline.state.store import Claim, Snapshot, StoredTask, Wake
from stepline.tools.calls import ReadyTool
from stepline.tools.catalogue import Catalogue
from stepline.tools.kinds.publish_tool import Message
from stepline.tools.questions import full_request
from stepline.tools.recording import Recording

from .simulated_tasks import (
    IN_AN_OUTAGE,
    Checkpoint,
    SimulatedDriver,
    SimulatedTask,
    SimulatedTasks,
)

_MOST_WAKES = 10_000
# How long after the start something comes, and its data. A signal has its name before that.
Timed = Sequence[Any]


@dataclass
class Result:
    """How a simulated task ended."""

    status: str
    """The outcome's status, or else `waiting`, `filtered` or `skipped`. A task is `waiting` where
    it needs a person or a service that is down.
    """
    output: Any = None
    """The task's output."""
    reason: str | None = None
    """A sentence that says why the task did not complete."""
    steps: list[str] = field(default_factory=list)
    """The paths of the steps that finished, in order. `crash_after` counts these."""
    requests: list[dict[str, Any]] = field(default_factory=list)
    """The questions that the task put to a person."""
    crashes: int = 0
    """How many of the crashes in `crash_after` happened."""
    cause: str | None = None
    """A short name for why the task did not complete."""
    records: list[dict[str, Any]] = field(default_factory=list)
    """The counts of each list of records."""
    verdicts: list[dict[str, Any]] | None = None
    """The model's verdict on each record, if the agent has a `verdict_schema`."""
    memory: dict[str, Any] | None = None
    """The key's memory after the task."""
    journal: Any = field(default=None, repr=False, compare=False)
    """Give this to `simulate` as its `journal`, to go on from where the task stands."""
    children: list["Result"] = field(default_factory=list)
    """How each child task ended."""
    later: list["Result"] = field(default_factory=list)
    """What became of each later event that the filter let through."""
    published: list[dict[str, Any]] = field(default_factory=list)
    """The messages that the task would have published, each with its `topic`, `key`, `value` and
    `id`.
    """


def is_in_outage(result: Result) -> bool:
    return result.status == "waiting" and (result.reason or "").startswith(IN_AN_OUTAGE)


def agent_name(app: App, chosen: str | None) -> str:
    names = list(app.agents)
    if chosen in names or (chosen is None and len(names) == 1):
        return chosen or names[0]
    if chosen is None and len(readers := [n for n in names if app.agents[n].topics]) == 1:
        return readers[0]
    raise SteplineError(f"Name one of the app's agents: {', '.join(names)}.")


def with_memory(app: App, chosen: str | None, memory: Mapping[str, Any]) -> App:
    name = agent_name(app, chosen)
    if (terms := app.agents[name].memory) is None:
        raise SteplineError(f"The agent '{name}' has no `memory`.")
    terms = terms.model_copy(update={"initial": terms.initial | dict(memory)})
    agent = app.agents[name].model_copy(update={"memory": terms})
    return app.model_copy(update={"agents": {**app.agents, name: agent}})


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

    # Whether it ends with the first event's task.
    only_first: bool = False
    events: Sequence[Timed] = ()
    signals: Sequence[Timed] = ()

    def __post_init__(self) -> None:
        self._tasks: SimulatedTasks
        self._results: defaultdict[str, Result] = defaultdict(lambda: Result("waiting"))
        self._programs: dict[str, Program] = {}
        self._steps = 0

    async def run(
        self, data: Any, key: str | None, headers: Mapping[str, str | None] = {}
    ) -> Result:
        name = agent_name(self.app, self.agent)
        agent, now = self.app.agents[name], self.starts_at or clock.now_ms()
        if data is None and agent.cron:
            data, key = agent.cron.event(next(agent.cron.after(now))), key or "schedule"
        record = Record(
            *(self.app.sources(name)[0], 0, 0, now),
            key.encode() if key else None,
            data if isinstance(data, bytes) else exact_json.dumps(data),
            [(header, text.encode()) for header, text in headers.items() if text],
        )
        async with self._prepared(name) as (catalogue, program):
            record = record if isinstance(data, bytes) else program.intake.from_json(record)
            if (event := await program.intake.load(record)) is None:
                return Result("filtered")
            first = stored_tasks.new_task(event, program.version, now=now).first_entry
            state = Checkpoint(StoredTask(Snapshot(event.task_id), [first]))
            state.skipped_ms = now - clock.now_ms()
            return await self._to_the_end(catalogue, state, has_waited=False)

    async def resume(self, checkpoint: Checkpoint) -> Result:
        async with self._prepared(agent_name(self.app, self.agent)) as (catalogue, _):
            return await self._to_the_end(catalogue, copy.deepcopy(checkpoint), has_waited=True)

    @contextlib.asynccontextmanager
    async def _prepared(self, name: str) -> AsyncIterator[tuple[Catalogue, Program]]:
        async with contextlib.aclosing(Catalogue(self.app)) as catalogue:
            if self.describe_first:
                await catalogue.start([name])
            self.replace_tools(catalogue.tools)
            catalogue.on_foreign, catalogue.outlet = self.replace_tools, self._note_published
            self._programs.clear()
            yield catalogue, await self._program(catalogue, name)

    async def _note_published(self, message: Message, _: object) -> None:
        published, key = self._results[message.context.task_id].published, message.key
        about = {"topic": message.destination.topic, "key": bytes_to_json(key)}
        noted = about | {"value": message.data, "id": message.context.idempotency_key}
        published += [noted] * (noted not in published)

    async def _program(self, catalogue: Catalogue, name: str) -> Program:
        if name not in self._programs:
            await catalogue.start([name])
            self._programs[name] = Program(catalogue, name, self.model)
        return self._programs[name]

    async def _to_the_end(
        self, catalogue: Catalogue, state: Checkpoint, *, has_waited: bool
    ) -> Result:
        self._tasks = tasks = SimulatedTasks(state, self._note)
        self._results.clear()
        self._steps = 0
        for task in tasks.all.values():
            for entry in map(codec.decode, task.task.entries):
                self._note_result(task, entry)
        self._plan()
        steps_before = self._steps
        for _ in range(_MOST_WAKES):
            await self._deliver()
            if self.only_first and not tasks.first.is_open:
                return self._gathered()
            if ready := tasks.next_to_run():
                await self._drive(catalogue, ready)
                if self.only_replays:
                    return self._gathered()
            # A resumed task first comes back to the wait at which it stood.
            elif not await self._end_waits(
                stops=self.stop_at_wait and not (has_waited and self._steps == steps_before)
            ):
                return self._gathered()
        raise SteplineError(f"The task has not ended after waking {_MOST_WAKES} times.")

    def _plan(self) -> None:
        """Later events have the first one's key and user."""
        state, first = self._tasks.state, self._tasks.first.event.record
        kept = [(name, value) for name, value in first.headers if name in identity_headers("", "")]
        now, offset = self._tasks.now_ms(), first.offset + len(state.others) + len(state.to_come)
        for number, (after, data) in enumerate(self.events, offset + 1):
            at, value = now + _milliseconds(after), exact_json.dumps(data)
            state.to_come.append((at, Record(first.topic, 0, number, at, first.key, value, kept)))
        for after, name, *data in self.signals:
            given = data[0] if data and data[0] is not None else True
            state.to_come.append((now + _milliseconds(after), (name, given)))
        state.to_come.sort(key=itemgetter(0))
        self.events = self.signals = ()

    async def _deliver(self) -> None:
        tasks, to_come = self._tasks, self._tasks.state.to_come
        while to_come and to_come[0][0] <= tasks.now_ms():
            at, item = to_come.pop(0)
            if not isinstance(item, Record):
                await self._send_signal(at, *item)
                continue
            program = next(iter(self._programs.values()))
            if event := program.intake.read(program.intake.from_json(item)):
                new = stored_tasks.new_task(event, program.version, now=at)
                await tasks.start(event.task_id, new, [new.first_entry], 1)

    async def _send_signal(self, at: int, name: str, data: Any) -> None:
        """To the task that waits for it, or else to the oldest that is unfinished."""
        unfinished = [task for task in self._tasks.all.values() if task.is_open]
        waiting = [t for t in unfinished if any(f"'{name}'" in wait.reason for wait in t.waits)]
        for task in (waiting or unfinished)[:1]:
            generation = task.task.snapshot.generation
            names = (signals.stored_name(name, generation, n) for n in itertools.count(1))
            free = next(own for own in names if own not in task.task.signals)
            signal = {"data": data, "by": "simulation", "at": clock.to_text(at)}
            await task.signal(task.id, free, exact_json.dumps(signal))

    def _name_of(self, task: SimulatedTask) -> str:
        agent_id, first = task_ids.split(task.id)[0], next(iter(self._programs))
        known = (name for name in self.app.agents if self.app.agent_id(name) == agent_id)
        return next(known, first) if task.event.delegation else first

    async def _drive(self, catalogue: Catalogue, task: SimulatedTask) -> None:
        program = await self._program(catalogue, self._name_of(task))
        driver = SimulatedDriver(program, task, "simulation", SILENT)
        driver.peers, driver.recording = self._tasks, self.recording
        driver.only_replays, task.waits, task.wake = self.only_replays, [], Wake(0, "", 0)
        left, result = await driver.drive(task.id), self._results[task.id]
        if left is Left.STOPPED:
            problem = task.wake.reason.removeprefix("stopped: ")
            raise SteplineError(f"The handler is not repeatable. {problem}")
        if left is Left.LOST:
            self._results[self._tasks.first.id].crashes += 1
        elif task.waits:
            result.reason = task.waits[0].reason
        elif left is not Left.FINISHED:
            result.reason = f"its journal ends before the step '{driver.next_step}'"

    async def _end_waits(self, *, stops: bool) -> bool:
        """Answer what can be answered, or else skip to what comes next."""
        tasks, answered = self._tasks, False
        unfinished = [task for task in tasks.all.values() if task.is_open]
        for task in unfinished:
            for question in (wait.question for wait in task.waits if wait.question):
                answered |= await self._ask(task, question, stops=stops)
        times = [at for task in unfinished for at in task.timers]
        times += [at for at, _ in tasks.state.to_come[:1]]
        if times and not (answered or stops):
            tasks.state.skipped_ms += max(min(times) - tasks.now_ms(), 0)
        return answered or bool(times and not stops)

    async def _ask(self, task: SimulatedTask, question: Asked, *, stops: bool) -> bool:
        request = exact_json.copy(dict(full_request(self._name_of(task), task.event, question)))
        # The first result lists them all, since a child's request holds its parent up too.
        for listed in (self._results[own.id].requests for own in (task, self._tasks.first)):
            if all((task.id, question.id) != (known["task_id"], known["id"]) for known in listed):
                listed.append(request)
        needs_no_data = question.data is not None or question.answer_schema == {}
        has_proposal = question.kind == "approval" or (
            question.kind == "confirmation" and needs_no_data
        )
        if stops or not has_proposal or (verdict := self.approve(request)) is None:
            return False
        decision = exact_json.dumps({"approved": verdict, "by": "simulation"})
        await task.signal(task.id, question.id, decision)
        return True

    def _gathered(self) -> Result:
        tasks, results, state = self._tasks, self._results, self._tasks.state
        first = results[tasks.first.id]
        for task in itertools.islice(tasks.all.values(), 1, None):
            result, above = results[task.id], task.event.delegation
            if len(task.task.entries) == 1 and not task.is_open:
                result.status, result.cause = "skipped", "joined"
                result.reason = task.task.snapshot.reason
            (results[above["parent"]].children if above else first.later).append(result)
            if is_in_outage(result) and first.status == "waiting":
                first.reason = result.reason
        first.memory = exact_json.loads(state.memory)["data"] if state.memory else None
        first.journal = state
        return first

    @property
    def journal(self) -> Journal:
        journal = Journal(self._tasks.first, Claim("", "", "", 0), self._tasks.first.task)
        journal.load()
        return journal

    def _note(self, task: SimulatedTask, entry: Entry) -> bool:
        self.on_entry(entry)
        return self._note_result(task, entry) and self._steps in self.crash_after

    def _note_result(self, task: SimulatedTask, entry: Entry) -> bool:
        """True for a step."""
        result = self._results[task.id]
        if isinstance(entry, Ended):
            for name in ("status", "reason", "output", "cause", "records", "verdicts"):
                setattr(result, name, entry.published.get(name, getattr(result, name)))
        elif entry.KIND in STEP_KINDS:
            result.steps.append(entry.path)
            self._steps += 1
            return True
        return False


def _milliseconds(after: Any) -> int:
    if not isinstance(after, int | float | timedelta):
        raise SteplineError("Each later event or signal begins with its time: seconds from now.")
    return int((after.total_seconds() if isinstance(after, timedelta) else after) * 1000)
