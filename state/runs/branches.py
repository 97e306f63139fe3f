"""The asyncio tasks of a task's code: names that every run agrees on, and what each awaits."""

import asyncio
import contextvars
import gc
import inspect
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from types import FrameType
from typing import Any

from stepline.schemas.support.secrets import is_users_file

AsyncTask = asyncio.Task[Any]

# A branch that sets more timers than this without using the task is only ticking.
TIMERS_IN_A_ROW = 10
_JOINS = ("asyncio.tasks", "asyncio.taskgroups")
_LOCKS = ("asyncio.locks", "asyncio.queues")


class Awaits(IntEnum):
    """From the least to the most likely to end by itself."""

    RUN = 0  # A step, or another branch.
    LOCK = 1  # A lock, a queue or a future: usually another branch's, but it may be shared.
    TICK = 2  # A sleep that the run does not keep, as in a loop that reports progress.
    OUTSIDE = 3  # A socket, a thread or a process.


@dataclass(slots=True)
class Branch:
    # Empty for the handler itself, and `ship2/pack1` for the first `pack` of its second `ship`.
    name: str = ""
    operations: int = 0
    # Since its last operation.
    timers: int = 0
    children: dict[str, int] = field(default_factory=dict)
    parent: "Branch | None" = None

    def operate(self) -> None:
        """Its first operation counts as one of its parent's, as in `wait_for(task.step(...))`."""
        if self.parent and not self.operations:
            self.parent.operate()
        self.operations, self.timers = self.operations + 1, 0


class _NamedTask(asyncio.Task[Any]):
    """Its hash follows from its name, so a set of them has the same order on every run."""

    def __init__(self, identity: str, code: Any, **options: Any) -> None:
        self._hash = zlib.crc32(identity.encode())
        super().__init__(code, **options)

    def __hash__(self) -> int:
        return self._hash


class Branches:
    def __init__(self, task_id: str) -> None:
        self._task_id = task_id
        # Stepline's own helpers are here too, without a Branch.
        self.alive: dict[AsyncTask | None, Branch | None] = {}
        self.threads: set[asyncio.Future[Any]] = set()

    @property
    def current(self) -> Branch | None:
        return self.alive.get(asyncio.current_task())

    def start(
        self,
        code: Any,
        options: dict[str, Any],
        usual: Callable[..., AsyncTask],
        *,
        is_helper: bool,
    ) -> AsyncTask:
        parent, branch, loop = self.current, None, asyncio.get_running_loop()
        if parent and not is_helper:
            function = getattr(code, "__name__", "task")
            number = parent.children[function] = parent.children.get(function, 0) + 1
            branch = Branch(f"{parent.name}/{function}{number}".removeprefix("/"), parent=parent)
        if branch and loop.get_task_factory() is None:
            task: AsyncTask = _NamedTask(self._task_id + branch.name, code, loop=loop, **options)
        else:
            task = usual(code, **options)
        self.alive[task] = branch
        task.add_done_callback(self.alive.pop, context=contextvars.Context())
        return task

    @property
    def awaits(self) -> Awaits:
        if any(not thread.done() for thread in self.threads):
            return Awaits.OUTSIDE
        return max((_awaits(t, b) for t, b in self.alive.items() if t), default=Awaits.RUN)


def _awaits(task: AsyncTask, branch: Branch | None) -> Awaits:
    frames = list(_frames(task.get_coro()))
    waiter = getattr(task, "_fut_waiter", None)
    if not frames or isinstance(waiter, asyncio.Task) or hasattr(waiter, "_children"):  # A gather.
        return Awaits.RUN
    module, code = frames[-1].f_globals.get("__name__", ""), frames[-1].f_code
    if module in _JOINS:
        is_ticking = code.co_name == "sleep" and branch and branch.timers > TIMERS_IN_A_ROW
        return Awaits.TICK if is_ticking else Awaits.RUN
    if module in _LOCKS:
        # anyio, and so httpx, waits for a socket on an Event.
        is_socket = any(frame.f_code.co_name in ("receive", "send") for frame in frames[-2:-1])
        return Awaits.OUTSIDE if is_socket else Awaits.LOCK
    if module.startswith("stepline."):
        return Awaits.RUN
    callbacks = getattr(waiter, "_callbacks", None) or ()
    is_thread = any(getattr(c, "__module__", "") == "asyncio.futures" for c, _ in callbacks)
    is_own = module == "__main__" or is_users_file(code.co_filename)
    return Awaits.LOCK if is_own and not is_thread else Awaits.OUTSIDE


def _frames(awaited: Any) -> Iterator[FrameType]:
    """From the outermost coroutine to the one that waits."""
    while awaited is not None:
        if frame := getattr(awaited, "cr_frame", None):
            awaited = awaited.cr_await
        else:
            # What `async for` and `async with` await does not name its generator.
            generators = filter(inspect.isasyncgen, gc.get_referents(awaited))
            if not ((generator := next(generators, None)) and (frame := generator.ag_frame)):
                return
            awaited = generator.ag_await
        yield frame
