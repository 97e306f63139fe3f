"""Runs cases through the real agent and gateway. Only the model is called."""

import asyncio
import contextlib
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC
from typing import Any

from stepline.operators import prices
from stepline.operators.trials import stand_ins
from stepline.operators.trials.simulation import (
    Simulation,
    agent_name,
    identity_headers,
    is_in_outage,
    with_memory,
)
from stepline.schemas.definitions import App, foreign
from stepline.schemas.errors import BadEvent, ExpressionError, StepFailed, SteplineError
from stepline.schemas.support import exact_json, expressions
from stepline.state.journal.entries import AboutModel, CallFailure, Entry, Result, StepResult
from stepline.tools.calls import Call, ReadyTool
from stepline.tools.catalogue import Catalogue
from stepline.tools.recording import Recording, calls_in, in_order

from .cases import Case, GivenResult

# How long to wait before each further try, if the model is down or limits the rate.
_PAUSES = (1, 3, 8)
# With a misspelt name, a rule that forbids a call could never fail.
_TOOL_IN_RULE = re.compile(r"""\.tool\s*[!=]=\s*["']([^"']*)["']""")


@dataclass
class Trial:
    """One run of one case."""

    case: str
    line: int
    status: str
    #: Why it missed, or None if it passed.
    miss: str | None = None
    output: Any = None
    calls: list[dict[str, Any]] = field(default_factory=list)
    #: The reads and steps for which the case has no result.
    unanswered: list[dict[str, Any]] = field(default_factory=list)
    tokens: int = 0
    cost: float | None = 0
    seconds: float = 0


class _Script(Recording):
    def __init__(self, case: Case) -> None:
        super().__init__([StepResult(path=path, value=v) for path, v in case.steps.items()])
        self._case = case
        self._asked = Counter[str]()
        self._results: defaultdict[str, list[GivenResult]] = defaultdict(list)
        for given in case.results:
            self._results[exact_json.digest(given.tool, given.arguments)].append(given)

    def answer(self, call: Call, tool: ReadyTool, proposed: Any) -> Result | CallFailure | None:
        if tool.definition.next_event:
            return None
        content = exact_json.digest(call.name, proposed)
        if results := self._results.get(content):
            self._asked[content] += 1
            return _entry(call, results[min(self._asked[content], len(results)) - 1])
        if call.name in self._case.tools:
            return None
        tool.check(call.arguments)
        if tool.definition.effect == "read":
            self.unrecorded.append({"tool": call.name, "arguments": proposed})
            raise StepFailed("The tool is not available for these arguments.", cause="not_recorded")
        earlier = (r.result for r in self._case.results if r.tool == call.name and not r.failure)
        return Result(data=next(earlier, tool.contract.placeholder))


def _entry(call: Call, given: GivenResult) -> Result | CallFailure:
    if given.failure:
        return CallFailure(tool=call.name, round=call.round, **dict(given.failure))
    source: Any = given.source
    return Result(data=exact_json.copy(given.result), source=source)


class Evaluation:
    def __init__(self, app: App, agent: str | None) -> None:
        # What a lifespan opens, such as a database, is for the tools and steps that do not run.
        self._app = app.model_copy(update={"lifespan": None})
        self._agent = agent
        self._described: dict[str, ReadyTool] = {}
        self._is_model_down = False

    def check(self, case: Case) -> None:
        name = agent_name(self._app, self._agent or case.agent)
        known = [*self._app.tools_used_by(name), *foreign.DECLARED]
        generated = [f"{source[:56]}_details" for source in (*known, "event")]
        for tool in sorted(
            {*case.tools, *_TOOL_IN_RULE.findall(str(case.expect))} - {*known, *generated}
        ):
            raise SteplineError(f"'{name}' has no tool '{tool}'. It has: {', '.join(known)}.")

    async def run(
        self,
        cases: Mapping[str, tuple[int, Case]],
        repeat: int,
        jobs: int,
        on_trial: Callable[[Trial], None],
    ) -> list[Trial]:
        turns = asyncio.Semaphore(jobs)

        async def in_turn(name: str, line: int, case: Case) -> Trial:
            async with turns:
                on_trial(trial := await self._try(name, line, case))
                return trial

        async with contextlib.aclosing(Catalogue(self._app)) as catalogue:
            # A model must be offered an MCP tool as its server describes it.
            names = {agent_name(self._app, self._agent or case.agent) for _, case in cases.values()}
            await catalogue.start(name for name in names if not self._app.agents[name].handler)
            self._described = catalogue.tools
        return await asyncio.gather(
            *(in_turn(name, *case) for name, case in cases.items() for _ in range(repeat))
        )

    def _replace(self, case: Case, tools: dict[str, ReadyTool]) -> None:
        for name, tool in tools.items():
            if tool.definition.next_event and name not in case.tools:
                continue
            tool.invoker = self._described.get(name, tool).invoker
            stand_ins.replace(tool, lambda _name=name, /, **_: case.tools.get(_name))
            tool.definition = tool.definition.model_copy(update={"job": None})

    async def _try(self, name: str, line: int, case: Case) -> Trial:
        agent = agent_name(self._app, self._agent or case.agent)
        entries, script, began = list[Entry](), _Script(case), time.monotonic()
        remembers = case.memory and self._app.agents[agent].memory
        now = case.now and case.now.replace(tzinfo=case.now.tzinfo or UTC)
        simulation = Simulation(
            with_memory(self._app, agent, case.memory) if remembers else self._app,
            agent,
            replace_tools=lambda tools: self._replace(case, tools),
            approve=lambda request: request["kind"] == "approval" or None,
            on_entry=entries.append,
            starts_at=int(now.timestamp() * 1000) if now else None,
            recording=script,
            only_first=True,
            events=case.events,
        )
        who = {k: v for k, v in identity_headers(case.user, case.tenant).items() if v}
        try:
            result = await simulation.run(case.event, case.key, case.headers | who)
            for pause in _PAUSES:
                if is_in_outage(result) and not self._is_model_down:
                    await asyncio.sleep(pause)
                    result = await simulation.resume(result.journal)
        except BadEvent as error:
            return Trial(name, line, "bad_event", str(error))
        self._is_model_down = is_in_outage(result)
        trial = Trial(
            name,
            line,
            result.status,
            None,
            result.output,
            in_order(calls_in(entries), with_ok=True),
        )
        trial.unanswered, trial.seconds = script.unrecorded, round(time.monotonic() - began, 3)
        self._add_usage(trial, agent, entries)
        # No rule may pass because the model never answered.
        is_unanswered = is_in_outage(result) or result.cause == "model_failed"
        trial.miss = result.reason if is_unanswered else _miss(case, trial, result.reason)
        return trial

    def _add_usage(self, trial: Trial, agent: str, entries: list[Entry]) -> None:
        facts = {model.name: model.price_facts for model in self._app.agents[agent].models}
        used = [(e.model, e.usage) for e in entries if isinstance(e, AboutModel) and e.usage]
        trial.tokens = sum(u.get("input_tokens", 0) + u.get("output_tokens", 0) for _, u in used)
        trial.cost = prices.total([prices.of(model, facts.get(model), u) for model, u in used])


def _miss(case: Case, trial: Trial, reason: str | None) -> str | None:
    seen = {"status": trial.status, "output": trial.output, "calls": trial.calls}
    try:
        if expressions.holds(case.expect, seen):
            return None
        verdict = "is false"
    except ExpressionError as error:
        verdict = f"could not be evaluated ({error})"
    return (
        f"`{case.expect}` {verdict}. The task is {trial.status}{f': {reason}' if reason else '.'}"
    )
