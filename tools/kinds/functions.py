"""Calls users' functions, sync or async, and reads their exceptions as faults."""

import asyncio
import contextlib
import contextvars
import inspect
import json
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from stepline.schemas.definitions.signatures import underlying
from stepline.schemas.errors import Refused, TooLateToSend, Unavailable, Uncertain
from stepline.schemas.support import log, stack
from stepline.schemas.support.secrets import describe_in_code

# Threads start on demand. asyncio's default of a few would queue calls while their time runs.
_threads = ThreadPoolExecutor(max_workers=sys.maxsize, thread_name_prefix="stepline")
# By tool or function, the threads that still run although their callers have given up.
_hung: Counter[object] = Counter()
MOST_HUNG_THREADS = 64
_SERVER_DOWN = (ConnectionError, httpx.ConnectError, httpx.ConnectTimeout)
_BUGS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
# Told of each exception of a user's code, for a debugger.
on_exception = contextvars.ContextVar[Callable[[BaseException], object]]("on_exception", default=id)


async def call_function(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    last_check: Callable[[], None] | None = None,
    tool: object = None,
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
            code = getattr(underlying(function), "__code__", type(function))
            result = await _in_thread(tool or code, begin)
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


async def _in_thread(owner: object, work: Callable[[], Any]) -> Any:
    if _hung[owner] >= MOST_HUNG_THREADS:
        raise Unavailable(
            f"{_hung[owner]} of its calls have timed out and still hold their threads. Give the "
            "function a timeout of its own; if they never return, restart the worker"
        )
    loop, thread = asyncio.get_running_loop(), _threads.submit(contextvars.copy_context().run, work)

    def note_end(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_hung.subtract, [owner])

    try:
        return await asyncio.wrap_future(thread)
    except asyncio.CancelledError:
        _hung[owner] += 1
        thread.add_done_callback(note_end)
        raise
