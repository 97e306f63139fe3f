"""Runs a Pydantic AI agent durably, as one of its durable execution engines."""

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from typing import Any, Unpack

from stepline.schemas.support import extras

extras.require("pydantic_ai", "pydantic-ai", "stepline.integrations.pydantic_ai")

from pydantic import TypeAdapter, ValidationError
from pydantic_ai import (
    Agent,
    AgentRunResult,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    Tool,
    ToolApproved,
    ToolDenied,
    ToolReturn,
    durable_exec,
    exceptions,
    messages,
)
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset

from stepline import DefinitionError, Refused, StepFailed

from . import (
    CallFailed,
    Durable,
    DurableOptions,
    Meter,
    OwnTool,
    Session,
    ToolDeclined,
    as_json,
    current,
)

# Marks a journaled result that is more than the tool's data.
_MORE = "$pydantic_ai"
_RETURN: TypeAdapter[ToolReturn[Any]] = TypeAdapter(ToolReturn)
_USAGE = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_tokens": "cache_read_tokens",
    "cache_write_tokens": "cache_write_tokens",
}
# The arguments of the call at hand: as the model wrote them, and as they were validated.
_arguments: ContextVar[tuple[Any, Any]] = ContextVar("arguments", default=(None, None))


def durable(
    agent: Agent[Any, Any], **options: Unpack[DurableOptions]
) -> Durable[AgentRunResult[Any]]:
    """Make a handler that runs a Pydantic AI agent. It needs the extra `pydantic-ai`.

    List each of the agent's tools in `reads` or in `writes`.
    """
    return _PydanticAI(agent, **options)


class _PydanticAI(Durable[AgentRunResult[Any]]):
    def prepare(self, agent: Any) -> Iterable[str]:
        if not hasattr(agent, "toolsets"):
            raise DefinitionError("This durable() takes an Agent of Pydantic AI.")
        # A wrapper may rename or hide its tools, so those are checked in each run.
        return [
            name for own in agent.toolsets if isinstance(own, FunctionToolset) for name in own.tools
        ]

    async def start(
        self, session: Session, prompt: Any, deps: Any, /, **options: Any
    ) -> AgentRunResult[Any]:
        own = FunctionToolset(list(map(_as_tool, session.own_tools)), id="stepline")
        options["toolsets"] = [*options.get("toolsets", ()), *[own] * bool(own.tools)]
        with contextlib.ExitStack() as stack:
            for agent in (self.agent, *self.subagents.values()):
                if SteplineDurability.from_agent(agent) is None:
                    both = [agent.root_capability, SteplineDurability(name=agent.name or "agent")]
                    stack.enter_context(agent.override(capabilities=both))
            result: AgentRunResult[Any] = await self.agent.run(
                prompt, deps=deps, infer_name=False, **options
            )
        return result

    def output_of(self, result: AgentRunResult[Any]) -> Any:
        return result.output


def _session() -> Session:
    session = current()
    assert session, "the engine is active only in a session"
    return session


def _as_tool(own: OwnTool) -> Tool[Any]:
    """Its function is never called, as the gateway takes the call."""
    return Tool.from_schema(dict, own.name, own.description, own.parameters)


class _ModelFailed(exceptions.ModelAPIError, StepFailed):
    """Code that catches the framework's own error keeps working."""

    def __init__(self, model: str, error: StepFailed) -> None:
        super().__init__(model, str(error))
        self.cause, self.step = error.cause, error.step


class _Backend(durable_exec.JournalCallableOperationBackend[None]):
    async def execute(
        self,
        *,
        operation_id: Any,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[Any, ...],
        config: None,
    ) -> object:
        if not isinstance(operation_id, durable_exec.ModelRequestId):
            return await _session().step(name, lambda _: body())
        _, history, *_, context = cache_key
        model = f"{context.model.system}:{operation_id.model_name}"

        async def request(meter: Meter) -> object:
            await meter.begin(
                model, sum(len(str(getattr(p, "content", ""))) for m in history for p in m.parts)
            )
            payload: Any = await body()
            reply = payload.get("response", payload)
            parts = [(part.get("part_kind"), part) for part in reply.get("parts", ())]
            text = "".join(part["content"] for kind, part in parts if kind == "text")
            calls = [
                (p["tool_call_id"], p["tool_name"], p["args"])
                for kind, p in parts
                if kind == "tool-call"
            ]
            meter.end(
                text,
                calls,
                **{ours: reply.get("usage", {}).get(its) for ours, its in _USAGE.items()},
            )
            return payload

        try:
            return await _session().turn(model, request)
        except StepFailed as error:
            raise _ModelFailed(operation_id.model_name, error) from None


