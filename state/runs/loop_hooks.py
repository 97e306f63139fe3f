"""Tells a run what its task's code asks of the event loop.

The code runs on the worker's own loop, so that it can share pools and locks with other code.
asyncio has no hooks for this, so five of the loop's methods are wrapped, and two names in asyncio
itself. For any other code they do what they did.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextvars import Context, ContextVar
from typing import Any, Literal, Protocol


class Watcher(Protocol):
    def on_callback(self) -> None: ...

    def on_task(self, code: Any, options: dict[str, Any], usual: Callable[..., Any]) -> Any:
        """Starts an asyncio task."""

    def on_thread(self, result: asyncio.Future[Any]) -> None: ...

    def on_timer(self, seconds: float, callback: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """A handle if the run takes the timer over, or else None."""


# The run in a task's code, False while one of its steps is at work, and None anywhere else.
watcher: ContextVar[Watcher | Literal[False] | None] = ContextVar("watcher", default=None)


def _watch_callbacks(loop: Any) -> None:
    """Only once some code has a second branch or a timer, since every callback pays for this."""
    if "call_soon" in vars(loop):
        return
    soon = loop.call_soon

    def call_soon(callback: Any, *args: Any, context: Context | None = None) -> Any:
        found = watcher.get() if context is None else context.get(watcher, None)
        if found:
            # `asyncio.timeout` sets no timer for a time that has passed.
            is_timeout = context is None and getattr(callback, "__name__", "") == "_on_timeout"
            if is_timeout and (taken := found.on_timer(0, callback, args)):
                return taken
            found.on_callback()
        return soon(callback, *args, context=context)

    loop.call_soon = call_soon


def install(loop: Any) -> None:
    if "create_task" in vars(loop):
        return
    later, at = loop.call_later, loop.call_at
    new_task, in_thread = loop.create_task, loop.run_in_executor

    def watcher_of(context: Context | None) -> Watcher | None:
        found = watcher.get() if context is None else context.get(watcher, None)
        if found:
            _watch_callbacks(loop)
        return found or None

    def call_later(delay: float, callback: Any, *args: Any, context: Context | None = None) -> Any:
        found = None if context else watcher_of(None)
        taken = found and found.on_timer(delay, callback, args)
        return taken or later(delay, callback, *args, context=context)

    def call_at(when: float, callback: Any, *args: Any, context: Context | None = None) -> Any:
        found = None if context else watcher_of(None)
        taken = found and found.on_timer(when - loop.time(), callback, args)
        return taken or at(when, callback, *args, context=context)

    def create_task(coro: Any, **options: Any) -> Any:
        found = watcher_of(options.get("context"))
        return found.on_task(coro, options, new_task) if found else new_task(coro, **options)

    def run_in_executor(*args: Any) -> Any:
        result = in_thread(*args)
        if found := watcher_of(None):
            found.on_thread(result)
        return result

    for hook in (call_later, call_at, create_task, run_in_executor):
        setattr(loop, hook.__name__, hook)
    vars(asyncio.tasks)["set"] = _set_in_order
    asyncio.Timeout.reschedule = _reschedule  # type: ignore[method-assign]


_usual_reschedule = asyncio.Timeout.reschedule


def _reschedule(self: asyncio.Timeout, when: float | None) -> None:
    if watcher.get():
        _watch_callbacks(asyncio.get_running_loop())
    _usual_reschedule(self, when)


def _set_in_order(items: Iterable[Any] = ()) -> Any:
    """`as_completed` starts its coroutines from a set, which is in the order of their addresses."""
    if not watcher.get():
        return set(items)
    items = list(items)
    return dict.fromkeys(items) if any(map(asyncio.iscoroutine, items)) else set(items)
