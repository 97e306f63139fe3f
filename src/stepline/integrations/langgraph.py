"""Runs a compiled LangGraph graph durably, such as one from `create_agent`.

Each run of a node is a step, and the calls of a ToolNode pass the gateway. The wrappers that do
this stay on the graph, and do nothing outside a task.
"""

import asyncio
import base64
import re
import uuid
from collections.abc import Iterable
from contextvars import ContextVar
from functools import cache
from typing import Any, Unpack

from stepline.schemas.errors import JsonError
from stepline.schemas.support import exact_json, extras, secrets

extras.require("langgraph", "langgraph", "stepline.integrations.langgraph")

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import merge_configs
from langchain_core.tools import BaseTool, StructuredTool, ToolException
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.constants import START
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command, interrupt
from pydantic import ValidationError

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

State = dict[str, Any]
# Marks a journaled value that is in LangGraph's own encoding.
_ENCODED = "$langgraph"
_SERIALIZER = JsonPlusSerializer()
_meter: ContextVar[Meter | None] = ContextVar("meter", default=None)
_passing = ContextVar("passing", default="")


def durable(graph: Any, **options: Unpack[DurableOptions]) -> Durable[State]:
    """Make a handler that runs a compiled LangGraph graph. It needs the extra `langgraph`.

    List each of the graph's tools in `reads` or in `writes`. To give it Stepline's own tools, pass
    a function that takes a list of those and returns the graph.
    """
    return _LangGraph(graph, **options)


class _LangGraph(Durable[State]):
    def __init__(self, graph: Any, **options: Unpack[DurableOptions]) -> None:
        self._built: dict[str, Any] = {}
        super().__init__(graph, **options)

    def prepare(self, agent: Any) -> Iterable[str]:
        if isinstance(agent, Pregel):
            return _instrument(agent)
        if not callable(agent):
            raise DefinitionError("durable() takes a compiled graph. Call compile() first.")
        return []

    async def start(self, session: Session, prompt: Any, deps: Any, /, **options: Any) -> State:
        try:
            return await self._run(session, prompt, deps, options)
        finally:
            for call in session.notes.values():  # Calls outlive their nodes, but not the graph.
                call.cancel()

    async def _run(self, session: Session, prompt: Any, deps: Any, options: State) -> State:
        graph = self._graph(session).copy({"checkpointer": InMemorySaver()})
        own: RunnableConfig = {
            "configurable": {"thread_id": "task"},
            "callbacks": [_Watcher(session), _ToolGuard(session)],
        }
        config = merge_configs(own, options.pop("config", None))
        given = (
            {"messages": [HumanMessage(prompt, id="prompt")]} if isinstance(prompt, str) else prompt
        )
        while True:
            state: State = await graph.ainvoke(given, config, context=deps, **options)
            if not (left := await graph.aget_state(config)).next:
                return state
            if left.interrupts:
                given = Command(
                    resume={i.id: await _answer(session, i.value) for i in left.interrupts}
                )
            elif await session.ask(f"May the graph go on with {', '.join(left.next)}?"):
                given = None
            else:
                raise StepFailed("A person stopped the graph at a breakpoint.", cause="rejected")

    def _graph(self, session: Session) -> Any:
        if isinstance(self.agent, Pregel):
            if session.own_tools:
                session.refuse(
                    "A compiled graph takes no further tools. Give durable() a function that takes "
                    "Stepline's tools and returns the graph."
                )
            return self.agent
        if (key := str(session.own_tools)) not in self._built:
            graph = self.agent(list(map(_as_tool, session.own_tools)))
            session.require_listed(_instrument(graph))
            self._built[key] = graph
        return self._built[key]

    def output_of(self, result: State) -> Any:
        if not isinstance(result, dict):
            return result
        if "structured_response" in result:
            return result["structured_response"]
        return str(result["messages"][-1].text) if result.get("messages") else result


async def _answer(session: Session, question: Any) -> Any:
    if not (isinstance(question, dict) and "action_requests" in question):
        return await session.ask(as_json(question))
    decisions = []  # For HumanInTheLoopMiddleware.
    for action in question["action_requests"]:
        try:
            final = await session.approve(action["name"], action["args"])
            edit = {"type": "edit", "edited_action": {"name": action["name"], "args": final}}
            decisions.append({"type": "approve"} if final == action["args"] else edit)
        except CallFailed as error:
            decisions.append({"type": "reject", "message": error.text})
    return {"decisions": decisions}


