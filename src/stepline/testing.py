"""Test an agent with no servers: a scripted model, fake tools, and crashes where you choose."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypedDict, Unpack

from stepline.agents.frameworks.durable import Durable
from stepline.agents.models.prompts import Prompt, ToolCall, Turn, texts_of
from stepline.operators.trials import rehearsal, stand_ins
from stepline.operators.trials.simulated_tasks import Checkpoint
from stepline.operators.trials.simulation import (
    Result,
    Simulation,
    agent_name,
    identity_headers,
    with_memory,
)
from stepline.schemas.definitions import foreign
from stepline.schemas.definitions.app import App
from stepline.schemas.definitions.loading import load_app
from stepline.schemas.errors import StepFailed, SteplineError
from stepline.schemas.support import exact_json
from stepline.tools.calls import ReadyTool

__all__ = ["FakeTool", "Result", "ScriptedModel", "call", "rehearse", "simulate", "simulate_async"]

_After = float | timedelta


@dataclass(frozen=True)
class _Call:
    tool: str
    arguments: dict[str, Any]


def call(tool: str, /, **arguments: Any) -> _Call:
    """Make a turn of a `ScriptedModel` that calls a tool. A list of these calls several at once."""
    return _Call(tool, arguments)


class ScriptedModel:
    """Stands in for a model, and gives its turns in order.

    Each turn is a text, a `call(...)`, a list of calls, or data to answer as JSON. The task fails
    with `script_ended` if it asks for more turns.
    """

    def __init__(self, *turns: Any) -> None:
        self._turns = turns
        self.seen: list[str] = []
        """For each turn that was asked for, the newest thing that the model was shown, as text."""

    async def __call__(self, prompt: Prompt, body: bytes) -> Turn:
        self.seen.append("\n".join(texts_of(prompt.messages[-1])))
        if len(self.seen) > len(self._turns):
            reason = f"The script has {len(self._turns)} turns, but another was asked for."
            raise StepFailed(reason, cause="script_ended")
        turn = self._turns[len(self.seen) - 1]
        calls = turn if isinstance(turn, list) else [turn]
        if not calls or not all(isinstance(item, _Call) for item in calls):
            return Turn(turn if isinstance(turn, str) else exact_json.dumps(turn).decode())
        written = [(c.tool, exact_json.dumps(c.arguments).decode()) for c in calls]
        return Turn(calls=[ToolCall(f"call{n}", *each) for n, each in enumerate(written)])


class FakeTool:
    """Stands in for a tool. It gives its replies in order, and then repeats the last.

    A reply that is an exception is raised.
    """

    def __init__(self, reply: Any, /, *more: Any) -> None:
        self._replies = (reply, *more)
        self.calls: list[dict[str, Any]] = []
        """The arguments of each call so far."""

    def __call__(self, /, **arguments: Any) -> Any:
        self.calls.append(arguments)
        reply = self._replies[min(len(self.calls), len(self._replies)) - 1]
        if isinstance(reply, Exception):
            raise reply
        return reply


async def simulate_async(
    app: App | str | os.PathLike[str],
    event: Any = None,
    *,
    agent: str | None = None,
    key: str | None = None,
    user: str | None = None,
    tenant: str | None = None,
    memory: Mapping[str, Any] | None = None,
    model: ScriptedModel | None = None,
    tools: Mapping[str, Callable[..., Any]] | None = None,
    approve: bool | Callable[[Mapping[str, Any]], bool | None] | None = None,
    crash_after: int | Collection[int] = (),
    resources: Any = None,
    stop_at_wait: bool = False,
    journal: Any = None,
    events: Sequence[tuple[_After, Any]] = (),
    signals: Sequence[tuple[_After, str] | tuple[_After, str, Any]] = (),
) -> Result:
    """Run one event through the real loop, gateway and journal, in memory.

    A model or tool that you do not replace is really called, writes included. Sleeps are skipped,
    nothing is published, and neither quotas nor budgets apply. A bad event raises `SteplineError`,
    and so does code that no longer fits its `journal`.

    - `app` is an `App` or the path of its file, and `agent` picks one of several agents.
    - `event` is the event's data, or a record's bytes to try the decoding too.
    - `key`, `user` and `tenant` are the event's, and `memory` is what its key starts with.
    - `model` replaces the agent's model. A `durable` agent needs its framework's own fake.
    - `tools` gives a `FakeTool` or any function by tool name. Its result is the tool's raw
      reply, so the contract still applies.
    - `approve` is True, False, or a function of the request. By default a task that asks a
      person ends as `waiting`.
    - `crash_after` is a step's number, or several, after which the task is dropped and resumed.
      A crash while another branch has a write in flight leaves the task `waiting`.
    - `resources` stands in for the value of the app's `lifespan`.
    - `stop_at_wait` ends the task as `waiting` at its next sleep or question.
    - `journal` is an earlier result's, in place of the event. The task goes on from there with
      this app's code, which tests a deploy.
    - `events` are later events of the key, each as `(seconds after the start, event)`.
    - `signals` are signals, each as `(seconds, name)` or `(seconds, name, data)`.
    """
    if event is None and journal is None and events:
        (_, event), *events = events

    failed_assertions: list[AssertionError] = []

    def replace_tools(real: dict[str, ReadyTool]) -> None:
        for name, fake in (tools or {}).items():
            if name in real:
                stand_ins.replace(real[name], fake, failed_assertions.append)

    loaded = app if isinstance(app, App) else load_app(app)
    if model and isinstance(loaded.agents[agent_name(loaded, agent)].handler, Durable):
        raise SteplineError(
            "A `durable` agent asks its own model. Give it its framework's fake one."
        )
    known = [*loaded.tools, *foreign.DECLARED]
    for name in (name for name in tools or () if name not in known):
        raise SteplineError(f"The app has no tool '{name}'. It has: {', '.join(known)}.")
    if resources is not None:
        loaded = loaded.model_copy(update={"lifespan": lambda: contextlib.nullcontext(resources)})
    if journal is not None and (event is not None or not isinstance(journal, Checkpoint)):
        raise SteplineError("Give either an event, or the `journal` of an earlier result.")
    simulation = Simulation(
        with_memory(loaded, agent, memory) if memory else loaded,
        agent,
        model,
        replace_tools,
        approve=approve if callable(approve) else lambda _: approve,
        crash_after=[crash_after] if isinstance(crash_after, int) else crash_after,
        stop_at_wait=stop_at_wait,
        events=events,
        signals=signals,
    )
    headers = identity_headers(user, tenant)
    result = await (simulation.resume(journal) if journal else simulation.run(event, key, headers))
    # The gateway took these for faults of the tool, but they are the test's verdict.
    for assertion in failed_assertions:
        raise assertion
    return result


class _Options(TypedDict, total=False):
    agent: str | None
    key: str | None
    user: str | None
    tenant: str | None
    memory: Mapping[str, Any] | None
    model: ScriptedModel | None
    tools: Mapping[str, Callable[..., Any]] | None
    approve: bool | Callable[[Mapping[str, Any]], bool | None] | None
    crash_after: int | Collection[int]
    resources: Any
    stop_at_wait: bool
    journal: Any
    events: Sequence[tuple[_After, Any]]
    signals: Sequence[tuple[_After, str] | tuple[_After, str, Any]]


def simulate(
    app: App | str | os.PathLike[str], event: Any = None, **options: Unpack[_Options]
) -> Result:
    """Run `simulate_async`, with the same arguments, in a test that has no event loop."""
    return asyncio.run(simulate_async(app, event, **options))


def rehearse(
    app: App | str | os.PathLike[str], *samples: str | os.PathLike[str], offline: bool = False
) -> None:
    """Run `stepline rehearse`, and fail the test if a sample does not end as expected.

    `samples` are files or folders, by default the folder `rehearsals` beside the app's file. With
    `offline`, a stand-in takes the model's place.
    """
    files = rehearsal.sample_files("" if isinstance(app, App) else app, list(map(Path, samples)))
    loaded = app if isinstance(app, App) else load_app(app)
    rows = asyncio.run(rehearsal.rehearse(loaded, files, offline=offline))
    if missed := [
        f"{r.tool}, {r.kind}, {r.sample}: {'; '.join(r.misses)}" for r in rows if r.misses
    ]:
        raise AssertionError("\n".join([f"{len(missed)} of {len(rows)} samples missed:", *missed]))
