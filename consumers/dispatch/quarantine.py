"""The runs of one process. A task that is suspected of killing workers gets it to itself."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from stepline.state.runs import Run


class Quarantine:
    def __init__(self) -> None:
        self._runs: set[Run] = set()
        self._empty = asyncio.Event()
        self._empty.set()
        self._door = asyncio.Lock()
        self._suspect: Run | None = None
        self._closing = False

    def hand_over_all(self) -> None:
        """Make every run, present or future, stop after its calls in flight."""
        self._closing = True
        self._interrupt()

    def _interrupt(self) -> None:
        for run in self._runs:
            run.activity.handing_over = True

    @contextlib.asynccontextmanager
    async def enter(self, run: Run, *, alone: bool) -> AsyncIterator[None]:
        try:
            async with self._door:
                if self._suspect:
                    await self._suspect.activity.is_harmless.wait()
                self._suspect = run if alone and not self._closing else None
                if self._suspect:
                    self._interrupt()
                    await self._empty.wait()
                    await run.journal.explain("running alone after two crashes", alone=True)
                    run.log.warning("running alone")
                # A pause may have come while it waited here.
                run.activity.handing_over |= self._closing
                self._runs.add(run)
                self._empty.clear()
            yield
        finally:
            run.activity.is_harmless.set()
            self._runs.discard(run)
            if not self._runs:
                self._empty.set()
