"""Judges a soak by the tools' ledger and the outcome topic alone."""

import itertools
import json
import math
from collections import defaultdict

KINDS = ("lost", "not_completed", "doubled", "unapproved", "repeated", "disordered", "two_outcomes")

# From when an event is free to run, not counting the time for which its own services are down.
PROGRESS_SECONDS = 60


def late(events, ended_at, now, server_faults):
    """Each event has `free_at`: when it was published, or its service came back, if later."""
    found, key_free_at = [], {}
    for event in events:
        began, ended = (
            max(event["free_at"], key_free_at.get(event["key"], 0)),
            ended_at.get(event["id"], now),
        )
        excused = sum(max(min(stop, ended) - max(start, began), 0) for start, stop in server_faults)
        found.append((ended - began - excused, event["id"]))
        key_free_at[event["key"]] = ended
    return [name for seconds, name in found if seconds > PROGRESS_SECONDS], max(found)[0]


def violations(events, ledger, deliveries):
    """`deliveries` are the outcome topic's values, in each partition's order."""
    outcomes = defaultdict(list)
    for value in deliveries:
        outcomes[json.loads(value)["event_id"]].append(value)
    places = {event_id: place for place, event_id in enumerate(outcomes)}
    found = {name: [] for name in KINDS}
    by_key = defaultdict(list)
    for event in events:
        name = event["id"]
        once, resendable = (
            ledger["plain", name] + ledger["approved", name],
            ledger["idempotent", name],
        )
        notes = ledger["noted", name]
        if max(len(once), len(notes)) > 1 or len({arrival.key for arrival in resendable}) > 1:
            found["doubled"].append(name)
        approved_at = min((a.number for a in ledger["approval", name]), default=math.inf)
        if any(arrival.number < approved_at for arrival in ledger["approved", name]):
            found["unapproved"].append(name)
        if name not in places:
            found["lost"].append(name)
            continue
        outcome = json.loads(outcomes[name][0])
        if outcome["status"] != "completed" or not (
            once and resendable and (notes or not event["framework"])
        ):
            found["not_completed"].append(name)
            continue
        output, seen = outcome["output"], {arrival.body["seen"] for arrival in once + resendable}
        if seen != {output} or any(note.body["seen"] not in output.split(" ") for note in notes):
            found["repeated"].append(name)
        if len(set(outcomes[name])) > 1:
            found["two_outcomes"].append(name)
        ended = max(arrival.number for arrival in once + resendable)
        by_key[event["key"]].append((name, ledger["read", name][0].number, ended))
    for spans in by_key.values():
        for (earlier, _, ended), (later, began, _) in itertools.pairwise(spans):
            if began < ended or places[later] < places[earlier]:
                found["disordered"].append(later)
    return found
