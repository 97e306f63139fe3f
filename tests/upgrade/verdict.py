"""Judges an upgrade by the ledger and the outcome topics alone."""

import json
from collections import Counter, defaultdict

from tests.soak import checker

# The old release ends these on purpose. Each failed one then has a second generation.
_ENDED_EARLY = ("cancelled", "failed")
_WRITES = ("plain", "approved", "idempotent")
# A job is polled, a broken tool is called again by a retry, and a person may decide twice.
_MAY_REPEAT = ("status", "broken", "approval")


def of(services, delivered, killed, resumed_at):
    events, ledger = services.events, services.ledger
    early, final, outputs = defaultdict(set), [], {}
    for value in delivered:
        outcome = json.loads(value)
        name = outcome["event_id"]
        if events[name]["state"] in _ENDED_EARLY and outcome["generation"] == 1:
            early[name].add(value)
        else:
            final.append(value)
            outputs[name] = outcome["output"]
    going_on = [e | {"framework": False} for e in events.values() if e["state"] != "cancelled"]
    found = checker.violations(going_on, ledger, final)
    found |= {"wrong_memory": [], "ran_though_stopped": [], "not_taken_over": []}

    for (tool, name), arrivals in ledger.items():
        if tool in ("job", "callback") and len(arrivals) > 1:
            found["doubled"].append(name)
        # Only a call that was in flight when its worker was killed may be made again.
        if len(arrivals) > 1 and tool not in _MAY_REPEAT:
            was_killed = all(arrival.worker in killed for arrival in arrivals[:-1])
            if not was_killed or _had_gone_on(ledger, tool, name):
                found["repeated"].append(name)

    earlier, crossed = Counter(), Counter()
    for name, event in events.items():
        state, reads = event["state"], ledger["read", name]
        if state in _ENDED_EARLY:
            statuses = [json.loads(value)["status"] for value in early[name]]
            found["two_outcomes" if statuses[1:] else "lost"] += [name] * (statuses != [state])
        has_gone_on = name in outputs or any(ledger[tool, name] for tool in _WRITES)
        was_early = any(arrival.number < resumed_at for arrival in ledger["turn0", name])
        if (state == "cancelled" and has_gone_on) or (state == "paused" and was_early):
            found["ran_though_stopped"].append(name)
        if event["agent"] == "handler" and outputs.get(name):
            count = int(outputs[name].split()[-1])
            found["wrong_memory"] += [name] * (count != earlier[event["key"]])
        earlier[event["key"]] += 1
        if reads and (endings := ledger["idempotent", name]):
            had_not_begun = state in ("queued", "paused", "after_memory")
            began_old = had_not_begun or reads[0].release == "old"
            crossed[state or "flowing"] += began_old and endings[-1].release == "new"
    must_cross = {event["state"] for event in events.values()} - {"", "cancelled", "with_memory"}
    found["not_taken_over"] = [state for state in (*must_cross, "flowing") if not crossed[state]]

    releases = {(arrival.worker[:3], arrival.release) for arrival in services.endings}
    assert releases == {("old", "old"), ("new", "new")}, f"The wrong code ran: {releases}"
    return {
        "ended_by": Counter(arrival.release for arrival in services.endings),
        "left_by_old_and_ended_by_new": +crossed,
        "violations": found,
    }


def _had_gone_on(ledger, tool, name):
    """Whether the task had gone on to another call before this one was made again."""
    numbers = [arrival.number for arrival in ledger.get((tool, name), ())]
    others = {"read", *_WRITES, *(f"turn{number}" for number in range(4))} - {tool}
    return any(
        numbers[0] < arrival.number < numbers[-1]
        for other in others
        for arrival in ledger.get((other, name), ())
    )
