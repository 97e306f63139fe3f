"""A tool that another framework defines and runs. Each call brings its own way to do that."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from stepline.schemas.definitions.signatures import CallContext
from stepline.schemas.errors import StepFailed, Uncertain

from . import causes
from .functions import call_function
from .invoker import Attempt, Invoker, RawReply

# The causes with which a session refuses what an agent does.
REFUSALS = ("not_supported", "unlisted_tool")
Perform = Callable[[dict[str, Any]], Awaitable[Any]]
perform: ContextVar[Perform] = ContextVar("perform")
context: ContextVar[CallContext | None] = ContextVar("call_context", default=None)


class ForeignTool(Invoker):
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout

    def check(self, arguments: dict[str, Any]) -> None:
        """The framework checks the rest, though some do so only as they run the tool."""
        described = self.parameters.get("properties", {})
        for name in self.parameters.get("required", ()):
            # A strict schema requires optional arguments too.
            if name not in arguments and not {"default", "anyOf"} & {*described.get(name, ())}:
                raise ValueError(f"'{name}' is missing")

    async def invoke(self, attempt: Attempt) -> RawReply:
        function = perform.get()

        async def in_context() -> Any:
            return await function(attempt.arguments)

        before = context.set(attempt.context)
        try:
            async with asyncio.timeout(self._timeout):
                return RawReply(await call_function(in_context, (), {}, attempt.last_check))
        except TimeoutError:
            raise Uncertain(f"it took longer than {self._timeout:g} s") from None
        except Uncertain as fault:
            if isinstance(refusal := fault.__cause__, StepFailed) and refusal.cause in REFUSALS:
                raise refusal from None
            # Such a tool was not written to raise Unavailable.
            status = getattr(getattr(fault.__cause__, "response", None), "status_code", None)
            fault.outage |= status in (429, 503) or causes.is_unreachable(fault)
            raise
        finally:
            context.reset(before)
