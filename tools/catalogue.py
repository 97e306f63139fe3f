"""An app's tools, prepared once and shared by all of its tasks."""

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from stepline.schemas.definitions import App, Contract, ContractField, Tool, ToolExecution
from stepline.schemas.definitions.publishing import OutputDestination
from stepline.schemas.errors import DefinitionError, Refused
from stepline.schemas.support import extras
from stepline.schemas.support.hosts import AllowedHosts

from . import lifespans
from .calls import ReadyTool
from .contracts.check import ContractCheck
from .contracts.drift import DriftWatch
from .contracts.generated import GeneratedCheck
from .downstream.breaker import CircuitBreaker
from .downstream.credentials import Credentials
from .downstream.quotas import Limiter
from .downstream.transport import Transport
from .kinds.foreign_tool import ForeignTool
from .kinds.http_tool import HttpTool
from .kinds.invoker import Invoker
from .kinds.publish_tool import Message, Outlet, PublishTool
from .kinds.python_tool import PythonTool
from .kinds.task_tool import TaskTool
from .policy.screening import Screen
from .reads.downloads import Downloads

if TYPE_CHECKING:
    from .kinds.mcp_servers import Connector


async def _no_outlet(message: Message, _: object) -> None:
    raise Refused(f"Only a worker publishes to {message.destination.topic}.")


class Catalogue:
    def __init__(self, app: App) -> None:
        self.app = app
        self.transport = transport = Transport()
        self.screen = Screen(app.screening)
        self.downloads = Downloads(transport, AllowedHosts(app.allowed_hosts), app.tool_execution)
        self._limiters: dict[str, Limiter] = {}
        self._connectors: dict[str, Connector] = {}
        # What the app's lifespan gave, once it has begun.
        self.resources: Any = None
        self._lifespan: contextlib.AsyncExitStack | None = None
        # Where published messages go. A worker or a trial sets it.
        self.outlet: Outlet = _no_outlet
        self.tools = {name: self._prepare(name, tool) for name, tool in app.tools.items()}
        self._foreign: dict[int, tuple[Tool, ReadyTool]] = {}
        # A trial replaces the far ends of tools here too.
        self.on_foreign: Callable[[dict[str, ReadyTool]], None] = lambda _: None

    def foreign(self, name: str, tool: Tool) -> ReadyTool:
        """A tool of another framework's agent, which is prepared when it is first needed."""
        if id(tool) not in self._foreign:
            for helper in tool.helpers:
                if helper not in self.tools or self.tools[helper].definition.effect != "read":
                    raise DefinitionError(
                        f"'{name}' relies on '{helper}', no read of the app's own."
                    )
            timeout = self.app.tool_execution.for_tool(tool).timeout_seconds
            ready = self._prepare(name, tool, ForeignTool(timeout))
            self.on_foreign({name: ready})
            self._foreign[id(tool)] = (tool, ready)
        return self._foreign[id(tool)][1]

    def output_tool(self, name: str, destination: OutputDestination) -> ReadyTool:
        """The write that publishes an agent's output."""
        return self._prepare(
            name, Tool.model_validate({"publish": destination, "approval": "never"})
        )

    async def start(self, agents: Iterable[str]) -> None:
        if self._lifespan is None and callable(self.app.lifespan):
            self._lifespan = contextlib.AsyncExitStack()
            self.resources = await lifespans.enter(self.app.lifespan, self._lifespan)
        for name in dict.fromkeys(t for agent in agents for t in self.app.tools_used_by(agent)):
            tool = self.tools[name]
            await tool.invoker.start()
            schema = tool.invoker.parameters
            if not (tool.definition.http or schema.get("additionalProperties")):
                for bound in tool.definition.supplied - schema.get("properties", {}).keys():
                    raise DefinitionError(f"'{name}' binds '{bound}', but has no such parameter.")

    async def aclose(self) -> None:
        for connector in self._connectors.values():
            await connector.aclose()
        await self.transport.aclose()
        if self._lifespan:
            await self._lifespan.aclose()

    def limiter(self, downstream: str) -> Limiter:
        if downstream not in self._limiters:
            self._limiters[downstream] = Limiter(downstream, self.app.quotas)
        return self._limiters[downstream]

    def _prepare(self, name: str, tool: Tool, invoker: Invoker | None = None) -> ReadyTool:
        execution = self.app.tool_execution.for_tool(tool)
        invoker, contract = invoker or self._invoker(name, tool, execution), tool.contract
        if tool.smtp:
            contract = Contract(fields={"message_id": ContractField(path="/message_id")})
        logs_in = tool.auth if not tool.smtp else None
        credentials = Credentials(logs_in, execution, self.transport) if logs_in else None
        checks = ContractCheck(contract, invoker.returns)
        if contract and tool.openapi and tool.described:
            is_write, strict = tool.effect == "write", tool.openapi.strict
            checks = GeneratedCheck(contract, tool.described, is_write=is_write, strict=strict)
        way = (
            self.limiter(self.app.downstream_of(name, tool)),
            CircuitBreaker(f"tool {name}", execution, has_limiter=True),
        )
        return ReadyTool(tool, execution, invoker, checks, credentials, *way, DriftWatch(name))

    def _invoker(self, name: str, tool: Tool, execution: ToolExecution) -> Invoker:
        if callable(tool.python):
            return PythonTool(name, tool, execution.timeout_seconds)
        if tool.delegate or tool.next_event:
            return TaskTool(tool)
        if tool.publish:
            return PublishTool(tool, tool.publish, lambda *sent: self.outlet(*sent))
        if tool.smtp:
            from .kinds.smtp_tool import SmtpTool

            return SmtpTool(tool.smtp, tool.auth.basic if tool.auth else None, execution)
        if tool.mcp:
            connector = self._connector(tool.mcp.server)
            from .kinds.mcp_tool import McpTool

            return McpTool(tool.mcp.tool, tool, connector, execution)
        return HttpTool(tool, execution, self.transport, AllowedHosts(self.app.allowed_hosts))

    def _connector(self, name: str) -> "Connector":
        extras.require("mcp", "mcp", f"The MCP server '{name}'")
        from .kinds.mcp_servers import HttpConnector, ProcessConnector

        if name not in self._connectors:
            server, most = self.app.mcp_servers[name], self.app.tool_execution.max_reply_bytes
            self._connectors[name] = (
                HttpConnector(name, server, most, self.transport.tls)
                if server.url
                else ProcessConnector(name, server, most)
            )
        return self._connectors[name]
