"""What is checked before an agent reads its first record."""

import difflib

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient

from stepline.consumers import positions
from stepline.producers import topics
from stepline.schemas.app_definition import App
from stepline.schemas.errors import SteplineError
from stepline.schemas.settings import KafkaNames


async def prepare_topics(
    admin: AIOKafkaAdminClient, app: App, names: dict[str, KafkaNames]
) -> None:
    """Create our own topics, and insist on the input topics."""
    counts = await topics.partition_counts(admin)
    # One agent's outcomes may be another's input.
    ours = {topic for agent_names in names.values() for topic in agent_names.topics}
    for name in names:
        for topic in set(app.agents[name].topics) - counts.keys() - ours:
            nearest = difflib.get_close_matches(topic, counts, n=1)
            raise SteplineError(
                f"The agent '{name}' reads the topic '{topic}', which does not exist. "
                + (f"Did you mean '{nearest[0]}'? " if nearest else "")
                + f"Create it with Kafka's tools, or with `stepline publish {topic} FILE --create`."
            )
    for name, agent_names in names.items():
        partitions = max(counts.get(topic, 1) for topic in app.agents[name].topics)
        await topics.create_missing(admin, agent_names.topics, partitions)


async def refuse_unplanned_backlog(
    admin: AIOKafkaAdminClient, servers: str, app: App, name: str, group: str
) -> None:
    """A first deploy must not email every past customer."""
    agent = app.agents[name]
    if agent.start is not None or not app.may_write(name):
        return
    counts = await topics.partition_counts(admin)
    async with AIOKafkaConsumer(
        bootstrap_servers=servers, group_id=group, enable_auto_commit=False
    ) as consumer:
        for topic in agent.topics:
            partitions = [TopicPartition(topic, number) for number in range(counts[topic])]
            first = await consumer.beginning_offsets(partitions)
            ends = await consumer.end_offsets(partitions)
            backlog = sum(ends[tp] - first[tp] for tp in partitions)
            if backlog and not await positions.committed(consumer, partitions):
                raise SteplineError(
                    f"The agent '{name}' can write, and is new to the topic '{topic}', which "
                    f"already holds {backlog} events. Say where it begins: `start: earliest` "
                    "handles them all, `start: latest` skips them, or give a time."
                )
