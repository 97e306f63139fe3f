"""The soak's conversations, children and ticks, and the check that accounts for each."""

import itertools
import json
from collections import Counter, defaultdict
from datetime import datetime

from tests.soak.worker import TICK_SECONDS

TOPICS = ("talks.outcomes", "talks.skipped", "helper.outcomes", "clock.outcomes")
KINDS = ("lost", "not_completed", "doubled", "disordered", "two_outcomes", "unaccounted")


def messages(dice, first, count):
    """Neighbours share a key, so that some come in bursts and others as answers."""
    return [
        {"id": f"m{n}", "key": f"t{(n + dice.randrange(6)) // 6}", "signalled": dice.random() < 0.3}
        for n in range(first, first + count)
    ]


def violations(sent, ledger, delivered):
    """`delivered` has the values of each of TOPICS, in each partition's order."""
    found = {kind: [] for kind in KINDS}
    endings = {}
    for value in itertools.chain(*delivered.values()):
        ending = json.loads(value)
        if endings.setdefault((ending["agent"], ending["event_id"]), ending) != ending:
            found["two_outcomes"].append(ending["event_id"])
        if ending["status"] != "completed" and ending["cause"] != "joined":
            found["not_completed"].append(ending["event_id"])
    done = [ending for ending in endings.values() if ending["status"] == "completed"]
    parents = [e for e in done if e["agent"] == "talks" and not e["parent_task_id"]]
    _check_messages(sent, parents, endings, found)
    _check_children(parents, [e for e in done if e["parent_task_id"]], ledger, found)
    ticks = [datetime.fromisoformat(e["output"]).timestamp() for e in done if e["agent"] == "clock"]
    found["lost"] += [
        f"tick after {a}" for a, b in itertools.pairwise(ticks) if b - a != TICK_SECONDS
    ]
    return found


def _check_messages(sent, parents, endings, found):
    takers, order = defaultdict(list), defaultdict(list)
    for parent in parents:
        order[parent["key"]] += parent["output"]["seen"]
        for name in parent["output"]["seen"]:
            takers[name].append(parent["task_id"])
    for message in sent:
        name, ending = message["id"], endings.get(("talks", message["id"]))
        if not (takers[name] and ending):
            found["lost"].append(name)
        elif takers[name] != [ending.get("joined_task_id") or ending["task_id"]]:
            found["unaccounted"].append(name)
    for key, names in order.items():
        if names != sorted(names, key=lambda name: int(name[1:])):
            found["disordered"].append(key)


def _check_children(parents, children, ledger, found):
    outputs = {(child["parent_task_id"], child["agent"]): child["output"] for child in children}
    counts = Counter(child["parent_task_id"] for child in children)
    for parent in parents:
        name, agents = parent["event_id"], ("helper", "talks")
        reported = [outputs.get((parent["task_id"], agent)) for agent in agents]
        if (counts.pop(parent["task_id"], 0), reported) != (2, parent["output"]["written"]):
            found["unaccounted"].append(f"the children of {name}")
        if [arrival.body["seen"] for arrival in ledger["plain", name][:1]] != [
            parent["output"]["seen"]
        ]:
            found["unaccounted"].append(f"the write of {name}")
        for write in (name, *(f"{name}/{agent}" for agent in agents)):
            if (count := len(ledger["plain", write])) != 1:
                found["doubled" if count else "lost"].append(write)
    found["unaccounted"] += [f"a child of {task_id}" for task_id in counts]
