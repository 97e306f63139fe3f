"""LangGraph with its Postgres checkpointer.

These are graphs of one node per step, because durability="sync" waits between supersteps, and the
functional API runs all of its tasks within one. Messages are plain dicts, which are cheaper than
LangChain's classes.
"""

import contextlib
import itertools
import operator
from collections.abc import AsyncIterator
from typing import Annotated, TypedDict

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import END, START, StateGraph
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from . import work

PACKAGE = "langgraph"

_CONNECTIONS = 20  # As many as DBOS has.


class _Steps(TypedDict):
    # Only the latest result, so that no checkpoint stores the earlier ones again.
    result: work.Json
    count: int


class _Chat(TypedDict):
    messages: Annotated[list[work.Json], operator.add]


# All async, since LangGraph sends a plain function to a thread.
async def _produce(state: _Steps) -> _Steps:
    result = await work.produce()
    return {"result": result, "count": state["count"] + result["n"]}


async def _tool(state: _Chat) -> _Chat:
    calls = state["messages"][-1]["tool_calls"]
    return {"messages": [await work.call_tool(call) for call in calls]}


async def _after_model(state: _Chat) -> str:
    return "tool" if state["messages"][-1].get("tool_calls") else END


def _steps() -> StateGraph:
    nodes = [(f"step{number}", _produce) for number in range(work.STEPS)]
    return StateGraph(_Steps).add_sequence(nodes).add_edge(START, "step0")


def _agent(chat: str) -> StateGraph:
    async def model(state: _Chat) -> _Chat:
        return {"messages": [await work.ask_model(chat, state["messages"])]}

    graph = StateGraph(_Chat).add_node("model", model).add_node("tool", _tool)
    graph.add_edge(START, "model").add_edge("tool", "model")
    return graph.add_conditional_edges("model", _after_model, ["tool", END])


@contextlib.asynccontextmanager
async def worker(address: str, workload: str) -> AsyncIterator[work.Run]:
    agent = workload in work.CHATS
    # The options that the checkpointer gives its own connections.
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(
        address, min_size=_CONNECTIONS, kwargs=options, open=False
    ) as pool:
        await pool.wait()
        await AsyncPostgresSaver(pool).setup()
        # A checkpointer holds a lock around each query, so one alone would leave the pool idle.
        graph = _agent(workload) if agent else _steps()
        graphs = itertools.cycle(
            [graph.compile(AsyncPostgresSaver(pool)) for _ in range(_CONNECTIONS)]
        )

        async def run(run_id: str) -> work.Json:
            state = await next(graphs).ainvoke(
                {"messages": [work.question(workload, run_id)]} if agent else {"count": 0},
                {"configurable": {"thread_id": run_id}},
                durability="sync",
            )
            if agent:
                return work.agent_outcome(run_id, state["messages"])
            return work.outcome(run_id, state["count"])

        yield run
