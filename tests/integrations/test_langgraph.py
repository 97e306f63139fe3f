import contextlib
import operator
import random
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langchain_core.tools import tool as as_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from stepline.integrations.langgraph import durable
from stepline.testing import simulate_async
from tests.integrations.conftest import PAY, told
from tests.integrations.shops import Shop, app_of, fickle, handler, refund
from tests.support.apps import app

pytestmark = pytest.mark.xdist_group("frameworks")


class Tally(TypedDict):
    seen: Annotated[list, operator.add]


def with_nodes(ran):
    def draw(state):
        ran.append(number := random.random())
        return {"seen": [number]}

    def confirm(state):
        return {"seen": [interrupt("Go on?"), interrupt({"which": "colour"})]}

    inner = StateGraph(Tally).add_node(confirm).add_edge(START, "confirm").compile()
    graph = StateGraph(Tally).add_node(draw).add_node("inner", inner).add_edge("draw", "inner")
    return graph.add_conditional_edges(START, lambda _: [Send("draw", {})] * 3).compile()


async def test_a_node_runs_once_and_each_interrupt_is_a_request():
    definition = app_of(durable(with_nodes(ran := []), prompt=lambda _: {"seen": []}))
    answers = iter([True, False])
    waiting = await simulate_async(definition, {})
    result = await simulate_async(
        definition, journal=waiting.journal, approve=lambda _: next(answers), crash_after=range(99)
    )
    assert (len(ran), sorted(result.output["seen"][:3])) == (3, sorted(ran))
    assert result.output["seen"][-2:] == [True, False]
    assert [request["arguments"] for request in result.requests] == ["Go on?", {"which": "colour"}]


async def test_a_person_answers_an_interrupt_with_data(stage):
    await stage.publish({})
    await stage.run(app(handler=durable(with_nodes([]), prompt=lambda _: {"seen": []})))
    for data in (None, "blue"):
        (request,) = await stage.requests()
        await stage.client.approve(request["task_id"], by="lead", request=request["id"], data=data)
    assert (await stage.outcome())["output"]["seen"][-2:] == [True, "blue"]


async def test_an_interrupt_in_a_tool_does_not_repeat_the_write_beside_it(shop):
    @tool
    def confirm(what: str, call_id: Annotated[str, InjectedToolCallId]) -> Command:
        """Ask a person."""
        return Command(
            update={"messages": [ToolMessage(str(interrupt(what)), tool_call_id=call_id)]}
        )

    shop.routes["model"] = fickle([PAY, ("confirm", {"what": "Sure?"})], "Done.")
    definition = app_of(handler("own_graph", Shop([refund, confirm]), reads=["confirm"]))
    waiting = await simulate_async(definition, {})
    result = await simulate_async(
        definition, journal=waiting.journal, approve=True, crash_after=range(99)
    )
    assert (result.output, told(shop), len(shop.at("refund"))) == (
        "Done.",
        ['{"id":"r"}', "True"],
        1,
    )


async def test_a_node_that_calls_a_write_itself_is_refused(shop):
    async def pay(state):
        await tool(refund).ainvoke(PAY[1])

    graph = StateGraph(MessagesState).add_node(pay).add_edge(START, "pay").compile()
    result = await simulate_async(app_of(durable(graph, writes=["refund"])), {})
    assert (result.status, "no ToolNode calls it" in result.reason, shop.received) == (
        "failed",
        True,
        [],
    )


@pytest.mark.parametrize("crash_after", [(), range(99)])
async def test_a_plain_function_is_refused_too_and_a_crash_does_not_undo_that(crash_after):
    paid = []

    @as_tool
    def refund(order: str) -> bool:
        """Refund."""
        return bool(paid.append(order))

    def pay(state):
        with contextlib.suppress(Exception):
            refund.invoke({"order": "A"})
        return {"messages": [("ai", "Paid.")]}

    graph = StateGraph(MessagesState).add_node("pay", pay).add_edge(START, "pay").compile()
    definition = app_of(durable(graph, writes=["refund"]))
    result = await simulate_async(definition, {}, crash_after=crash_after)
    assert (result.cause, paid) == ("not_supported", [])
