import dataclasses
import re
import sys

import pytest
from pydantic_ai import Agent, ModelRetry, RunContext
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.toolsets import FunctionToolset

from stepline import DefinitionError
from stepline.integrations.pydantic_ai import SteplineDurability, durable
from stepline.state.journal import codec
from stepline.state.journal.entries import STEP_KINDS, Ended, Failure
from stepline.testing import simulate_async
from tests.integrations.conftest import PAY, told
from tests.integrations.shops import Shop, app_of, fickle, handler, refund
from tests.support.stage import ROOT
from tests.support.world import status

pytestmark = pytest.mark.xdist_group("frameworks")


class Engine:
    name = "Stepline"
    durability = SteplineDurability

    def __init__(self):
        self._runs = {}

    async def run(self, agent, prompt):
        reads = []
        while True:  # The suite does not say which tools an agent has, but a refusal does.
            try:
                app = app_of(durable(agent, reads=reads, prompt=lambda _: prompt))
                result = await simulate_async(app, {})
                reason = result.reason if result.cause == "unlisted_tool" else None
            except DefinitionError as error:
                reason = str(error)
            if reason is None:
                return self._told(app, result)
            reads += re.findall("'(.*?)'", reason)

    async def recover(self, run, *, after=None):
        app, journal = self._runs[run.id]
        kept, units = [], 0
        for raw in journal.task.entries:
            entry = codec.decode(raw)
            if isinstance(entry, Ended) or units == after:
                break
            kept, units = [*kept, raw], units + (entry.KIND in STEP_KINDS)
        snapshot = dataclasses.replace(journal.task.snapshot, status="running")
        task = dataclasses.replace(
            journal.task, entries=kept or journal.task.entries[:1], snapshot=snapshot
        )
        return self._told(
            app, await simulate_async(app, journal=dataclasses.replace(journal, task=task))
        )

    def _told(self, app, result):
        name = str(len(self._runs))
        self._runs[name] = (app, result.journal)
        entries = map(codec.decode, result.journal.task.entries)
        failed = [entry.path for entry in entries if isinstance(entry, Failure)]
        output = result.output if result.status == "completed" else RuntimeError(result.reason)
        return EngineRun(name, output, [s for s in result.steps if s not in failed], failed=failed)


class TestConformance(DurableEngineSuite):
    def marks(self, name):
        reason = "a journaled tool does not run again, and its events are not journaled"
        return [pytest.mark.xfail(reason=reason, strict=True)] * (
            name == "RunContext.emit_from_tool"
        )

    @pytest.fixture
    def engine(self):
        return Engine()

    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"


async def test_a_read_asks_for_a_retry_but_a_write_that_does_so_is_in_doubt(shop):
    tries = []

    def look(ctx: RunContext[str], id: str) -> str:
        """Look."""
        tries.append(ctx.deps)
        if len(tries) == 1:
            raise ModelRetry("Try again.")
        return "found"

    async def pay(order: str, amount: int) -> None:
        """Pay."""
        await refund(order, amount)
        raise ModelRetry("That timed out. Try again.")

    shop.routes["model"] = fickle(*[[("look", {"id": "A"})]] * 2, *[[("pay", PAY[1])]] * 2, "Done.")
    options = {
        "reads": ["look"],
        "writes": {"pay": {"approval": "never"}},
        "deps": lambda t: t.user,
    }
    definition = app_of(handler("pydantic_ai", Shop([look, pay]), **options))
    result = await simulate_async(definition, {}, user="u", crash_after=range(9))
    assert ([r["kind"] for r in result.requests], len(shop.at("refund"))) == (["unknown_write"], 1)
    assert (tries, "Try again." in told(shop)[0], told(shop)[1]) == (["u", "u"], True, "found")


async def test_history_carries_a_conversation_and_the_frameworks_error_can_be_caught(shop):
    shop.routes["model"] = fickle("Which card, #?", "Thanks.")
    support = handler("pydantic_ai")

    async def handle(task):
        first = await support.run(task)
        answer = await task.next_event(60)
        second = await support.run(task, answer, message_history=first.all_messages())
        shop.routes["model"] = status(400, {"error": {"code": "context_length_exceeded"}})
        try:
            await support.run(task, "More.")
        except ModelAPIError as error:
            return [first.output, second.output, error.cause]

    how = {"key": "k", "events": [(5, "The blue one.")], "crash_after": range(9)}
    result = await simulate_async(app_of(handle), {}, **how)
    assert result.output == ["Which card, 0?", "Thanks.", "context_overflow"]


async def test_a_toolset_needs_no_id_and_a_tool_that_appears_late_is_refused(shop):
    toolset = FunctionToolset([refund]).prefixed("shop")
    agent = Shop(tools=[]).pydantic_ai(toolsets=[toolset])
    result = await simulate_async(app_of(durable(agent, writes=["refund"])), {})
    assert (result.cause, "'shop_refund'" in result.reason, shop.received) == (
        "unlisted_tool",
        True,
        [],
    )


async def test_an_approval_that_the_agent_asked_for_covers_only_one_call(shop):
    toolset = FunctionToolset([refund]).approval_required(lambda ctx, *_: ctx.run_step == 1)
    agent = Shop(tools=[]).pydantic_ai(toolsets=[toolset])
    shop.routes["model"] = fickle([PAY], [PAY], "Done.")
    definition = app_of(durable(agent, writes=["refund"]))
    answers = [False, True, True]  # From the end: the gateway, the agent, the gateway again.
    result = await simulate_async(definition, {}, approve=lambda _: answers.pop())
    assert (result.output, answers, len(shop.at("refund"))) == ("Done.", [], 1)


@pytest.mark.long
async def test_an_mcp_servers_write_waits_for_approval_and_is_made_once(shop, tmp_path):
    (ledger := tmp_path / "ledger").touch()
    command = {"command": sys.executable, "args": [str(ROOT / "tests/support/mcp_server.py")]}
    server = MCPToolset(
        {"mcpServers": {"notes": command | {"env": {"LEDGER": str(ledger)}}}}, init_timeout=60
    )
    agent = Agent(
        Shop().pydantic_ai().model, toolsets=[server.filtered(lambda _, t: t.name == "save")]
    )
    shop.routes["model"] = fickle([("save", {"text": "x"})], "Done.")
    result = await simulate_async(app_of(durable(agent, writes=["save"])), {}, approve=True)
    assert (result.output, len(result.requests), ledger.read_text()) == ("Done.", 1, "x\n")


async def test_an_mcp_server_that_is_down_is_an_outage(shop):
    await shop.stop()
    agent = Agent("test", toolsets=[MCPToolset(f"{shop.url}/mcp")])
    result = await simulate_async(app_of(durable(agent)), {})
    await shop.start()
    assert (result.status, "a server of the agent is unavailable" in result.reason) == (
        "waiting",
        True,
    )


@pytest.mark.parametrize("crash_after", [(), range(99)])
async def test_no_write_of_a_stale_turn_is_sent(shop, crash_after):
    shop.routes["model"] = fickle([PAY, ("refund", {"order": "B", "amount": 5})], [PAY], "Done.")
    inner = handler("pydantic_ai")

    async def handle(task):
        await task.sleep(10)
        with Agent.parallel_tool_call_execution_mode("sequential"):
            return await inner(task)

    how = {"key": "k", "events": [(1, {"text": "Only A."})], "crash_after": crash_after}
    await simulate_async(app_of(handle, stop_stale_writes=True), {}, **how)
    assert [request.json["order"] for request in shop.at("refund")] == ["A"]
