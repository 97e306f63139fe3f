"""Runs several workers as one: `stepline run --processes N`."""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import aiohttp
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from stepline.producers.serving import listening
from stepline.schemas.support import log

# Tells a process that it is one of the workers, and where it serves its metrics and probes.
SOCKET_VARIABLE = "STEPLINE_WORKER_SOCKET"
# One that fails sooner than this has met a mistake that starting it again would not cure.
_STARTED_SECONDS = 30
_RESTART_SECONDS = 1
_ANSWER_SECONDS = 4


def stop_with_parent(stop: Callable[[], None]) -> None:
    """A worker's standard input closes when its parent dies."""
    loop = asyncio.get_running_loop()

    def on_end() -> None:
        loop.remove_reader(0)
        stop()

    loop.add_reader(0, on_end)
    # systemd signals every process, and the parent passes its signal on as well.
    loop.add_signal_handler(signal.SIGTERM, stop)


class _Workers:
    def __init__(self, arguments: Sequence[str], sockets: list[Path]) -> None:
        self._arguments, self.sockets = arguments, sockets
        self._running: set[asyncio.subprocess.Process] = set()
        self._is_stopping = False

    def stop(self) -> None:
        """The first call drains them, and a second ends them at once."""
        number = signal.SIGKILL if self._is_stopping else signal.SIGTERM
        self._is_stopping = True
        for process in self._running:
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(number)

    async def keep_one(self, socket: Path) -> int:
        while not self._is_stopping:
            began = time.monotonic()
            # In a session of its own, so that Ctrl-C reaches it once, through this process.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "stepline", *self._arguments),
                stdin=asyncio.subprocess.PIPE,
                env=os.environ | {SOCKET_VARIABLE: str(socket)},
                start_new_session=True,
            )
            self._running.add(process)
            log.info("worker started", process=int(socket.name), pid=process.pid)
            if self._is_stopping:
                process.terminate()
            status = await process.wait()
            self._running.remove(process)
            if self._is_stopping:
                return 0 if status == -signal.SIGTERM else status
            if status > 0 and time.monotonic() - began < _STARTED_SECONDS:
                self.stop()
                return status
            log.warning("worker ended", pid=process.pid, status=status)
            await asyncio.sleep(_RESTART_SECONDS)
        return 0


async def run(arguments: Sequence[str], count: int, listen: tuple[str, int] | None) -> int:
    """Returns the exit status."""
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = _Workers(arguments, [folder / str(number) for number in range(1, count + 1)])
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, workers.stop)
        if listen:
            server = web.Application()
            server.router.add_get("/metrics", partial(_metrics, workers.sockets))
            for path in ("/livez", "/readyz"):
                server.router.add_get(path, partial(_probe, workers.sockets))
            await stack.enter_async_context(listening(server, *listen))
        return int(any(await asyncio.gather(*map(workers.keep_one, workers.sockets))))


async def _ask(socket: Path, path: str) -> tuple[int | None, str]:
    """The status is None for a worker that is not there."""
    timeout = aiohttp.ClientTimeout(total=_ANSWER_SECONDS)
    try:
        async with (
            aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(socket))) as session,
            session.get(f"http://worker{path}", timeout=timeout) as reply,
        ):
            return reply.status, await reply.text()
    except TimeoutError:
        return 503, "it does not answer"
    except aiohttp.ClientError:
        return None, "it is starting"


async def _probe(sockets: list[Path], request: web.Request) -> web.Response:
    answers = await asyncio.gather(*(_ask(socket, request.path) for socket in sockets))
    fine = (200, None) if request.path == "/livez" else (200,)
    found = [f"process {n}: {text}" for n, (s, text) in enumerate(answers, 1) if s not in fine]
    return web.Response(status=503 if found else 200, text="\n".join(found) or "ok")


class _Merged(Collector):
    def __init__(self) -> None:
        self.families: dict[str, Metric] = {}

    def collect(self) -> list[Metric]:
        return list(self.families.values())


async def _metrics(sockets: list[Path], _: web.Request) -> web.Response:
    merged = _Merged()
    answers = await asyncio.gather(*(_ask(socket, "/metrics") for socket in sockets))
    for number, (status, text) in enumerate(answers, 1):
        for own in text_string_to_metric_families(text if status == 200 else ""):
            family = merged.families.setdefault(
                own.name, Metric(own.name, own.documentation, own.type)
            )
            label = {"process": str(number)}
            family.samples += [
                sample._replace(labels=sample.labels | label) for sample in own.samples
            ]
    return web.Response(body=generate_latest(merged), headers={"content-type": CONTENT_TYPE_LATEST})
