"""Calls users' functions, sync or async, and reads their exceptions as faults."""

import asyncio
import contextvars
import inspect
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from stepline.schemas.errors import Refused, TooLateToSend, Unavailable, Uncertain
from stepline.schemas.support import log, stack
from stepline.schemas.support.secrets import describe_in_code

# Threads start on demand. asyncio's default of a few would queue calls while their time runs.
_threads = ThreadPoolExecutor(max_workers=4096, thread_name_prefix="stepline")
_SERVER_DOWN = (ConnectionError, httpx.ConnectError, httpx.ConnectTimeout)
_BUGS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
# Told of each exception of a user's code, for a debugger.
on_exception = contextvars.ContextVar[Callable[[BaseException], object]]("on_exception", default=id)


async def call_function(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    last_check: Callable[[], None] | None = None,
) -> Any:
    """Raises only Unavailable, Refused, TooLateToSend or Uncertain."""

    def begin() -> Any:
        if last_check:
            last_check()
        try:
            return function(*args, **kwargs)
        except StopIteration as error:  # A future cannot carry this one.
            raise LookupError("the function raised StopIteration") from error

    try:
        if inspect.iscoroutinefunction(function):
            result = begin()
        else:
            loop = asyncio.get_running_loop()
            result = await loop.run_in_executor(_threads, contextvars.copy_context().run, begin)
        return await result if inspect.isawaitable(result) else result
    except (Unavailable, Refused, TooLateToSend):
        raise
    except (Exception, SystemExit) as error:
        on_exception.get()(error)
        down = isinstance(error, _SERVER_DOWN)
        if not down:
            log.warning("exception", stack=stack(error))
        # A JSON error usually comes from a gateway's error page.
        own = isinstance(error, _BUGS) and not isinstance(error, json.JSONDecodeError)
        raise Uncertain(describe_in_code(error), outage=down, own=own) from error
