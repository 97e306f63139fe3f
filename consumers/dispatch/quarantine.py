"""The runs of one process. A task that is suspected of killing workers gets it to itself."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from stepline.state.runs.run import Run


class Quarantine:
    def __init__(self) -> None:
        self._runs: set[Run] = set()
        self._empty = asyncio.Event()
        self._empty.set()
        self._door = asyncio.Lock()
        self._closing = False

    def hand_over_all(self) -> None:
        """Make every run, present or future, stop after its calls in flight."""
        self._closing = True
        self._interrupt()

    def _interrupt(self) -> None:
        for run in self._runs:
            run.handing_over = True

    @contextlib.asynccontextmanager
    async def enter(self, run: Run, *, alone: bool) -> AsyncIterator[None]:
        await self._door.acquire()
        holding = True

        def open_door() -> None:
            nonlocal holding
            if holding:
                holding = False
                self._door.release()

        try:
            if alone and not self._closing:
                self._interrupt()
                await self._empty.wait()
                await run.journal.explain("running alone after two crashes", alone=True)
                run.log.warning("running alone")
                run.on_harmless = open_door
            else:
                open_door()
            run.handing_over = self._closing
            self._runs.add(run)
            self._empty.clear()
            yield
        finally:
            open_door()
            self._runs.discard(run)
            if not self._runs:
                self._empty.set()
