"""Every tool call passes through here. `Toolbox._perform` shows the order of the checks."""

import dataclasses
import time
from collections import Counter
from collections.abc import Collection
from typing import Any

from stepline.schemas import exact_json
from stepline.schemas.app_definition import App
from stepline.schemas.errors import Refused, StepFailed
from stepline.schemas.events import Event
from stepline.schemas.secrets import brief
from stepline.schemas.tool_definition import Tool
from stepline.state.entries import Entry
from stepline.state.run import Run
from stepline.tools import doubts, jobs, paging
from stepline.tools.calls import Call, ReadyTool
from stepline.tools.faults import BrokenContract, Uncertain
from stepline.tools.http_tool import HttpTool
from stepline.tools.intents import Intents
from stepline.tools.invoker import Invoker
from stepline.tools.python_tool import PythonTool
from stepline.tools.retries import Downstream
from stepline.tools.transport import Transport
from stepline.tools.writes import Write

UNCONFIRMED = "unconfirmed"


class Gateway:
    """An app's tools, shared by all of its tasks."""

    def __init__(self, app: App, transport: Transport) -> None:
        self.execution = app.tool_execution
        self.tools = {name: self._prepare(name, t, transport) for name, t in app.tools.items()}

    def _prepare(self, name: str, tool: Tool, transport: Transport) -> ReadyTool:
        execution = self.execution
        timeout = tool.timeout_seconds or (
            execution.write_timeout_seconds if tool.effect == "write" else execution.timeout_seconds
        )
        invoker: Invoker = (
            PythonTool(name, tool.python, timeout)
            if callable(tool.python)
            else HttpTool(tool, execution, timeout, transport)
        )
        return ReadyTool(tool, invoker, Downstream(f"tool {name}", execution))


class Toolbox:
    """The gateway as one task uses it."""

    def __init__(self, gateway: Gateway, allowed: Collection[str], run: Run, event: Event) -> None:
        self._gateway = gateway
        self._allowed = allowed
        self._run = run
        self._event = event
        self._occurrences: Counter[str] = Counter()
        self._results: dict[str, Any] = {}

    def identify(self, name: str, arguments: Any) -> str:
        """The idempotency key of the next call with these arguments."""
        content = exact_json.digest(name, arguments)
        self._occurrences[content] += 1
        return exact_json.digest(self._event.task_id, content, self._occurrences[content])[:32]

    async def call(self, path: str, round: int, name: str, arguments: Any, key: str) -> Any:
        """The journaled result: `data`, and notes on how it came about. Raises StepFailed."""
        tool = self._gateway.tools.get(name) if name in self._allowed else None
        call = Call(
            self._run,
            self._event,
            self._gateway.execution,
            path,
            round,
            name,
            arguments,
            key,
            self._results,
            self._read_with,
        )
        writes = tool is not None and tool.definition.effect == "write"
        step = self._run.step(path, "tool", lambda: self._record(call, tool), writes=writes)
        intents = Intents(self._run.journal, path)
        if writes or intents.count:
            step = self._run.see_through(path, step, intents.unsettled)
        result = await step
        self._results[name] = result["data"]
        return result

    async def _record(self, call: Call, tool: ReadyTool | None) -> Entry:
        run, started = self._run, time.monotonic()
        # A call that began as a write stays one, whatever today's definition says.
        begun = Intents(run.journal, call.path).count > 0
        write = Write(call, tool) if tool and (begun or tool.definition.effect == "write") else None
        kind, value = "failure", {"tool": call.name}
        try:
            kind, value = "tool", value | await self._perform(call, tool, write)
        except StepFailed as error:
            value |= {"cause": error.cause, "reason": str(error)}
        except Refused as error:
            value |= {"cause": "refused", "reason": brief(str(error))}
        except Uncertain as error:
            value |= {"cause": "tool_failed", "reason": f"The tool failed: {brief(str(error))}"}
        except BrokenContract as error:
            reason = f"The reply of {call.name} could not be confirmed: {brief(str(error))}"
            value |= {"cause": UNCONFIRMED, "reason": reason}
        ms = int((time.monotonic() - started) * 1000)
        entry = await run.record(call.path, kind, value, duration_ms=ms, usage={"tool_calls": 1})
        if write and kind == "failure":
            await write.free_key()
        result = value.get("cause", "ok")
        run.log.info("tool call", step=call.path, tool=call.name, round=call.round, result=result)
        return entry

    async def _perform(
        self, call: Call, tool: ReadyTool | None, write: Write | None
    ) -> dict[str, Any]:
        job_path = f"{call.path}/job"
        job = tool.definition.job if tool else None
        created = self._run.journal.get(job_path)
        if created is None:
            if write:
                result = await write.perform()
            elif tool:
                result = {"data": await self._read(call, tool)}
            else:
                result = await self._without_tool(call)
            if job is None:
                return result
            created = await self._run.record(job_path, "page", result)
        elif write:
            write.recall()
        if job is None:
            raise StepFailed(
                "The job was created, but the app no longer says how to follow it. It may still "
                "finish; do not create it again.",
                cause="job_unfollowed",
            )
        return dict(created.value, data=await jobs.wait_for(call, job, created))

    async def _without_tool(self, call: Call) -> dict[str, Any]:
        # A deploy may have removed the tool while its write was in doubt.
        intents = Intents(self._run.journal, call.path)
        if intents.doubtful and (result := await doubts.settle(call, None, intents)):
            return result
        known = ", ".join(self._allowed) or "none"
        raise StepFailed(f"There is no tool '{call.name}'. Tools: {known}.", cause="unknown_tool")

    async def _read(self, call: Call, tool: ReadyTool) -> Any:
        tool.check(call.arguments)

        async def fetch(path: str, cursor: dict[str, Any]) -> Any:
            arguments, context = call.arguments | cursor, call.context()
            if cursor:  # A server that honours keys on reads would repeat the first page.
                key = exact_json.digest(call.idempotency_key, cursor)[:32]
                context = dataclasses.replace(call, idempotency_key=key).context()
            return await tool.downstream.call(
                self._run, path, lambda: tool.invoker.invoke(arguments, context)
            )

        if tool.definition.records:
            return await paging.read_all(self._run, call.path, tool.definition.records, fetch)
        return await fetch(call.path, {})

    async def _read_with(self, call: Call, path: str, name: str, arguments: dict[str, Any]) -> Any:
        # Each asking has its own path and key, so that no earlier answer stands in for it.
        path = f"{path}-{time.time_ns()}"
        helper = dataclasses.replace(
            call, path=path, name=name, arguments=arguments, idempotency_key=self.identify(path, {})
        )
        return await self._read(helper, self._gateway.tools[name])
