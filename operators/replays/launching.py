"""Hands a replay to the workers, and reports on it."""

import asyncio
import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from stepline.operators import overview, prices, reports
from stepline.operators.servers import Servers
from stepline.schemas.errors import Erased, SteplineError
from stepline.schemas.support import exact_json

Report = dict[str, Any]


async def draft(servers: Servers, agent_id: str, terms: Report, items: Iterable[bytes]) -> str:
    """Keeps a plan for an hour, so that what is started is exactly what was shown."""
    replay_id = f"{agent_id}.{os.urandom(4).hex()}"
    await servers.store.control(agent_id).draft_replay(replay_id, terms, items)
    return replay_id


async def start(servers: Servers, replay_id: str, by: str) -> None:
    control = servers.store.control(replay_id.partition(".")[0])
    replay = await control.replay(replay_id)
    if replay is None or not await control.start_replay(replay, by):
        raise SteplineError("This plan is over an hour old. Make a new one.")
    await control.set_flags(replay.get("covers", {}))


def _described(replay: Report, facts: Report) -> Report:
    counts = {name: count for name, count in replay["counts"].items() if " " not in name}
    usage: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for name in replay["counts"].keys() - counts.keys():
        side, measure, model = name.split(" ", 2)
        usage[side, model][measure] = replay["counts"][name]
    replay["versions_before"] = {v: n["tasks"] for (s, v), n in usage.items() if s == "version"}
    usage = defaultdict(Counter, {name: n for name, n in usage.items() if name[0] != "version"})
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
    replay = await servers.store.control(agent_id).replay(replay_id) if agent_id in known else None
    if replay and "started_at" in replay:
        replay = _described(replay, known[agent_id])
        is_running = replay["state"] == "running"
        return replay | {
            "held_up": await _holds(servers, replay, known[agent_id]) if is_running else []
        }
    raise SteplineError(f"There is no replay {replay_id!r}. `stepline replays` lists them.")


async def _holds(servers: Servers, replay: Report, facts: Report) -> list[str]:
    agent_id, version = replay["id"].partition(".")[0], replay.get("for_version")
    await servers.store.bells.read()  # The clock says which workers are alive.
    running = {found["version"] for found in await overview.versions(servers, agent_id, facts)}
    if version and version not in running:
        return [no_worker_for(version, running)]
    shadows = await servers.store.control(agent_id).workers("shadows")
    is_apart = any(status["version"] == version for status in shadows.values())
    return [] if is_apart else await overview.holds(servers, agent_id)


def no_worker_for(version: str, running: Collection[str]) -> str:
    return (
        f"No worker runs version {version}, so this waits for one. Workers run: "
        f"{', '.join(sorted(running)) or 'none'}. `stepline run APP --only-shadow` starts one."
    )


async def tasks(servers: Servers, replay_id: str, start: int, count: int) -> list[Report]:
    """Those that it has run, as they stand now."""
    control = servers.store.control(replay_id.partition(".")[0])
    found = await control.replay_list("tasks", replay_id, start, count)
    now = await asyncio.gather(*(reports.summary(servers, task["task_id"]) for task in found))
    return [(own or {"status": "forgotten"}) | task for task, own in zip(found, now, strict=True)]


async def changes(servers: Servers, replay_id: str, start: int, count: int) -> list[Report]:
    control = servers.store.control(replay_id.partition(".")[0])
    vault, found = servers.store.vault, []
    for change in await control.replay_list("changes", replay_id, start, count):
        with contextlib.suppress(Erased):
            if label := change.pop("subject", ""):
                await vault.seal_of(label)
            found.append(exact_json.load_stored(await vault.open_message(exact_json.dumps(change))))
    return found


async def cancel(servers: Servers, replay_id: str, by: str) -> None:
    if (state := (await one(servers, replay_id))["state"]) != "running":
        raise SteplineError(f"The replay is already {state}.")
    await servers.store.control(replay_id.partition(".")[0]).cancel_replay(replay_id, by)
