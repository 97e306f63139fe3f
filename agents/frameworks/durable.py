"""The handler that runs another framework's agent. Each integration is a subclass."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypedDict, TypeVar, Unpack

from stepline.agents.handler.task import Task, steps_of
from stepline.agents.program import Context
from stepline.agents.prompting import documents
from stepline.agents.prompting.attachments import Shown
from stepline.schemas.definitions import foreign
from stepline.schemas.errors import DefinitionError, JsonError, StepFailed
from stepline.schemas.support import describe, exact_json
from stepline.state.journal.entries import Entry, Note
from stepline.state.runs import Wait
from stepline.tools.kinds import causes

from .session import Session, why_unlisted

Result = TypeVar("Result")
FromTask = Callable[[Task[Any, Any]], Any]
_LOOK_AGAIN_MS = 10_000


class DurableOptions(TypedDict, total=False):
    """The options of `durable`."""

    reads: foreign.ToolKeys
    """The agent's tools that only read. Give a list of names, or give each name the keys of a tool.
    A tool that is in neither `reads` nor `writes` is refused.
    """
    writes: foreign.ToolKeys
    """The agent's tools that change something, in the same two forms. A person approves each write
    unless its keys say otherwise.
    """
    prompt: FromTask
    """A function of the task that makes the prompt. By default the prompt is the event, marked as
    outside data.
    """
    deps: FromTask
    """A function of the task that makes the agent's dependencies, which OpenAI Agents and LangGraph
    call the context.
    """
    subagents: Mapping[str, Any]
    """For each tool whose function runs another agent, that agent. Its turns and calls are then
    journaled too.
    """
    tools: Sequence[str]
    """Which of the Stepline agent's own `tools` the model is offered too. By default it gets all of
    them, unless your own handler runs the agent.
    """


class Durable(Generic[Result]):
    """Another framework's agent, with its model turns and tool calls journaled.

    Use it as an agent's `handler`, or await its `run` in a handler of your own. To add a framework,
    subclass it and write `prepare`, `start` and `output_of`.
    """

    def __init__(self, agent: Any, **options: Unpack[DurableOptions]) -> None:
        for unknown in options.keys() - DurableOptions.__annotations__.keys():
            known = ", ".join(DurableOptions.__annotations__)
            raise DefinitionError(f"durable() has no option '{unknown}'. It takes: {known}.")
        self.agent, self._options = agent, options
        """The framework's own agent."""
        self._tools = foreign.declare(options.get("reads", ()), options.get("writes", ()))
        self.subagents = options.get("subagents", {})
        """The option `subagents`."""
        if not isinstance(self.subagents, Mapping):
            raise DefinitionError("`subagents` gives each tool's agent, as in {'research': agent}.")
        names = [name for own in (agent, *self.subagents.values()) for name in self.prepare(own)]
        if reason := why_unlisted(names, {*self._tools, *self.subagents}):
            raise DefinitionError(reason)
        # Part of the agent's version.
        self.__qualname__ = f"{type(self).__name__}({', '.join(self._tools)})"

    def prepare(self, agent: Any) -> Iterable[str]:
        """Check an agent as the app loads, and return the tool names that are known by then."""
        raise NotImplementedError

    async def start(self, session: Session, prompt: Any, deps: Any, /, **options: Any) -> Result:
        """Run the agent, with its turns and calls going through the session."""
        raise NotImplementedError

    def output_of(self, result: Result) -> Any:
        """Pick the task's output from the framework's result."""
        raise NotImplementedError

    async def __call__(self, task: Task[Any, Any]) -> Any:
        return self.output_of(await self.run(task))

    async def run(
        self, task: Task[Any, Any], prompt: Any = None, *, deps: Any = None, **options: Any
    ) -> Result:
        """Run the agent as one part of a handler, and return the framework's own result.

        The `prompt` must be the same each time that the handler runs. `options` go to the
        framework's function that runs an agent.
        """
        steps = steps_of(task)
        context = steps.context
        prompt = await self._made("prompt", task) if prompt is None else prompt
        deps = await self._made("deps", task) if deps is None else deps
        # With it in their paths, turns that answered another prompt are not taken for this one's.
        asked = exact_json.digest(prompt if isinstance(prompt, str) else None)[:8]
        root = await steps.numbered(f"agent@{asked}.")
        session = Session(steps, f"{root}.", self._tools, self.subagents, self._own_tools(context))
        try:
            with session.entered():
                given = _event_as_prompt(context) if prompt is None else prompt
                result = await self.start(session, given, deps, **options)
        except Exception as error:
            if session.fault is None and causes.is_unreachable(error):
                await _wait_for_its_server(context, error)
            raise session.fault or error from error.__cause__
        if session.fault:
            raise session.fault
        return result

    async def _made(self, name: str, task: Task[Any, Any]) -> Any:
        make: Any = self._options.get(name)
        made = make(task) if make else None
        return await made if inspect.isawaitable(made) else made

    def _own_tools(self, context: Context) -> Sequence[str]:
        """A handler's tools are not its model's, unless it says so."""
        agent = context.agent
        own = self._options.get("tools", agent.tools if agent.handler is self else ())
        for name in own:
            if name not in agent.tools or name in self._tools:
                problem = "is the framework's too" if name in self._tools else "is not the agent's"
                raise StepFailed(f"Stepline's tool '{name}' {problem}.", cause="unknown_tool")
        return own


def as_json(value: Any) -> Any:
    """Turn a tool's result into JSON data. A value that JSON cannot hold becomes its text."""
    try:
        return exact_json.round_trip(exact_json.plain(value))[1]
    except (JsonError, ValueError):
        return str(value)


def _event_as_prompt(context: Context) -> str:
    event = context.event
    describe = documents.of_burst if event.joined else documents.of_event
    shown = Shown(event.all_data if event.joined else event.data)
    return f"{documents.DATA_RULE}\n\n{documents.render(describe(context.screen, event, shown))}"


async def _wait_for_its_server(context: Context, error: Exception) -> None:
    """A framework connects to its MCP servers on every run, outside any step."""
    run = context.run

    async def park() -> Entry:
        reason = f"a server of the agent is unavailable: {describe(error)}"
        await run.waiting.park(Wait(reason, run.journal.now_ms() + _LOOK_AGAIN_MS, is_outage=True))

    await run.step("/unavailable", Note, park)
