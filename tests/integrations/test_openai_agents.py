import sys

import pytest
from agents.mcp import MCPServerStdio

import agents
from stepline import DefinitionError
from stepline.integrations.openai_agents import durable
from stepline.testing import simulate_async
from tests.integrations.conftest import PAY, told
from tests.integrations.shops import Shop, app_of, fickle
from tests.support.stage import ROOT

pytestmark = pytest.mark.xdist_group("frameworks")
LISTED = {"reads": ["order"], "writes": ["refund"]}


@pytest.mark.parametrize("way", ["agent", "handoff", "tool"])
async def test_hand_offs_and_agents_as_tools_pass_the_gateway(shop, way):
    billing = Shop(path="inner").openai_agents("billing")
    keys, call = {"handoffs": [billing]}, ("transfer_to_billing", {})
    shop.routes["inner"] = fickle("", [PAY], "Paid.")
    if way == "handoff":
        keys = {"handoffs": [agents.handoff(billing)]}
    elif way == "tool":
        keys, call = {"tools": [billing.as_tool("ask", "Ask.")]}, ("ask", {"input": "Pay."})
        shop.routes["inner"] = fickle([PAY], "Paid.")
    shop.routes["model"] = fickle([call], "Paid.")
    definition = app_of(durable(Shop(tools=[]).openai_agents(**keys), **LISTED))
    result = await simulate_async(definition, {}, approve=True, crash_after=range(99))
    assert (result.output, len(result.requests)) == ("Paid.", 1), result.reason
    assert (len(shop.at("inner")), len(shop.at("refund"))) == (2, 1)


async def test_a_guardrails_own_agent_is_journaled(shop):
    judge = Shop(tools=[], path="inner").openai_agents("judge")

    @agents.input_guardrail
    async def check(context, agent, text):
        verdict = await agents.Runner.run(judge, text)
        return agents.GuardrailFunctionOutput(verdict.final_output, tripwire_triggered=False)

    shop.routes |= {"inner": fickle("Fine."), "model": fickle([PAY], "Paid.")}
    definition = app_of(durable(Shop().openai_agents(input_guardrails=[check]), **LISTED))
    result = await simulate_async(definition, {}, approve=True)
    assert (result.output, len(shop.at("inner")), len(shop.at("model"))) == ("Paid.", 1, 2)


async def test_what_cannot_be_journaled_is_refused_by_name(shop):
    with pytest.raises(DefinitionError, match="'local_shell' cannot pass"):
        durable(Shop().openai_agents(tools=[agents.LocalShellTool(print)]))
    inner = Shop(tools=[]).openai_agents("inner").as_tool("ask", "Ask.", on_stream=print)
    shop.routes["model"] = fickle([("ask", {"input": "Hi"})], "Done.")
    result = await simulate_async(app_of(durable(Shop().openai_agents(tools=[inner]))), {})
    assert (result.cause, "on_stream" in result.reason) == ("not_supported", True)


async def test_a_write_inside_a_read_is_refused(shop):
    inner = Shop(path="inner").openai_agents("inner")

    async def research(topic: str) -> str:
        """Research."""
        return (await agents.Runner.run(inner, topic)).final_output

    shop.routes |= {
        "model": fickle([("research", {"topic": "x"})], "Done."),
        "inner": fickle([PAY], "Paid."),
    }
    outer = durable(
        Shop([research]).openai_agents(), reads=["research", "order"], writes=["refund"]
    )
    result = await simulate_async(app_of(outer), {})
    assert (result.status, "`subagents`" in result.reason, shop.at("refund")) == (
        "failed",
        True,
        [],
    )


@pytest.mark.long
async def test_an_mcp_servers_tools_are_checked_when_they_appear(shop, tmp_path):
    (ledger := tmp_path / "ledger").touch()
    command = {"command": sys.executable, "args": [str(ROOT / "tests/support/mcp_server.py")]}
    options = {
        "client_session_timeout_seconds": 60,
        "tool_filter": {"allowed_tool_names": ["add", "save"]},
    }
    async with MCPServerStdio(command | {"env": {"LEDGER": str(ledger)}}, **options) as server:
        agent = Shop(tools=[]).openai_agents(mcp_servers=[server])
        result = await simulate_async(app_of(durable(agent, reads=["add"])), {})
        assert (result.cause, "'save'" in result.reason) == ("unlisted_tool", True)
        saves = ([("save", {"text": text})] for text in ("x", "exit"))
        shop.routes["model"] = fickle([("add", {"a": 1, "b": 2})], *saves, "Done.")
        definition = app_of(durable(agent, reads=["add"], writes=["save"]))
        result = await simulate_async(definition, {}, approve=True, crash_after=range(9))
    assert [request["kind"] for request in result.requests] == ["approval"] * 2 + ["unknown_write"]
    assert ("3" in told(shop)[0], ledger.read_text()) == (True, "x\nexit\n")
