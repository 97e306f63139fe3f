"""Runs one event through the real agent and gateway, with no Kafka, no Redis and no waiting."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import structlog

from stepline.agents import runner, stored_tasks
from stepline.agents.models.routes import StandIn
from stepline.agents.program import Program
from stepline.consumers.output.announcer import full_request
from stepline.schemas.definitions.app import App
from stepline.schemas.errors import OwnershipLost, SteplineError, Suspended, UnusableJournal
from stepline.schemas.support import clock, exact_json
from stepline.schemas.wire.events import Event
from stepline.schemas.wire.records import Record
from stepline.state.journal.entries import STEP_KINDS, Entry
from stepline.state.journal.journal import Journal
from stepline.state.memory_store import MemoryStore
from stepline.state.runs.run import Run, Wait
from stepline.state.store import Claim, StoredTask, Wake
from stepline.tools.calls import ReadyTool
from stepline.tools.catalogue import Catalogue
from stepline.tools.downstream.transport import Transport

_MOST_WAKES = 10_000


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

    def __post_init__(self) -> None:
        self._skipped_ms = 0 if self.starts_at is None else self.starts_at - clock.now_ms()
        self.store = MemoryStore(self.now_ms)
        self._result = Result("waiting")

    def now_ms(self) -> int:
        return clock.now_ms() + self._skipped_ms

    async def run(
        self, data: Any, key: str | None, headers: Mapping[str, str | None] = {}
    ) -> Result:
        topic = self.app.agents[agent_name(self.app, self.agent)].topics[0]
        self._record = Record(
            *(topic, 0, 0, self.now_ms()),
            key.encode() if key else None,
            exact_json.dumps(data),
            [(header, text.encode()) for header, text in headers.items() if text],
        )
        return await self._go_on()

    async def resume(self, app: App, approve: Callable[[Mapping[str, Any]], bool | None]) -> Result:
        """Go on from a wait, as after a deploy."""
        self.app, self.approve = app, approve
        return await self._go_on()

    async def _go_on(self) -> Result:
        async with (
            contextlib.aclosing(Transport()) as transport,
            contextlib.aclosing(Catalogue(self.app, transport)) as catalogue,
        ):
            name = agent_name(self.app, self.agent)
            if self.describe_first:
                await catalogue.start([name])
            self.replace_tools(catalogue.tools)
            await catalogue.start([name])
            program = Program(catalogue, name, self.model)
            event = program.intake.read(self._record)
            if event is None:
                return Result("filtered")
            for number in range(_MOST_WAKES):
                if not await self._run_once(program, event, number):
                    return self._result
            raise SteplineError(f"The task has not ended after waking {_MOST_WAKES} times.")

    async def _run_once(self, program: Program, event: Event, number: int) -> bool:
        """True if the task should run again."""
        claim = Claim(event.task_id, "simulation", str(number), lease_ms=1)
        stored = await self.store.claim(claim, 0, stored_tasks.new_task(event, program.version))
        assert isinstance(stored, StoredTask), "nothing else can hold a simulated task"
        journal = _SimulatedJournal(self, claim, stored)
        journal.load()
        run = _SimulatedRun(journal, structlog.wrap_logger(structlog.ReturnLogger()))
        try:
            outcome = await runner.Runner(program, run, event).to_outcome()
        except UnusableJournal as error:
            raise SteplineError(f"The handler is not repeatable. {error}") from None
        except OwnershipLost:
            self._result.crashes += 1
        except Suspended:
            if not await self._end_waits(program, event, run):
                await self.store.release(claim, Wake(0, "", 0))
                return False
        else:
            message = stored_tasks.message_in(outcome)
            for name in ("status", "reason", "output", "cause", "records", "verdicts"):
                setattr(self._result, name, message.get(name, getattr(self._result, name)))
            if event.record.key and (kept := await self.store.recall(program.id, event.record.key)):
                self._result.memory = exact_json.loads(kept)["data"]
            return False
        await self.store.release(claim, Wake(0, "", 0))
        return True

    async def _end_waits(self, program: Program, event: Event, run: Run) -> bool:
        """Answer what can be answered, or else skip to the next timer."""
        answered = False
        for wait in run.waits:
            if wait.request:
                request = dict(full_request(program.name, event, wait.request))
                if all(request["id"] != known["id"] for known in self._result.requests):
                    self._result.requests.append(request)
                has_proposal = request["kind"] == "approval" or request["data"] is not None
                verdict = self.approve(request) if has_proposal else None
                if verdict is not None:
                    await run.journal.answer(
                        request["id"], {"approved": verdict, "by": "simulation"}
                    )
                    answered = True
        times = [wait.until for wait in run.waits if wait.until and not wait.request]
        if times and not answered:
            self.skip(min(times) - self.now_ms())
        self._result.reason = run.waits[0].reason
        return answered or bool(times)

    def skip(self, ms: int) -> None:
        self._skipped_ms += max(ms, 0)

    def note(self, entry: Entry) -> bool:
        """True if the worker is to crash now."""
        self.on_entry(entry)
        if entry.kind not in STEP_KINDS or entry.kind == "outcome":
            return False
        self._result.steps.append(entry.path)
        return len(self._result.steps) in self.crash_after


class _SimulatedJournal(Journal):
    def __init__(self, simulation: Simulation, claim: Claim, stored: StoredTask) -> None:
        self.simulation = simulation
        self._crashed = False
        super().__init__(simulation.store, claim, stored)

    def now_ms(self) -> int:
        return self.simulation.now_ms()

    async def append(self, path: str, kind: str, value: Any, **details: Any) -> Entry:
        if not self._crashed:
            entry = await super().append(path, kind, value, **details)
            self._crashed = self.simulation.note(entry)
            if not self._crashed:
                return entry
        raise OwnershipLost


class _SimulatedRun(Run):
    async def pause(self, seconds: float, reason: str, until: asyncio.Event | None = None) -> None:
        await self.checkpoint()

    async def park(self, wait: Wait) -> NoReturn:
        if wait.is_outage:
            wait = Wait(f"a worker would pause here: {wait.reason}")
        await super().park(wait)

    async def outage(self, seconds: float, reason: str, over: asyncio.Event | None = None) -> None:
        await self.park(Wait(reason, is_outage=True))
