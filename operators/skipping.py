"""Gives up a damaged batch of records, so that its partition can go on."""

import re
from typing import Any

from aiokafka import TopicPartition

from stepline.consumers.group.rewinds import flag
from stepline.producers.kafka import unsupported
from stepline.schemas.errors import Damaged, SteplineError

from .servers import Servers

_POSITION = re.compile(r"(.+):(\d{1,9}):(\d{1,18})")


async def skip(servers: Servers, agent: str, position: str, by: str) -> dict[str, Any]:
    agent_id, facts = next(iter((await servers.agents(agent)).items()))
    if not (match := _POSITION.fullmatch(position.strip())) or match[1] not in facts["topics"]:
        raise SteplineError(
            "Give the position as TOPIC:PARTITION:OFFSET, as `stepline agents` shows it. "
            f"The agent reads {', '.join(facts['topics'])}."
        )
    reader, tp, offset = (
        await servers.reader(),
        TopicPartition(match[1], int(match[2])),
        int(match[3]),
    )
    try:
        await reader.at(tp.topic, tp.partition, offset)
    except Damaged:
        last = await unsupported.offset_after_batch(reader.admin, tp, offset) - 1
        order = {"from": offset, "to": last, "by": by}
        await servers.store.control(agent_id).set_flags({flag("skip", *tp): order})
        return {"topic": tp.topic, "partition": tp.partition} | order
    raise SteplineError(f"No damaged batch is at {position}, so nothing was skipped.")
