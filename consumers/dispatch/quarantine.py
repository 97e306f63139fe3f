"""The runs of one process, and the search for a task that kills workers.

Most tasks that were present at two crashes are innocent. So they run side by side, but begin one
by one, and a crash just after one has begun is a strike against it. With each further crash fewer
of them run at once. Only a task with a strike, or with many crashes, gets the process to itself.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from stepline.schemas.errors import OwnershipLost
from stepline.state.runs import Run

_CRASHES_OF_A_SUSPECT = 2
# By the number of their crashes, how many suspects run at once. After more, each runs alone.
_AT_ONCE = {2: 10_000, 3: 25, 4: 5}
_HEAD_START_SECONDS = 0.1


class Quarantine:
    def __init__(self) -> None:
        self._runs: set[Run] = set()
        self._empty = asyncio.Event()
        self._empty.set()
        self._door = asyncio.Lock()
        self._one_by_one = asyncio.Lock()
        self._places = {crashes: asyncio.Semaphore(count) for crashes, count in _AT_ONCE.items()}
        self._alone: Run | None = None
        self._closing = False

    def hand_over_all(self) -> None:
        """Make every run, present or future, stop after its calls in flight."""
        self._closing = True
        self._interrupt()

    def _interrupt(self) -> None:
        for run in self._runs:
            run.activity.handing_over = True

    @contextlib.asynccontextmanager
    async def enter(self, run: Run, crashes: int, strikes: int) -> AsyncIterator[None]:
        watch = None
        try:
            if crashes < _CRASHES_OF_A_SUSPECT or self._closing:
                await self._pass_door(run, alone=False)
            elif strikes or crashes not in self._places:
                await self._pass_door(run, alone=True)
            else:
                has_begun = asyncio.get_running_loop().create_future()
                watch = asyncio.create_task(self._watch(run, self._places[crashes], has_begun))
                await asyncio.wait([has_begun, watch], return_when=asyncio.FIRST_COMPLETED)
                if watch.done():
                    watch.result()
            yield
        except asyncio.CancelledError:
            if watch:
                watch.cancel()
            raise
        finally:
            run.activity.is_harmless.set()
            self._runs.discard(run)
            if not self._runs:
                self._empty.set()
            if watch:  # Or what it tells Redis could overwrite what the task has to say next.
                await asyncio.gather(watch, return_exceptions=True)

    async def _pass_door(self, run: Run, *, alone: bool) -> None:
        async with self._door:
            if self._alone:
                await self._alone.activity.is_harmless.wait()
            self._alone = run if alone and not self._closing else None
            if self._alone:
                self._interrupt()
                await self._empty.wait()
                await run.journal.explain("running alone, as it may be killing workers", alone=True)
                run.log.warning("running alone")
            # A pause may have come while it waited here.
            run.activity.handing_over |= self._closing
            self._runs.add(run)
            self._empty.clear()

    async def _watch(
        self, run: Run, place: asyncio.Semaphore, has_begun: asyncio.Future[None]
    ) -> None:
        is_harmless = run.activity.is_harmless
        async with place:
            async with self._one_by_one:
                await self._pass_door(run, alone=False)
                await run.journal.explain("starting again after crashes", alone=True)
                has_begun.set_result(None)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_HEAD_START_SECONDS):
                        await is_harmless.wait()
                if not is_harmless.is_set():
                    with contextlib.suppress(OwnershipLost):
                        await run.journal.explain("")
            await is_harmless.wait()