def _instrument(graph: Any) -> list[str]:
    """Returns the names of its tools."""
    names: list[str] = []
    for name, node in list(graph.nodes.items()):
        if isinstance(node.bound, ToolNode):
            tools = node.bound.tools_by_name
            tools.update({own: _guarded(tool) for own, tool in tools.items()})
            names += tools
        elif node.subgraphs:
            names += (tool for inner in node.subgraphs for tool in _instrument(inner))
        elif name != START and not isinstance(node.bound, _Node):
            graph.nodes[name] = node.copy({"bound": _Node(name, node.bound)})
    return names


def _encode(value: Any) -> dict[str, Any]:
    kind, raw = _SERIALIZER.dumps_typed(value)
    if secrets.mask(text := raw.decode("latin-1")) != text:
        raise StepFailed("A secret would be journaled with the graph's state.", cause="secret")
    return {_ENCODED: base64.b64encode(raw).decode(), "as": kind}


def _decode(stored: dict[str, Any]) -> Any:
    return _SERIALIZER.loads_typed((stored["as"], base64.b64decode(stored[_ENCODED])))


def _interrupt_again(question: Any, raised: list[GraphInterrupt]) -> None:
    """On a resume the code has not run, so this takes the answers that it would have taken."""
    for error in raised:
        raise error
    while True:
        interrupt(question)


def _place_of(config: RunnableConfig | None) -> list[Any]:
    about = (config or {}).get("metadata", {})
    nesting = re.sub(r":[\da-f-]+", "", about.get("langgraph_checkpoint_ns", ""))
    return [nesting, about.get("langgraph_step"), str(about.get("langgraph_path"))]


class _Node(Runnable[Any, Any]):
    def __init__(self, name: str, code: Runnable[Any, Any]) -> None:
        self.name, self._code = name, code

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        if (session := current()) and not session.is_inside_step:
            session.refuse(
                f"The node '{self.name}' cannot be journaled. Run its graph with ainvoke."
            )
        return self._code.invoke(input, config, **options)

    async def ainvoke(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Any:
        if (session := current()) is None or session.is_inside_step:
            return await self._code.ainvoke(input, config, **options)
        raised: list[GraphInterrupt] = []

        async def work(meter: Meter) -> Any:
            before = _meter.set(meter)
            try:
                return _encode(_with_ids(await self._code.ainvoke(input, config, **options)))
            except GraphInterrupt as error:
                raised.append(error)
                return {"asks": _encode(error.args[0][0].value)}
            finally:
                _meter.reset(before)

        with session.within(*_place_of(config)):
            stored = await session.step(str(self.name), work)
        if "asks" in stored:
            _interrupt_again(_decode(stored["asks"]), raised)
        return _decode(stored)


def _with_ids(update: Any) -> Any:
    """The graph would give a message another ID on each resume, which a later node may name."""
    for item in update.values() if isinstance(update, dict) else ():
        for message in item if isinstance(item, list) else [item]:
            if isinstance(message, BaseMessage) and message.id is None:
                message.id = str(uuid.uuid4())
    return update


class _Watcher(AsyncCallbackHandler):
    """Meters the models that nodes call."""

    raise_error = True

    def __init__(self, session: Session) -> None:
        self._session, self._loop = session, asyncio.get_running_loop()

    async def on_chat_model_start(
        self, serialized: Any, messages: Any, *, metadata: Any = None, **_: Any
    ) -> None:
        if meter := _meter.get():
            about = metadata or {}
            model = f"{about.get('ls_provider', 'unknown')}:{about.get('ls_model_name', 'model')}"
            begin = meter.begin(model, sum(len(str(m.content)) for m in messages[0]))
            # A node that is no coroutine runs in a thread, with a loop of its own for callbacks.
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(begin, self._loop))
        elif not self._session.is_inside_step:
            self._session.refuse(
                "A model is called outside a node, or beside a subgraph. Give that call a node "
                "of its own."
            )

    async def on_llm_end(self, response: Any, **_: Any) -> None:
        if (meter := _meter.get()) and (
            reply := getattr(response.generations[0][0], "message", None)
        ):
            used = reply.usage_metadata or {}
            details = used.get("input_token_details", {})
            meter.end(
                str(reply.text),
                [(call["id"] or "", call["name"], call["args"]) for call in reply.tool_calls],
                input_tokens=used.get("input_tokens"),
                output_tokens=used.get("output_tokens"),
                cached_tokens=details.get("cache_read"),
                cache_write_tokens=details.get("cache_creation"),
            )


