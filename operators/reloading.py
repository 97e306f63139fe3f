"""Restarts a worker whenever its code changes."""

import asyncio
import signal
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import watchfiles

from stepline.schemas.support import log

_ENDINGS = (".py", ".yaml", ".yml", ".json")


async def run_reloading(
    arguments: Sequence[str], folders: Collection[Path], stop: asyncio.Event
) -> None:
    """Each worker is a new process, so that no old module stays. One that fails waits for a fix."""

    async def start() -> asyncio.subprocess.Process:
        # In its own process group, so that Ctrl-C reaches it once, from here, and it drains.
        command = (sys.executable, "-B", "-m", "stepline", *arguments)
        return await asyncio.create_subprocess_exec(*command, process_group=0)

    async def drain(worker: asyncio.subprocess.Process) -> None:
        if worker.returncode is None:
            worker.send_signal(signal.SIGTERM)
        await worker.wait()

    only_code = watchfiles.PythonFilter(extra_extensions=_ENDINGS)
    worker = await start()
    try:
        async for changes in watchfiles.awatch(*folders, watch_filter=only_code, stop_event=stop):
            log.info("reloading", files=sorted({Path(path).name for _, path in changes}))
            await drain(worker)
            worker = await start()
    finally:
        await drain(worker)
