"""Says what an erasure does not remove."""

from typing import Any

from stepline.operators.servers import Servers
from stepline.schemas import settings
from stepline.schemas.errors import name_some
from stepline.schemas.wire.subjects import USER
from stepline.state.redis import sealing

from .inventory import Subject, each, names_of

_COPIES = ("journals", "outcomes", "dead_letters", "parked", "approvals", "memory")
_LOOKED_AT = 1000


async def of(
    servers: Servers, agents: dict[str, Any], subject: Subject, memories: int
) -> list[str]:
    vault = servers.store.vault
    ticks = {names_of(servers, *agent).ticks for agent in agents.items()}
    inputs = sorted({topic for facts in agents.values() for topic in facts["topics"]} - ticks)
    found = [
        f"The events stay on {', '.join(inputs) or 'the input topics'}. Those up to now are never "
        "run again.",
        "Model providers, the systems that tools called, your own topics and logs keep what "
        "they were sent.",
        "Kafka keys, IDs, statuses and times stay readable, and so does the audit trail.",
    ]
    plain = [
        getattr(names_of(servers, agent_id, facts), kind)
        for agent_id, facts in agents.items()
        for kind in (facts.get("plain_topics", ()) if vault.is_on else _COPIES)
    ]
    if plain:
        why = "The app does not seal them" if vault.is_on else "Encryption is off"
        found.append(
            f"{why}, so readable copies stay on these topics until Kafka's retention deletes "
            f"them: {', '.join(plain)}."
        )
    if vault.is_on:
        found.append("If Kafka got copies before encryption was turned on, those stay readable.")
        found.append(
            f"It is final once Kafka has compacted {settings.keys_topic(vault.namespace)}, Redis "
            "has rewritten its files, and older backups of both are gone."
        )
    else:
        found.append("Redis's files hold the data until it rewrites them, and so do its backups.")
    if any(facts.get("holdings_since") != 0 for facts in agents.values()):
        found.append(
            "Of what a release without erasures stored, memories are reached only by their key, "
            "and results of writes only while Redis has the task's journal."
        )
    if memories:
        found.append("If other users' tasks have read the memory, they keep what they read.")
    if subject.key and (users := await _users_with(servers, agents, subject.key)):
        found.insert(
            0,
            f"Tasks with this key that belong to a user are not erased. Erase those {len(users)} "
            f"users too. Each has one of these tasks: {name_some(users)}.",
        )
    return found


async def _users_with(servers: Servers, agents: dict[str, Any], key: bytes) -> list[str]:
    """A task of each. The receipt must not name the users themselves."""

    async def subject_of(task_id: str) -> str:
        task = await servers.store.read_sealed(task_id, 0)
        label = task and (task.snapshot.subject or sealing.origin_of(task.entries)[0])
        return (label or "").partition(":")[0]

    found = [t for agent_id in agents for t in await servers.store.indexes(agent_id).with_key(key)]
    task_ids = list(dict.fromkeys(found))[-_LOOKED_AT:]
    by_subject = dict(zip(await each(subject_of, task_ids), task_ids, strict=True))
    return [task_id for subject, task_id in by_subject.items() if subject.startswith(USER)]
