"""Workers on local servers, and the means to feed and watch them."""

import asyncio
import contextlib
import itertools
import os
import re
import sys
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path
from typing import Any

import orjson
import psutil

from stepline import Client
from stepline.operators.local.processes import Child, free_ports
from stepline.operators.local.servers import Servers
from stepline.producers.kafka import topics
from stepline.producers.kafka.reader import Reader, reading
from stepline.producers.kafka.sender import Outgoing, Sender

PARTITIONS = 4
Figures = dict[str, Any]
_ROOT = {"PYTHONPATH": str(Path(__file__).parents[1])}
_numbers = itertools.count()


@contextlib.contextmanager
def services(folder: Path) -> Iterator[str]:
    (port,) = free_ports(1)
    command = [sys.executable, "-u", "-m", "benchmarks.services", str(port)]
    child = Child("The services", command, folder / f"services{port}.log", _ROOT)
    try:
        child.wait_for_log("Running on")
        yield f"http://127.0.0.1:{port}"
    finally:
        child.stop(0)


def peak_mb(child: Child) -> int:
    status = Path(f"/proc/{child.process.pid}/status").read_text()
    return round(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024)


class Rig:
    def __init__(
        self,
        servers: Servers,
        url: str,
        app: str,
        reader: Reader,
        sender: Sender,
        client: Client,
        scale: float,
    ) -> None:
        self._servers = servers
        self._sender = sender
        self.published = 0
        self.app = app if ":" in app else f"benchmarks.workload:{app}"
        self.url = url
        self.scale = scale
        self.reader = reader
        self.client = client
        self.environment = (
            servers.environment | _ROOT | {"STEPLINE_NAMESPACE": "", "BENCH_URL": url}
        )
        self.children: list[Child] = []
        self.worker: Child
        self.tasks_per_user = 0

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def start(self, *arguments: str, module: str = "stepline") -> Child:
        log = self._servers.folder / f"process{next(_numbers)}.log"
        child = Child(module, [sys.executable, "-m", module, *arguments], log, self.environment)
        self.children.append(child)
        return child

    async def add_worker(self) -> Child:
        self.worker = self.start("run", self.app)
        await asyncio.to_thread(self.worker.wait_for_log, '"assigned"')
        return self.worker

    async def command(self, *arguments: str, module: str = "stepline") -> Figures:
        """Run a command to its end."""
        started, child, peak = time.monotonic(), self.start(*arguments, module=module), 0
        while child.process.poll() is None:
            with contextlib.suppress(IndexError, OSError):
                peak = peak_mb(child)
            await asyncio.sleep(0.1)
        if child.process.returncode:
            child.check_alive()
        return {"seconds": round(time.monotonic() - started, 1), "peak_mb": peak}

    async def publish(self, event: Figures | bytes, keys: Iterable[bytes]) -> None:
        value, rest = event if isinstance(event, bytes) else orjson.dumps(event), iter(keys)
        while batch := list(enumerate(itertools.islice(rest, 2000), self.published)):
            records = [Outgoing("events", key, value, self._headers(n)) for n, key in batch]
            self.published += len(await self._sender.send_all(records))

    def _headers(self, number: int) -> list[tuple[str, bytes]]:
        each = self.tasks_per_user
        return [("stepline-user", b"user%d" % (number // each))] if each else []

    async def timed(self, count: int, event: Figures | bytes) -> tuple[float, float]:
        """Seconds and the last worker's CPU seconds, from the first publish to the last commit."""
        process = psutil.Process(self.worker.process.pid)
        started, cpu = time.monotonic(), sum(process.cpu_times()[:2])
        await self.publish(event, new_keys(count))
        await self.until_committed()
        return time.monotonic() - started, sum(process.cpu_times()[:2]) - cpu

    async def completed(self, count: int, event: Figures | bytes) -> tuple[float, float]:
        """As `timed`, but raises unless every task has completed."""
        async with self.new_outcomes(count):
            return await self.timed(count, event)

    async def until_committed(self) -> None:
        while await self.lag():
            self.worker.check_alive()
            await asyncio.sleep(0.1)

    async def lag(self) -> int:
        offsets = await topics.group_offsets(self.reader.admin, "bench")
        return self.published - sum(found.offset for found in offsets.values())

    def redis_cpu_seconds(self) -> float:
        """Without its children, which rewrite the append-only file at no regular time."""
        return sum(psutil.Process(self._servers.redis.child.process.pid).cpu_times()[:2])

    async def count(self, topic: str) -> int:
        return sum(map(len, (await self.reader.bounds([topic])).values()))

    async def redis_bytes(self) -> int:
        memory = await self.client._store._client.info("memory")
        return int(
            memory["used_memory"]
            - memory["mem_not_counted_for_evict"]
            - memory["mem_clients_normal"]
        )

    @contextlib.asynccontextmanager
    async def new_outcomes(self, count: int) -> AsyncIterator[list[Figures]]:
        """Fills the list, after the block, with that many outcomes or more, all `completed`."""
        found: list[Figures] = []
        before = await self.reader.bounds(["bench.outcomes"])
        yield found
        while True:
            now = await self.reader.bounds(["bench.outcomes"])
            async for batch in self.reader.scan(
                {tp: range(before[tp].stop, at.stop) for tp, at in now.items()}
            ):
                found += [orjson.loads(record.value or b"") for record in batch]
            if len(found) >= count:
                break
            before = now
            await asyncio.sleep(0.1)
        for outcome in (outcome for outcome in found if outcome["status"] != "completed"):
            raise RuntimeError(f"A task did not complete: {outcome['reason']}")


def new_keys(count: int) -> Iterator[bytes]:
    return (b"%d" % next(_numbers) for _ in range(count))


@contextlib.asynccontextmanager
async def running(
    servers: Servers, url: str, app: str, scale: float = 1, source: Path | None = None
) -> AsyncIterator[Rig]:
    """The worker imports Stepline from the folder `source`, if there is one."""
    kafka = servers.kafka.address
    client = Client(servers.redis.url, kafka=kafka, namespace="")
    async with (
        reading(kafka) as reader,
        contextlib.aclosing(Sender(kafka)) as sender,
        # This checkout's client must not touch what another release stores.
        contextlib.nullcontext() if source else client,
    ):
        await topics.create_missing(reader.admin, ["events"], PARTITIONS)
        rig = Rig(servers, url, app, reader, sender, client, scale)
        if source:
            rig.environment["PYTHONPATH"] = f"{source}{os.pathsep}{_ROOT['PYTHONPATH']}"
        try:
            await rig.add_worker()
            yield rig
        finally:
            for child in rig.children:
                child.stop(0)
