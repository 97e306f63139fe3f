"""How each agent is doing."""

import asyncio
import contextlib
from typing import Any

from aiokafka.errors import KafkaError

from stepline.schemas.errors import SteplineError

from .servers import Servers

_KAFKA_SECONDS = 2


async def of_agents(servers: Servers) -> list[dict[str, Any]]:
    agents = await servers.agents()
    return await asyncio.gather(*(_of_agent(servers, *agent) for agent in agents.items()))


async def _of_agent(servers: Servers, agent_id: str, facts: dict[str, Any]) -> dict[str, Any]:
    control = servers.store.control(agent_id)
    workers, paused = await control.workers(), (await control.flags()).get("paused")
    reasons = [reason for status in workers.values() for reason in status["held_up"]]
    if paused:
        reasons.append(f"{paused['by']} paused it. {paused['reason']}".strip())
    lag = None
    with contextlib.suppress(SteplineError, KafkaError, TimeoutError):
        async with asyncio.timeout(_KAFKA_SECONDS):
            lag = await (await servers.reader()).lag(facts["kafka"]["group"], facts["topics"])
    reasons += ["Kafka does not answer."] * (lag is None)
    reasons += ["No worker is running, or none can reach Redis."] * (not workers)
    return {
        "agent": facts["name"],
        "version": facts["version"],
        "topics": facts["topics"],
        "lag": lag,
        **await servers.store.indexes(agent_id).counts(),
        "workers": [{"name": name, "running": s["running"]} for name, s in sorted(workers.items())],
        "paused_by": paused and paused["by"],
        "held_up": list(dict.fromkeys(reasons)),
    }
