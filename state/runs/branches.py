"""The asyncio tasks of a task's code: names that every run agrees on, and what each awaits."""

import asyncio
import contextvars
import zlib
from collections.abc import Callable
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
    LOCK = 1  # Usually another branch, but a lock or a queue may be shared with other tasks.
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
            branch = Branch(f"{parent.name}/{function}{number}".removeprefix("/"))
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
    frames: list[FrameType] = []
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        frames.append(frame)
        awaited = awaited.cr_await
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
    is_own = (
        module.startswith("stepline.") or module == "__main__" or is_users_file(code.co_filename)
    )
    return Awaits.RUN if is_own else Awaits.OUTSIDE
