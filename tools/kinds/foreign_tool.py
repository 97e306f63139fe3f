"""A tool that another framework defines and runs. Each call brings its own way to do that."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from stepline.schemas.definitions.signatures import CallContext
from stepline.schemas.errors import Uncertain

from .functions import call_function
from .invoker import Attempt, Invoker, RawReply

Perform = Callable[[dict[str, Any]], Awaitable[Any]]
perform: ContextVar[Perform] = ContextVar("perform")
context: ContextVar[CallContext | None] = ContextVar("call_context", default=None)


class ForeignTool(Invoker):
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout

    def check(self, arguments: dict[str, Any]) -> None:
        """The framework does this."""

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
            # Such a tool was not written to raise Unavailable.
            status = getattr(getattr(fault.__cause__, "response", None), "status_code", None)
            fault.outage |= status in (429, 503)
            raise
        finally:
            context.reset(before)
