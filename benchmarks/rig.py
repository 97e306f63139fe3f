"""One worker process on local servers, and the means to feed and watch it."""

import asyncio
import contextlib
import itertools
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import orjson
import psutil
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient

from stepline.operators.local.processes import Child
from stepline.operators.local.servers import Servers
from stepline.producers import topics
from stepline.producers.publishing import publish_all
from stepline.producers.sender import Outgoing

PARTITIONS = 4
_keys = itertools.count()


class Rig:
    def __init__(self, servers: Servers, admin: AIOKafkaAdminClient, worker: Child) -> None:
        self._kafka = servers.kafka.address
        self._admin = admin
        self._worker = worker
        self._published = 0
        self.process = psutil.Process(worker.process.pid)

    async def timed(self, count: int, event: dict[str, Any]) -> tuple[float, float]:
        """Seconds and the worker's CPU seconds, from the first publish to the last commit."""
        started, cpu = time.monotonic(), sum(self.process.cpu_times()[:2])
        value = orjson.dumps(event)
        events = (Outgoing("events", b"%d" % next(_keys), value) for _ in range(count))
        self._published += await publish_all(self._kafka, events)
        while await self.lag():
            self._worker.check_alive()
            await asyncio.sleep(0.1)
        return time.monotonic() - started, sum(self.process.cpu_times()[:2]) - cpu

    async def lag(self) -> int:
        offsets = await self._admin.list_consumer_group_offsets("bench")
        return self._published - sum(max(found.offset, 0) for found in offsets.values())

    @contextlib.asynccontextmanager
    async def new_outcomes(self, count: int) -> AsyncIterator[list[Any]]:
        """Fills the list, after the block, with the outcomes that came since it began."""
        outputs: list[Any] = []
        async with AIOKafkaConsumer(bootstrap_servers=self._kafka) as consumer:
            partitions = [TopicPartition("bench.outcomes", n) for n in range(PARTITIONS)]
            ends = await consumer.end_offsets(partitions)
            yield outputs
            consumer.assign(partitions)
            for partition, end in ends.items():
                consumer.seek(partition, end)
            while len(outputs) < count:
                outcome = orjson.loads((await asyncio.wait_for(consumer.getone(), 60)).value)
                if outcome["status"] != "completed":
                    raise RuntimeError(f"A task did not complete: {outcome['reason']}")
                outputs.append(outcome["output"])


@contextlib.asynccontextmanager
async def running(servers: Servers) -> AsyncIterator[Rig]:
    async with topics.admin_client(servers.kafka.address) as admin:
        await topics.create_missing(admin, ["events"], PARTITIONS)
        worker = Child(
            "The worker",
            [sys.executable, "-m", "stepline", "run", "benchmarks.workload:app"],
            servers.folder / "worker.log",
            servers.environment
            | {"PYTHONPATH": str(Path(__file__).parents[1]), "STEPLINE_NAMESPACE": ""},
        )
        try:
            await asyncio.to_thread(worker.wait_for_log, '"assigned"')
            yield Rig(servers, admin, worker)
        finally:
            worker.stop(0)
