"""Real MCP server processes, through the official SDK."""

import asyncio
import sys

import pytest

from stepline import SteplineError
from stepline.operators.local.processes import Child, free_ports
from stepline.tools.kinds.mcp_tool import McpTool
from tests.support.apps import converse
from tests.support.stage import ROOT
from tests.support.world import calls, says

# Each server takes seconds to import the SDK.
pytestmark = pytest.mark.long

COMMAND = [sys.executable, str(ROOT / "tests/support/mcp_server.py")]
ID = {"fields": {"id": "/id"}}
TOOLS = {
    "add": {"mcp": "notes/add", "effect": "read", "contract": {"fields": {"sum": "/result"}}},
    "save": {"mcp": "notes/save", "contract": ID},
}


@pytest.fixture
def ledger(tmp_path):
    (tmp_path / "ledger").touch()
    return tmp_path / "ledger"


async def run(world, ledger, tools=TOOLS, server=None, mode=""):
    server = server or {"command": COMMAND, "env": {"LEDGER": str(ledger), "MODE": mode}}
    settings = {"mcp_servers": {"notes": server}}
    return await converse(world, tools, settings=settings, how={"approve": True})


async def check_the_listed_tools(world, ledger, **options):
    world.script(calls(("add", {"a": 1, "b": 2}), ("save", {"text": "x"}), ("wipe", {})), says(""))
    result = await run(world, ledger, **options)
    offers = {t["function"]["name"]: t["function"] for t in world.received[0].json["tools"]}
    assert (list(offers), offers["add"]["description"]) == (["add", "save"], "Add two numbers.")
    assert [r.get("data") for r in world.received[-1].results] == [{"sum": 3}, {"id": "n-1"}, None]
    assert ([r["tool"] for r in result.requests], ledger.read_text()) == (["save"], "x\n")


@pytest.mark.parametrize("mode", ["", "paged"])
async def test_only_listed_tools_are_exposed_and_each_is_a_write_by_default(world, ledger, mode):
    await check_the_listed_tools(world, ledger, mode=mode)


async def check_that_a_reply_is_bounded(world, ledger, server):
    flood = {"mcp": "notes/flood", "effect": "read", "contract": {"fields": {}}}
    tools = TOOLS | {"flood": flood | {"optional": True, "timeout_seconds": 60}}
    tools["add"] = tools["add"] | {"timeout_seconds": 60}  # Its server has to start again.
    sizes = (calls(("flood", {"mebibytes": size})) for size in (1, 40))
    world.script(*sizes, calls(("add", {"a": 1, "b": 2})), says(""))
    with pytest.MonkeyPatch.context() as patch:
        parsed, read = [], McpTool._read
        patch.setattr(McpTool, "_read", lambda self, r: parsed.append(1) or read(self, r))
        await run(world, ledger, tools, server)
    causes = [result.get("cause") for result in world.received[-1].results]
    assert (causes, len(parsed)) == ([None, "unconfirmed", None], 2)


async def test_a_reply_is_bounded_while_it_is_read(world, ledger):
    await check_that_a_reply_is_bounded(world, ledger, None)


async def test_streamable_http(world, ledger):
    (port,) = free_ports(1)
    server = Child("MCP", [*COMMAND, str(port)], ledger.parent / "log", {"LEDGER": str(ledger)})
    try:
        await asyncio.to_thread(server.wait_for_log, "Uvicorn running")
        await check_the_listed_tools(world, ledger, server={"url": f"http://127.0.0.1:{port}/mcp"})
        await check_that_a_reply_is_bounded(world, ledger, {"url": f"http://127.0.0.1:{port}/mcp"})
    finally:
        server.stop(0)


async def test_a_cursor_that_never_changes_is_an_error(world, ledger):
    with pytest.raises(SteplineError, match="never ends"):
        await run(world, ledger, mode="endless")


async def test_an_error_beside_structured_content_is_an_error(world, ledger):
    world.script(calls(("t", {})), says("done"))
    await run(world, ledger, {"t": {"mcp": "notes/half_done", "effect": "read", "contract": ID}})
    assert world.received[-1].results[0]["cause"] == "tool_failed"
    as_write = await run(world, ledger, {"t": {"mcp": "notes/half_done", "contract": ID}})
    assert as_write.requests[-1]["kind"] == "unknown_write"


async def test_a_server_that_exits_mid_write_leaves_an_unknown_result(world, ledger):
    world.script(calls(("save", {"text": "exit"})))
    result = await run(world, ledger)
    assert (result.requests[-1]["kind"], ledger.read_text()) == ("unknown_write", "exit\n")
