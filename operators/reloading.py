"""Restarts a worker whenever its code changes."""

import asyncio
import contextlib
import sys
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator, Collection, Sequence
from functools import partial
from pathlib import Path

import watchfiles

from stepline.schemas.support import log

_ENDINGS = (".py", ".yaml", ".yml", ".json")


async def run_reloading(
    arguments: Sequence[str], folders: Collection[Path], stop: asyncio.Event
) -> None:
    """Each worker is a new process, so that no old module stays. One that fails waits for a fix."""

    @contextlib.asynccontextmanager
    async def worker() -> AsyncIterator[None]:
        # In its own process group, so that Ctrl-C reaches it once, from here, and it drains.
        start = partial(asyncio.create_subprocess_exec, process_group=0)
        process = await start(sys.executable, "-B", "-m", "stepline", *arguments)
        # Its input ends when this process does, even by SIGKILL.
        watchdog = await start("/bin/sh", "-c", f"read -r _; kill {process.pid}", stdin=PIPE)
        ended = asyncio.ensure_future(process.wait())
        ended.add_done_callback(lambda _: watchdog.kill())
        try:
            yield
        finally:
            if process.returncode is None:
                process.terminate()
            await asyncio.gather(ended, watchdog.wait())

    only_code = watchfiles.PythonFilter(extra_extensions=_ENDINGS)
    changes = watchfiles.awatch(*folders, watch_filter=only_code, stop_event=stop)
    while not stop.is_set():
        async with worker():
            if changed := await anext(changes, None):
                log.info("reloading", files=sorted({Path(path).name for _, path in changed}))
