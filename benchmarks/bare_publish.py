"""The plainest way to publish a CSV file as safely as Stepline does: bare_publish TOPIC FILE."""

import asyncio
import csv
import os
import sys
from collections import deque
from collections.abc import Iterable

import orjson
import uvloop
from aiokafka import AIOKafkaProducer

_BATCH_BYTES = 128 * 1024  # The default of 16 kB would hold it back.
_MOST_UNCHECKED = 20_000


async def _publish(topic: str, rows: Iterable[dict[str, str]]) -> None:
    deliveries: deque[asyncio.Future[object]] = deque()
    async with AIOKafkaProducer(
        bootstrap_servers=os.environ["STEPLINE_KAFKA"],
        acks="all",
        enable_idempotence=True,
        max_batch_size=_BATCH_BYTES,
    ) as producer:
        for row in rows:
            deliveries.append(await producer.send(topic, orjson.dumps(row), row["id"].encode()))
            if len(deliveries) > _MOST_UNCHECKED:
                await deliveries.popleft()
        for delivery in deliveries:
            await delivery


if __name__ == "__main__":
    with open(sys.argv[2], newline="") as file:
        uvloop.run(_publish(sys.argv[1], csv.DictReader(file)))
