"""Judges a run by comparing what the services received with the journals and the outcomes."""

import json
from collections import Counter
from dataclasses import dataclass

from stepline.state.journal.entries import STEP_KINDS
from stepline.state.store import UNFINISHED

ENDPOINTS = {"chat": "chat/completions", "responses": "responses"}


@dataclass
class Evidence:
    api: str
    event_ids: list
    # The outcome topic's values.
    deliveries: list
    # The services of the killed worker and of its successor.
    first: object
    second: object
    # Tasks by ticket, just after the kill and at the end.
    at_kill: dict
    at_end: dict


def checks(run):
    """For each claim, whether it holds and the figures behind it."""
    return {
        "every ticket has exactly one outcome": _one_outcome(run),
        f"the model was asked through the {run.api} API": _right_api(run),
        "the model's tool calls reached the APIs": _tools_called(run),
        "the kill hit a task in mid-conversation": _kill_hit(run),
        "no finished step ran again": _nothing_repeated(run),
        "no write was doubled": _nothing_doubled(run),
    }


def statuses(run):
    outcomes = map(json.loads, set(run.deliveries))
    return listed(Counter(" ".join(filter(None, [o["status"], o.get("cause")])) for o in outcomes))


def listed(counts):
    return ", ".join(f"{name} {count}" for name, count in counts.items()) or "none"


def steps(journal):
    return [entry for entry in journal if entry["kind"] in STEP_KINDS]


def tools_sent(journal):
    """How many finished calls of each tool needed a request."""
    results = (entry["value"] for entry in journal if entry["kind"] == "tool")
    return Counter(r["tool"] for r in results if not (r.get("cached") or r.get("done_by")))


def _one_outcome(run):
    # An outcome may be delivered again, but only with the same bytes.
    counts = Counter(json.loads(value)["event_id"] for value in set(run.deliveries))
    figures = f"{len(run.event_ids)} tickets, {counts.total()} outcomes"
    return counts == Counter(run.event_ids), figures


def _right_api(run):
    used = run.first.endpoints | run.second.endpoints
    replies = run.first.model_replies + run.second.model_replies
    return used == {ENDPOINTS[run.api]}, f"{replies} replies from {', '.join(used) or 'nowhere'}"


def _tools_called(run):
    arrived = run.first.calls + run.second.calls
    return bool(arrived), listed(arrived)


def _kill_hit(run):
    if not (ticket := run.first.held):
        return False, "no conversation went on after a write, so there was no kill"
    task = run.at_kill[ticket]
    done = steps(task["journal"])
    holds = bool(done) and task["status"] in UNFINISHED
    tools = listed(tools_sent(done))
    return holds, f"{ticket} was {task['status']} with {len(done)} steps journaled ({tools})"


def _nothing_repeated(run):
    """The second worker may send only what it journals as new steps."""
    kept, new, faults = 0, [], []
    for ticket, task in run.at_end.items():
        before = steps(run.at_kill[ticket]["journal"]) if ticket in run.at_kill else []
        after = steps(task["journal"])
        if after[: len(before)] != before:
            faults.append(f"{ticket} lost or changed a step")
        paths = Counter(entry["path"] for entry in after)
        faults += [f"{ticket} has {path} {n} times" for path, n in paths.items() if n > 1]
        kept += len(before)
        new += after[len(before) :]
    # A reply that was cut off is journaled as a failure, but counts as a model call too.
    turns = sum((entry["usage"] or {}).get("model_calls", 0) for entry in new)
    needed = tools_sent(new) + Counter(model=turns)
    received = run.second.calls + Counter(model=run.second.model_replies)
    if surplus := received - needed:
        faults.append(f"requests without a new step: {listed(surplus)}")
    figures = f"{kept} steps kept, then {received.total()} requests for {needed.total()} new steps"
    return not faults, "; ".join([figures, *faults])


def _nothing_doubled(run):
    """The model may ask for a second note or mail, but an order is refunded only once."""
    arrived, asked_for = run.first.writes + run.second.writes, Counter()
    for ticket, task in run.at_end.items():
        by_path = {entry["path"]: entry for entry in task["journal"] if entry["kind"] == "tool"}
        for tool, count in tools_sent(by_path.values()).items():
            asked_for[ticket, tool] = 1 if tool == "refund" else count
    doubled = [f"{ticket} has an extra {tool}" for ticket, tool in arrived - asked_for]
    # Without any write, nothing has been shown.
    return bool(arrived) and not doubled, "; ".join([f"{arrived.total()} writes", *doubled])
