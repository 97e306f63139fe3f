"""How each agent is doing."""

import asyncio
import contextlib
from collections import Counter
from typing import Any

from aiokafka.errors import KafkaError

from stepline.schemas.errors import SteplineError

from .servers import Servers

_KAFKA_SECONDS = 2
_OUTAGES_PER_BUCKET = 3
_OUTAGES_SHOWN = 5


async def of_agents(servers: Servers) -> list[dict[str, Any]]:
    agents = await servers.agents()
    await servers.store.bells.read()  # The clock says which workers are alive.
    return await asyncio.gather(*(_of_agent(servers, *agent) for agent in agents.items()))


async def _of_agent(servers: Servers, agent_id: str, facts: dict[str, Any]) -> dict[str, Any]:
    control = servers.store.control(agent_id)
    workers, paused = await control.workers(), (await control.flags()).get("paused")
    reasons = [reason for status in workers.values() for reason in status["held_up"]]
    if paused:
        reasons.append(f"{paused['by']} paused it. {paused['reason']}".strip())
    counts = await servers.store.indexes(agent_id).counts()
    reasons += await _outages(servers, agent_id) if counts["in_outage"] else []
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
        **counts,
        "workers": [
            {
                "name": name,
                "running": s["running"],
                "clock_skew_seconds": s.get("clock_skew_seconds", 0),
            }
            for name, s in sorted(workers.items())
        ],
        "paused_by": paused and paused["by"],
        "held_up": list(dict.fromkeys(reasons)),
    }


async def _outages(servers: Servers, agent_id: str) -> list[str]:
    """Why the latest of the tasks that are parked in an outage wait."""
    newest = await servers.store.indexes(agent_id).newest("outage", 0, _OUTAGES_PER_BUCKET)
    tasks = await asyncio.gather(*(servers.store.read(t, last_entry=0) for at, t in newest if at))
    reasons = Counter(task.snapshot.reason for task in tasks if task and task.snapshot.reason)
    return [reason for reason, _ in reasons.most_common(_OUTAGES_SHOWN)]
