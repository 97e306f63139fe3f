"""Runs an agent of the OpenAI Agents SDK durably.

Within a task, every run gets a copy of its agent whose model and tools go through the session.
"""

import asyncio
import copy
import dataclasses
import inspect
from collections.abc import Iterable
from functools import cache, partial
from typing import Any, Unpack

from stepline.schemas.errors import JsonError
from stepline.schemas.support import exact_json, extras

extras.require("agents.run", "openai-agents", "stepline.integrations.openai_agents")

from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner
from agents.tool_context import ToolContext
from openai.types.responses import Response
from pydantic import TypeAdapter

import agents
from agents import (
    Agent,
    FunctionTool,
    Handoff,
    Model,
    ModelProvider,
    ModelResponse,
    RunConfig,
    Runner,
    RunResult,
)
from agents import tool as sdk_tools
from stepline import DefinitionError, Refused

from . import CallFailed, Durable, DurableOptions, Meter, OwnTool, Session, as_json, current

_RESPONSE = TypeAdapter(ModelResponse)
# These run at the provider, as part of a turn.
_HOSTED = (
    agents.FileSearchTool,
    agents.WebSearchTool,
    agents.HostedMCPTool,
    agents.ImageGenerationTool,
    agents.CodeInterpreterTool,
    agents.ToolSearchTool,
)
_NO_STREAMING = "A task has nobody to stream to. Use Runner.run, and no `on_stream`."


def durable(agent: Agent[Any], **options: Unpack[DurableOptions]) -> Durable[RunResult]:
    """Make a handler that runs an agent of the OpenAI Agents SDK. It needs the extra
    `openai-agents`.

    List each of the agent's tools in `reads` or in `writes`.
    """
    if not isinstance(runner := get_default_agent_runner(), _Runner):
        set_default_agent_runner(_Runner(runner))
    return _OpenAIAgents(agent, **options)


class _OpenAIAgents(Durable[RunResult]):
    def prepare(self, agent: Any) -> Iterable[str]:
        if not isinstance(agent, Agent):
            raise DefinitionError("This durable() takes an Agent of the OpenAI Agents SDK.")
        team = [agent]
        for member in team:
            team += (
                h for h in member.handoffs if isinstance(h, Agent) and all(h is not m for m in team)
            )
            for tool in member.tools:
                if not isinstance(tool, (FunctionTool, *_HOSTED)):
                    raise DefinitionError(_cannot_pass(tool))
                if not _runs_an_agent(tool):
                    yield tool.name

    async def start(self, session: Session, prompt: Any, deps: Any, /, **options: Any) -> RunResult:
        own = list(map(_as_tool, session.own_tools))
        agent = self.agent.clone(tools=[*self.agent.tools, *own]) if own else self.agent
        return await Runner.run(agent, prompt, context=deps, **options)

    def output_of(self, result: RunResult) -> Any:
        return result.final_output


class _Runner(AgentRunner):
    """Every run passes here, also that of a guardrail or of an agent that is a tool."""

    def __init__(self, usual: AgentRunner) -> None:
        self._usual = usual

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if (session := current()) is None:
            return await self._usual.run(starting_agent, input, **options)
        if options.get("session") is not None:
            session.refuse(
                "A `session` would store each message again on every resume. Give the earlier "
                "messages in the prompt instead."
            )
        config = options.get("run_config") or RunConfig()
        config = RunConfig(**config) if isinstance(config, dict) else config
        config = dataclasses.replace(
            config, model=_journaled(config.model), model_provider=_Provider(config.model_provider)
        )
        options["run_config"] = config
        with session.within(starting_agent.name):
            return await self._usual.run(_Team().copy_of(starting_agent), input, **options)

    def run_sync(self, *arguments: Any, **options: Any) -> RunResult:
        if session := current():
            session.refuse("Runner.run_sync cannot be journaled. Await Runner.run instead.")
        return self._usual.run_sync(*arguments, **options)

    def run_streamed(self, *arguments: Any, **options: Any) -> Any:
        if session := current():
            session.refuse(_NO_STREAMING)
        return self._usual.run_streamed(*arguments, **options)


