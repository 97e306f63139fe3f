"""How each agent is doing."""

import asyncio
import contextlib
from collections import Counter
from typing import Any

from aiokafka.errors import KafkaError

from stepline.schemas.errors import SteplineError

from .servers import Servers

_NO_WORKER = "No worker is running, or none can reach Redis."
_KAFKA_SECONDS = 2
_OUTAGES_PER_BUCKET = 3
_OUTAGES_SHOWN = 5


async def of_agents(servers: Servers) -> list[dict[str, Any]]:
    agents = await servers.agents()
    await servers.store.bells.read()  # The clock says which workers are alive.
    return await asyncio.gather(*(_of_agent(servers, *agent) for agent in agents.items()))


async def versions(servers: Servers, agent_id: str, facts: dict[str, Any]) -> list[dict[str, Any]]:
    """Those that a worker runs now. The deployed ones come first."""
    control, found = servers.store.control(agent_id), dict[str, dict[str, Any]]()
    for kind in ("workers", "shadows"):
        for status in (await control.workers(kind)).values():
            version = status.get("version", facts["version"])
            about = {"is_deployed": kind == "workers", "models": status.get("models", {})}
            found.setdefault(version, {"version": version} | about)
    return list(found.values())


async def holds(servers: Servers, agent_id: str) -> list[str]:
    """Why none of the agent's tasks can move."""
    control = servers.store.control(agent_id)
    reasons = [] if await control.workers() else [_NO_WORKER]
    if paused := (await control.flags()).get("paused"):
        why = f": {paused['reason']}" if paused["reason"] else "."
        reasons.insert(0, f"{paused['by']} has paused the agent{why}")
    return reasons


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
    reasons += [_NO_WORKER] * (not workers)
    return {
        "agent": facts["name"],
        "version": facts["version"],
        "versions": await versions(servers, agent_id, facts),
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
    tasks = await asyncio.gather(*(servers.store.glance(t) for at, t in newest if at))
    reasons = Counter(task.snapshot.reason for task in tasks if task and task.snapshot.reason)
    return [reason for reason, _ in reasons.most_common(_OUTAGES_SHOWN)]