class SteplineDurability(durable_exec.BaseDurabilityCapability[Any]):
    """`durable` adds this for each run, unless the agent has it."""

    # Tools pass the gateway instead, which needs no toolset to have an ID.
    engine_spec = durable_exec.DurabilityEngineSpec(
        engine_name="Stepline",
        durable_unit_noun="step",
        durable_container_noun="task",
        codec=durable_exec.JSON_CODEC,
        wrapped_toolset_kinds=frozenset(),
    )

    @property
    def in_durable_context(self) -> bool:
        return (session := current()) is not None and not session.is_inside_step

    def get_durable_operation_backend(self) -> _Backend:
        config = durable_exec.RoleBasedOperationConfig(
            model=None, event=None, capability=None, tool=None
        )
        return _Backend(agent_name=self.name, default_model_id=self.default_model_id, config=config)

    async def durable_sleep(self, seconds: float) -> None:
        await _session().sleep(seconds)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        return _Gateway(toolset) if current() else None

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        if current() is None:
            return await handler(args)
        before = _arguments.set((call.args_as_dict(), dict(args)))
        try:
            with _session().within(
                ctx.run_step, call.tool_call_id, call.tool_name, call.args_as_dict()
            ):
                return await super().wrap_tool_execute(
                    ctx, call=call, tool_def=tool_def, args=args, handler=handler
                )
        finally:
            _arguments.reset(before)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        results = DeferredToolResults()
        for call in requests.approvals if current() else ():
            given, tool = call.args_as_dict(), ctx.tools.get(call.tool_name)
            try:
                final = await _session().approve(
                    call.tool_name, given, tool.parameters_json_schema if tool else None
                )
                results.approvals[call.tool_call_id] = ToolApproved(
                    override_args=None if final == given else final
                )
            except CallFailed as error:
                results.approvals[call.tool_call_id] = ToolDenied(error.text)
        return results if results.approvals else None


class _Gateway(WrapperToolset[Any]):
    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        _session().require_listed(
            name for name, tool in tools.items() if tool.tool_def.kind != "external"
        )
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        session = _session()
        if session.is_inside_step:
            session.require_read(
                name, "its agent runs inside another tool. Name that in `subagents`"
            )
        if session.is_inside_step or name in session.subagents:
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        written, validated = _arguments.get()
        given = written if tool_args == validated else as_json(tool_args)

        async def perform(final: dict[str, Any]) -> Any:
            try:
                arguments = (
                    tool_args
                    if final == given
                    else tool.args_validator.validate_python(final, context=ctx.validation_context)
                )
            except ValidationError as error:
                raise Refused(f"Invalid arguments: {error.errors()[0]['msg']}") from None
            own = dataclasses.replace(ctx, pending_messages=[])
            try:
                return _to_journal(await self.wrapped.call_tool(name, arguments, own, tool), own)
            except (exceptions.ApprovalRequired, exceptions.CallDeferred) as error:
                raise ToolDeclined(
                    type(error).__name__, {"metadata": as_json(error.metadata)}
                ) from None
            except (exceptions.ModelRetry, exceptions.ToolFailed) as error:
                if session.is_write(name):  # It may have had its effect before it raised.
                    raise
                raise ToolDeclined(type(error).__name__, {"message": error.message}) from None

        try:
            return _from_journal(
                await session.call(name, given, perform, tool.tool_def.parameters_json_schema), ctx
            )
        except ToolDeclined as declined:
            raise getattr(exceptions, declined.name, exceptions.ToolFailed)(
                **declined.data
            ) from None
        except CallFailed as error:
            raise exceptions.ToolFailed(error.text) from None


def _to_journal(result: Any, ctx: RunContext[Any]) -> Any:
    parts = result if isinstance(result, list | tuple) else [result]
    has_files = any(isinstance(part, messages.BinaryContent | messages.FileUrl) for part in parts)
    if not (has_files or ctx.pending_messages or isinstance(result, ToolReturn)):
        return as_json(result)
    dump = messages.ModelMessagesTypeAdapter.dump_python
    enqueued = [
        (dump(own.messages, mode="json"), own.priority) for own in ctx.pending_messages or ()
    ]
    whole = result if isinstance(result, ToolReturn) else ToolReturn(result)
    return as_json({_MORE: _RETURN.dump_python(whole, mode="json"), "enqueued": enqueued})


def _from_journal(data: Any, ctx: RunContext[Any]) -> Any:
    if not (isinstance(data, dict) and _MORE in data):
        return data
    for stored, priority in data["enqueued"]:
        ctx.enqueue(*messages.ModelMessagesTypeAdapter.validate_python(stored), priority=priority)
    return _RETURN.validate_python(data[_MORE])