class _Team:
    """The copies of one run's agents, which may hand off to each other in a circle."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}

    def copy_of(self, agent: Agent[Any]) -> Agent[Any]:
        if id(agent) not in self._copies:
            own = copy.copy(agent)
            self._copies[id(agent)] = (agent, own)
            kind: Any = type(agent)
            own.__class__ = _with_gateway(kind)
            own.model = _journaled(agent.model)
            own.handoffs = list(map(self._handoff, agent.handoffs))
        return self._copies[id(agent)][1]

    def _handoff(self, target: Any) -> Any:
        if not isinstance(target, Handoff):
            return self.copy_of(target)

        async def hand_off(context: Any, arguments: str) -> Agent[Any]:
            return self.copy_of(await target.on_invoke_handoff(context, arguments))

        own = copy.copy(target)
        own.on_invoke_handoff = hand_off
        return own


@cache
def _with_gateway(kind: Any) -> Any:
    async def get_all_tools(self: Any, run_context: Any) -> list[Any]:
        return list(map(_guarded, await kind.get_all_tools(self, run_context)))

    return type(kind.__name__, (kind,), {"get_all_tools": get_all_tools})


class _Provider(ModelProvider):
    def __init__(self, usual: ModelProvider) -> None:
        self._usual = usual

    def get_model(self, model_name: str | None) -> Any:
        return _journaled(self._usual.get_model(model_name))


def _journaled(model: Any) -> Any:
    if not isinstance(model, Model) or getattr(model, "is_journaled", False):
        return model
    own: Any = copy.copy(model)
    name = f"openai:{getattr(model, 'model', type(model).__name__)}"

    async def get_response(*arguments: Any, **options: Any) -> ModelResponse:
        async def request(meter: Meter) -> Any:
            await meter.begin(
                name, len(str([options.get("system_instructions"), options.get("input")]))
            )
            reply = await model.get_response(*arguments, **options)
            texts = filter(None, map(agents.ItemHelpers.extract_last_text, reply.output))
            calls = [
                (c.call_id, c.name, c.arguments) for c in reply.output if c.type == "function_call"
            ]
            used, cached = reply.usage, reply.usage.input_tokens_details.cached_tokens
            meter.end(
                "".join(texts),
                calls,
                input_tokens=used.input_tokens,
                output_tokens=used.output_tokens,
                cached_tokens=cached,
            )
            stored = _RESPONSE.dump_python(reply, mode="json", by_alias=True, warnings=False)
            return stored | {
                "output": [item.to_dict(mode="json", warnings=False) for item in reply.output]
            }

        session = current()
        if session is None or session.is_inside_step:
            return await model.get_response(*arguments, **options)
        return _read_back(await session.turn(name, request))

    own.get_response, own.is_journaled = get_response, True
    return own


def _read_back(stored: dict[str, Any]) -> ModelResponse:
    """The SDK does not validate a provider's items, so they are built as it builds them."""
    reply = _RESPONSE.validate_python(stored | {"output": []})
    reply.output = Response.model_construct(output=stored["output"]).output
    return reply


def _as_tool(own: OwnTool) -> FunctionTool:
    """Its function is never called, as the gateway takes the call."""
    unused: Any = None
    return FunctionTool(own.name, own.description, own.parameters, unused, strict_json_schema=False)


def _runs_an_agent(tool: Any) -> bool:
    origin = sdk_tools.get_function_tool_origin(tool) if isinstance(tool, FunctionTool) else None
    return origin is not None and origin.type == agents.ToolOriginType.AGENT_AS_TOOL


def _cannot_pass(tool: Any) -> str:
    return f"The tool '{tool.name}' cannot pass Stepline's gateway. Make it a function tool."


def _guarded(tool: Any) -> Any:
    session = current()
    assert session, "only a session's agents are copied"
    if isinstance(tool, _HOSTED):
        session.require_read(tool.name, "it runs at the provider")
        return tool
    if not isinstance(tool, FunctionTool):
        session.refuse(_cannot_pass(tool))
    is_agent = _runs_an_agent(tool) or tool.name in session.subagents
    if not is_agent:
        session.require_listed([tool.name])
    # As it is, the tool would turn any exception into a text, which would pass for its result.
    bare = sdk_tools.set_function_tool_failure_error_function(copy.copy(tool), None)

    async def invoke(context: ToolContext[Any], text: str) -> Any:
        if session.is_inside_step:
            if not is_agent:
                session.require_read(
                    tool.name, "its agent runs inside another tool. Name that in `subagents`"
                )
            return await tool.on_invoke_tool(context, text)
        try:
            given = exact_json.loads(text or "{}")
            if not isinstance(given, dict):
                return "The arguments must be one JSON object."
            wanted: Any = tool.needs_approval
            wanted = wanted(context, given, context.tool_call_id) if callable(wanted) else wanted
            if await wanted if inspect.isawaitable(wanted) else wanted:
                given = await session.approve(tool.name, given, tool.params_json_schema)
            if is_agent:
                with session.within(context.tool_call_id, given):
                    return await tool.on_invoke_tool(context, exact_json.dumps(given).decode())
            return await session.call(
                tool.name, given, partial(_perform, bare, context), tool.params_json_schema
            )
        except JsonError:
            return "The arguments are not valid JSON."
        except CallFailed as error:
            if error.cause != "tool_failed" or tool.on_invoke_tool is None:
                return error.text
            told = await sdk_tools.maybe_invoke_function_tool_failure_error_function(
                function_tool=tool, context=context, error=error
            )
            if told is None:
                session.refuse(str(error), error.cause)
            return told

    own = copy.copy(tool)
    # A wait for a person is no slow call, so the timeout is kept on the call itself.
    own.on_invoke_tool, own.needs_approval, own.timeout_seconds = invoke, False, None
    return own


async def _perform(tool: FunctionTool, context: ToolContext[Any], arguments: dict[str, Any]) -> Any:
    try:
        async with asyncio.timeout(tool.timeout_seconds):
            return as_json(await tool.on_invoke_tool(context, exact_json.dumps(arguments).decode()))
    except agents.ModelBehaviorError as error:
        if not str(error).startswith("Invalid JSON input"):
            raise
        raise Refused(str(error)) from None
