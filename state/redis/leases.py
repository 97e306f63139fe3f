"""Lets one of several processes do a job at a time."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from stepline.schemas.errors import Unavailable
from stepline.state.store import Store

LEASE_SECONDS = 4


async def while_holding(
    store: Store, name: str, holder: str, job: Callable[[], Coroutine[Any, Any, None]]
) -> None:
    """Wait for the lease, then run the job until it ends or another process has the lease.

    A frozen holder can overlap with the next, so the job must be safe to do twice.
    """
    name, mine = f"lease:{name}", holder.encode()

    async def take() -> bool:
        return await store.swap(name, None, mine, LEASE_SECONDS * 1000) == mine

    while not await take():
        await asyncio.sleep(LEASE_SECONDS / 8)
    work = asyncio.create_task(job())
    try:
        while not (await asyncio.wait([work], timeout=LEASE_SECONDS / 4))[0]:
            if not await take():
                return
        work.result()
    finally:
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)
        with contextlib.suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(1):
                await store.swap(name, mine, None)