class _ToolGuard(BaseCallbackHandler):
    """Stops what would pass the gateway by. A plain `def` ignores an async handler's error."""

    raise_error = run_inline = True

    def __init__(self, session: Session) -> None:
        self._session = session

    def on_tool_start(self, serialized: Any, input_str: str, **_: Any) -> None:
        if (name := serialized["name"]) != _passing.get():
            self._session.require_read(
                name, "no ToolNode calls it, or its graph is not in `subagents`"
            )


def _as_tool(own: OwnTool) -> BaseTool:
    """Its function is never called, as the gateway takes the call."""
    return StructuredTool(name=own.name, description=own.description, args_schema=own.parameters)


def _guarded(tool: BaseTool) -> BaseTool:
    if getattr(type(tool), "ainvoke", None) is _call:
        return tool
    own = tool.model_copy()
    own.__class__ = _with_gateway(type(tool))
    return own


@cache
def _with_gateway(kind: type[Any]) -> Any:
    return type(kind.__name__, (kind,), {"ainvoke": _call, "__module__": __name__})


async def _call(tool: Any, call: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
    async def usual(arguments: dict[str, Any]) -> Any:
        kind: Any = type(tool).__bases__[0]
        return await kind.ainvoke(
            tool, call | {"args": call["args"] | arguments}, config, **options
        )

    if (session := current()) is None or session.is_inside_step:
        return await usual({})
    place = [*_place_of(config), call["id"], tool.name]
    if tool.name in session.subagents:
        with session.within(*place):
            return await usual({})
    schema = convert_to_openai_tool(tool)["function"]["parameters"]
    is_typed = not isinstance(tool.tool_call_schema, dict)
    # The others are injected, such as the graph's state.
    given = {
        k: v for k, v in call["args"].items() if k in schema.get("properties", ()) or not is_typed
    }
    if is_typed:
        tool.tool_call_schema.model_validate(given)
    raised: list[GraphInterrupt] = []

    async def perform(final: dict[str, Any]) -> Any:
        try:
            if is_typed:
                tool.tool_call_schema.model_validate(final)
        except ValidationError as error:
            raise Refused(f"Invalid arguments: {error.errors()[0]['msg']}") from None
        _passing.set(tool.name)
        try:
            result = await usual(final)
            if isinstance(result, ToolMessage) and result.status == "error":
                raise ToolException(result.text)
        except GraphInterrupt as error:
            raised.append(error)
            raise ToolDeclined("interrupt", _encode(error.args[0][0].value)) from None
        except ToolException as error:
            if session.is_write(tool.name):  # It may have had its effect before it raised.
                raise
            raise ToolDeclined("error", {"message": str(error)}) from None
        return _to_journal(result)

    # After an interrupt, a node makes all of its calls again.
    key = exact_json.digest(session.scope, place, given)
    if key not in session.notes:
        session.notes[key] = asyncio.ensure_future(session.call(tool.name, given, perform, schema))
        session.notes[key].add_done_callback(lambda done: done.cancelled() or done.exception())
    about: dict[str, Any] = {"tool_call_id": call["id"], "name": tool.name, "id": key[:32]}
    try:
        data = await asyncio.shield(session.notes[key])
    except ToolDeclined as declined:
        if declined.name == "interrupt":
            del session.notes[key]
            _interrupt_again(_decode(declined.data), raised)
        return ToolMessage(str(declined.data.get("message", declined)), status="error", **about)
    except CallFailed as error:
        return ToolMessage(error.text, status="error", **about)
    if isinstance(data, dict) and _ENCODED in data:
        return _decode(data)
    return ToolMessage(data if isinstance(data, str) else exact_json.dumps(data).decode(), **about)


def _to_journal(result: Any) -> Any:
    """As JSON where that loses nothing, so that rules and people can read it."""
    if not (
        isinstance(result, ToolMessage)
        and isinstance(result.content, str)
        and result.artifact is None
    ):
        return _encode(result)
    try:
        data = exact_json.loads(result.content)
    except JsonError:
        return result.content
    return result.content if isinstance(data, str) else data
