"""An MCP server process. MODE in its environment makes its list of tools misbehave."""

import os
import sys
from pathlib import Path

import anyio
from mcp import types
from mcp.server import MCPServer

server = MCPServer("notes")


def _note(text):
    with Path(os.environ["LEDGER"]).open("a") as ledger:
        ledger.write(f"{text}\n")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def save(text: str) -> dict[str, str]:
    """Save a note."""
    _note(text)
    if text == "exit":
        os._exit(1)
    return {"id": "n-1", "hidden": "internal"}


@server.tool()
def half_done() -> types.CallToolResult:
    """Reports an error beside structured content."""
    return types.CallToolResult(content=[], structured_content={"id": "n-2"}, is_error=True)


@server.tool()
def scan(image: str, pdf: str) -> types.CallToolResult:
    """Gives back, as files, the base64 that it is given."""
    document = types.BlobResourceContents(uri="file:///scans/bill.pdf", blob=pdf)
    return types.CallToolResult(
        content=[
            types.ImageContent(data=image, mime_type="image/png"),
            types.EmbeddedResource(resource=document),
        ]
    )


@server.tool()
def flood(mebibytes: int) -> str:
    """A long text."""
    return "x" * mebibytes * 2**20


@server.tool()
def wipe() -> str:
    """Never listed by an app."""
    _note("wiped")
    return "wiped"


async def in_pages(context, call_next):
    result = await call_next(context)
    if context.method != "tools/list":
        return result
    page = result if isinstance(result, dict) else result.model_dump(by_alias=True, mode="json")
    if (context.params or {}).get("cursor") and os.environ["MODE"] == "paged":
        return page | {"tools": page["tools"][1:]}
    return page | {"tools": page["tools"][:1], "nextCursor": "more"}


if __name__ == "__main__":
    if os.environ.get("MODE"):
        server.middleware.append(in_pages)
    if len(sys.argv) > 1:
        anyio.run(lambda: server.run_streamable_http_async(port=int(sys.argv[1])))
    else:
        server.run()
