"""Looks at and creates topics."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import KafkaError, TopicAlreadyExistsError, for_code

from stepline.schemas.errors import SteplineError
from stepline.schemas.secrets import describe

_CONNECT_SECONDS = 10
_BROKER_DEFAULT = -1


@contextlib.asynccontextmanager
async def admin_client(servers: str) -> AsyncIterator[AIOKafkaAdminClient]:
    admin = AIOKafkaAdminClient(bootstrap_servers=servers, client_id="stepline")
    try:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await admin.start()
        except (KafkaError, TimeoutError, ValueError) as error:
            raise SteplineError(
                f"Cannot reach Kafka at {servers} ({describe(error)}). "
                "Check STEPLINE_KAFKA, or start local servers with `stepline dev`."
            ) from None
        try:
            yield admin
        except KafkaError as error:
            raise SteplineError(f"Kafka at {servers} failed: {describe(error)}") from None
    finally:
        await admin.close()


async def partition_counts(admin: AIOKafkaAdminClient) -> dict[str, int]:
    # Asking for a topic by name could make the broker create a mistyped one.
    return {topic["topic"]: len(topic["partitions"]) for topic in await admin.describe_topics()}


async def create_missing(admin: AIOKafkaAdminClient, names: Iterable[str], partitions: int) -> None:
    missing = set(names) - (await partition_counts(admin)).keys()
    if not missing:
        return
    topics = [NewTopic(name, partitions, 1) for name in sorted(missing)]
    for topic in topics:
        topic.replication_factor = _BROKER_DEFAULT  # The constructor refuses this value.
    for name, code, *message in (await admin.create_topics(topics)).topic_errors:
        if code not in (0, TopicAlreadyExistsError.errno):
            problem = next(iter(message), "") or for_code(code).__name__
            raise SteplineError(
                f"Cannot create the topic {name}: {problem} "
                "Create it yourself, or let this client create topics."
            )
    async with asyncio.timeout(_CONNECT_SECONDS):
        while missing - (await partition_counts(admin)).keys():
            await asyncio.sleep(0.05)
