"""When one task's calls may start: after their prerequisites, and only so many at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection


class Schedule:
    def __init__(self, most_at_once: int) -> None:
        self._slots = asyncio.Semaphore(most_at_once)
        self._unfinished: dict[asyncio.Event, str] = {}

    @contextlib.asynccontextmanager
    async def turn(self, tool: str, requires: Collection[str], begun: bool) -> AsyncIterator[None]:
        """Use this outside the step: a call that waits here must not keep its task from parking."""
        finished = asyncio.Event()
        self._unfinished[finished] = tool
        try:
            if requires:
                await asyncio.sleep(0)  # The calls that were started with this one enter too.
                for other in [
                    event for event, name in self._unfinished.items() if name in requires
                ]:
                    await other.wait()
            # A resumed call had a slot before, and must not wait behind one that has parked.
            async with contextlib.nullcontext() if begun else self._slots:
                yield
        finally:
            finished.set()
            del self._unfinished[finished]
