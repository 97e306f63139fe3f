"""Hands a replay to the workers, and reports on it."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from stepline.operators import prices
from stepline.operators.servers import Servers
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import clock

Report = dict[str, Any]


async def launch(servers: Servers, agent_id: str, terms: Report, items: Iterable[bytes]) -> str:
    replay_id = f"{agent_id}.{os.urandom(4).hex()}"
    terms = terms | {"started_at": clock.to_text(clock.now_ms())}
    await servers.store.control(agent_id).start_replay(replay_id, terms, items)
    return replay_id


def _described(replay: Report, facts: Report) -> Report:
    counts = {name: count for name, count in replay["counts"].items() if " " not in name}
    usage: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for name in replay["counts"].keys() - counts.keys():
        side, measure, model = name.split(" ", 2)
        usage[side, model][measure] = replay["counts"][name]
    models = facts["models"] | replay.get("models", {})
    spent = {}
    for side in ("before", "after"):
        own = {model: used for (s, model), used in usage.items() if s == side}
        cost = prices.total([prices.of(m, models.get(m), used) for m, used in own.items()])
        spent[side] = dict(sum(own.values(), Counter[str]())) | {"cost": cost}
    state = "done" if replay["done"] >= replay["total"] else "running"
    state = "cancelled" if replay["cancelled_by"] else state
    replay |= {"agent": facts["name"], "state": state, "counts": counts}
    return replay | {"usage": spent if usage else None}


async def latest(servers: Servers, limit: int = 50) -> list[Report]:
    found = [
        _described(replay, facts)
        for agent_id, facts in (await servers.agents()).items()
        for replay in await servers.store.control(agent_id).replays(limit)
    ]
    return sorted(found, key=lambda replay: replay["started_at"], reverse=True)[:limit]


async def one(servers: Servers, replay_id: str) -> Report:
    agent_id, known = replay_id.partition(".")[0], await servers.agents()
    if agent_id in known and (replay := await servers.store.control(agent_id).replay(replay_id)):
        return _described(replay, known[agent_id])
    raise SteplineError(f"There is no replay {replay_id!r}. `stepline replays` lists them.")


async def changes(servers: Servers, replay_id: str, start: int, count: int) -> list[Report]:
    control = servers.store.control(replay_id.partition(".")[0])
    return await control.replay_list("changes", replay_id, start, count)


async def cancel(servers: Servers, replay_id: str, by: str) -> None:
    if (state := (await one(servers, replay_id))["state"]) != "running":
        raise SteplineError(f"The replay is already {state}.")
    await servers.store.control(replay_id.partition(".")[0]).cancel_replay(replay_id, by)
