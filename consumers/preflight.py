"""What is checked before an agent reads its first record."""

import dataclasses
from collections.abc import Collection
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient

from stepline.producers.kafka import client_options, topics
from stepline.schemas import settings
from stepline.schemas.definitions import DAY, Agent, App
from stepline.schemas.errors import SteplineError

from .group import positions

KEPT_SECONDS = 30 * DAY


async def prepare_topics(admin: AIOKafkaAdminClient, app: App, names: Collection[str]) -> None:
    """Create our own topics, and insist on the input topics."""
    counts = await topics.partition_counts(admin)
    # One agent's outcomes may be another's input.
    ours = {topic for name in names for topic in own_topics(app, name)}
    for name in names:
        for topic in set(app.agents[name].topics) - counts.keys() - ours:
            raise SteplineError(
                f"The agent '{name}' cannot read. {topics.no_such_topic(topic, counts)}"
            )
    for name in names:
        own, ticks = own_topics(app, name), app.kafka_names(name).ticks
        if ticks in own:
            await topics.create_missing(admin, {ticks: own.pop(ticks)}, 1)
        partitions = max(counts.get(topic, 1) for topic in app.sources(name))
        await topics.create_missing(admin, own, partitions)


def kept_for_recovery(agent: Agent) -> dict[str, str]:
    return {"retention.ms": str(int(max(agent.deduplicate_seconds, KEPT_SECONDS) * 1000))}


def own_topics(app: App, name: str) -> dict[str, dict[str, str]]:
    """The topics that an agent writes, with the settings that recovery relies on."""
    agent, names = app.agents[name], app.kafka_names(name)
    kept = kept_for_recovery(agent)
    own = dict.fromkeys([names.outcomes, names.dead_letters, names.parked, names.journals], kept)
    own |= {names.approvals: {}, names.audit: kept}
    joins = agent.debounce_seconds or agent.stop_stale_writes
    joins = joins or any(app.tools[tool].next_event for tool in agent.tools)
    if agent.latest_only or agent.max_age_seconds or agent.memory or joins:
        own[names.skipped] = kept
    if names.ticks in app.sources(name) and names.ticks not in agent.topics:
        own[names.ticks] = kept
    if agent.memory:
        retention = str(int(agent.memory.keep_seconds * 1000))
        own[names.memory] = {"cleanup.policy": "compact,delete", "retention.ms": retention}
    return {to.topic: {} for to in app.destinations(name)} | own


def facts(app: App, name: str) -> dict[str, Any]:
    """What commands need to know of an agent when they are given no app."""
    agent = app.agents[name]
    return {
        "name": name,
        "app": settings.app_reference(),
        "version": app.agent_version(name),
        "topics": app.sources(name),
        "kafka": dataclasses.asdict(app.kafka_names(name)),
        "deduplicate_seconds": agent.deduplicate_seconds,
        "plain_topics": app.plain_topics,
        "models": {model.name: model.price_facts for model in agent.models},
    }


async def refuse_unplanned_backlog(
    admin: AIOKafkaAdminClient, servers: str, app: App, name: str, group: str
) -> None:
    """A first deploy must not email every past customer."""
    agent = app.agents[name]
    if agent.start is not None or not app.may_write(name):
        return
    counts = await topics.partition_counts(admin)
    async with AIOKafkaConsumer(
        **client_options(servers), group_id=group, enable_auto_commit=False
    ) as consumer:
        for topic in filter(counts.get, app.sources(name)):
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
