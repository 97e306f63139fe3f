"""Looks at and creates topics."""

import asyncio
import contextlib
import difflib
from collections.abc import AsyncIterator, Iterable

from aiokafka import OffsetAndMetadata, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError, TopicAlreadyExistsError, for_code

from stepline.schemas.errors import KafkaIsSlow, SteplineError
from stepline.schemas.support import describe

from . import unsupported
from .connection import client_options

_CONNECT_SECONDS = 10
_COORDINATOR_BUSY = (
    errors.CoordinatorNotAvailableError,
    errors.CoordinatorLoadInProgressError,
    errors.NotCoordinatorError,
    # The question goes to any broker, and that one may be down.
    errors.NodeNotReadyError,
)


@contextlib.asynccontextmanager
async def _in_time(what: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            yield
    except TimeoutError:
        raise KafkaIsSlow(f"Kafka did not {what} in {_CONNECT_SECONDS} s.") from None


@contextlib.asynccontextmanager
async def admin_client(servers: str) -> AsyncIterator[AIOKafkaAdminClient]:
    admin = AIOKafkaAdminClient(**client_options(servers))
    try:
        try:
            async with _in_time(f"answer at {servers}"):
                await admin.start()
        except (KafkaError, ValueError) as error:
            raise SteplineError(
                f"Cannot reach Kafka at {servers} ({describe(error)}). "
                "Check STEPLINE_KAFKA and its protocol and login, or start local servers with "
                "`stepline dev`."
            ) from None
        try:
            yield admin
        except (KafkaError, TimeoutError) as error:
            kind = KafkaIsSlow if getattr(error, "retriable", True) else SteplineError
            raise kind(f"Kafka at {servers} failed: {describe(error)}") from None
    finally:
        await admin.close()


async def partition_counts(admin: AIOKafkaAdminClient) -> dict[str, int]:
    # Asking for a topic by name could make the broker create a mistyped one.
    return {topic["topic"]: len(topic["partitions"]) for topic in await admin.describe_topics()}


def no_such_topic(topic: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(topic, list(known), n=1)
    return (
        f"The topic '{topic}' does not exist, or this client may not see it. "
        + (f"Did you mean '{nearest[0]}'? " if nearest else "")
        + f"Create it with Kafka's tools, or with `stepline publish {topic} FILE --create`."
    )


async def require(admin: AIOKafkaAdminClient, names: Iterable[str]) -> None:
    known = await partition_counts(admin)
    for topic in sorted(set(names) - known.keys()):
        raise SteplineError(no_such_topic(topic, known))


async def group_offsets(
    admin: AIOKafkaAdminClient, group: str
) -> dict[TopicPartition, OffsetAndMetadata]:
    async with _in_time(f"find the coordinator of the group {group}"):
        while True:
            # A new broker sets up its groups when it is first asked.
            with contextlib.suppress(*_COORDINATOR_BUSY):
                found = await admin.list_consumer_group_offsets(group)
                break
            await asyncio.sleep(0.1)
    return {tp: committed for tp, committed in found.items() if committed.offset >= 0}


async def group_members(admin: AIOKafkaAdminClient, group: str) -> set[str] | None:
    """None while the group is rebalancing, as its members are then not all known."""
    (answer,) = await admin.describe_consumer_groups([group])
    error, _, state, _, _, members, *_ = answer.groups[0]
    if error:
        raise for_code(error)
    return {member[0] for member in members} if state in ("Stable", "Empty", "Dead") else None


async def create_missing(
    admin: AIOKafkaAdminClient, names: Iterable[str], partitions: int, *, only_check: bool = False
) -> None:
    """`names` may map each name to its settings."""
    configs = names if isinstance(names, dict) else {}
    missing = set(names) - (await partition_counts(admin)).keys()
    if not missing:
        return
    settings = {name: configs.get(name) or {} for name in sorted(missing)}
    answers = await unsupported.create_topics(admin, settings, partitions, only_check=only_check)
    for name, code, *message in answers:
        if code not in (0, TopicAlreadyExistsError.errno):
            problem = next(iter(message), "") or for_code(code).__name__
            raise (KafkaIsSlow if for_code(code).retriable else SteplineError)(
                f"Cannot create the topic {name}: {problem} "
                "Create it yourself, or let this client create topics."
            )
    async with _in_time("list the topics that it had created"):
        while not only_check and missing - (await partition_counts(admin)).keys():
            await asyncio.sleep(0.05)
