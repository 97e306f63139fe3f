"""When one task's calls may start: after their prerequisites, and only so many at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection


class Schedule:
    def __init__(self, most_at_once: int) -> None:
        self._slots = asyncio.Semaphore(most_at_once)
        self._unfinished: dict[asyncio.Event, tuple[str, bool]] = {}

    @contextlib.asynccontextmanager
    async def turn(
        self, tool: str, requires: Collection[str], begun: bool, has_result: bool
    ) -> AsyncIterator[None]:
        """Use this outside the step: a call that waits here must not keep its task from parking."""
        finished = asyncio.Event()
        self._unfinished[finished] = (tool, has_result)
        try:
            if requires:
                await asyncio.sleep(0)  # The calls that were started with this one enter too.
                for other, (name, is_journaled) in list(self._unfinished.items()):
                    # A call that has begun came before any prerequisite that has no result yet.
                    if name in requires and (is_journaled or not begun):
                        await other.wait()
            # A resumed call had a slot before, and must not wait behind one that has parked.
            async with contextlib.nullcontext() if begun else self._slots:
                yield
        finally:
            finished.set()
            del self._unfinished[finished]
