"""The checker finds each kind of violation in a record that is otherwise clean."""

import json
from collections import defaultdict

import pytest

from tests.soak import checker, conversations
from tests.soak.services import Arrival

CLEAN = (
    "read:a approval:a approved:a idempotent:a idempotent:a outcome:a outcome:a "
    "read:b noted:b plain:b idempotent:b outcome:b"
)


def judge(story):
    """A step is `WHAT:EVENT`, and then what it saw, if that differs from before."""
    ledger, deliveries = defaultdict(list), []
    for number, step in enumerate(story.split()):
        what, name, seen, *_ = f"{step}:".split(":")
        if what == "outcome":
            outcome = {"event_id": name, "status": "completed", "output": seen}
            deliveries.append(json.dumps(outcome))
        else:
            ledger[what, name].append(Arrival(number, name, {"seen": seen}))
    events = [{"id": name, "key": "k", "framework": name == "b"} for name in "ab"]
    return {
        kind: ids for kind, ids in checker.violations(events, ledger, deliveries).items() if ids
    }


@pytest.mark.parametrize(
    ("story", "found"),
    [
        (CLEAN, {}),
        (CLEAN.replace("outcome:b", ""), {"lost": ["b"]}),
        (CLEAN.replace("plain:b", ""), {"not_completed": ["b"]}),
        (CLEAN.replace("plain:b", "plain:b plain:b"), {"doubled": ["b"]}),
        (CLEAN.replace("approval:a approved:a", "approved:a approval:a"), {"unapproved": ["a"]}),
        (CLEAN.replace("idempotent:b", "idempotent:b:other"), {"repeated": ["b"]}),
        (CLEAN.replace("noted:b", ""), {"not_completed": ["b"]}),
        (CLEAN.replace("noted:b", "noted:b noted:b"), {"doubled": ["b"]}),
        (CLEAN.replace("noted:b", "noted:b:other"), {"repeated": ["b"]}),
        (f"{CLEAN} idempotent:a", {"disordered": ["b"]}),
        (f"outcome:b {CLEAN}", {"disordered": ["b"]}),
        (f"{CLEAN} outcome:a:other", {"two_outcomes": ["a"]}),
    ],
)
def test_the_checker(story, found):
    assert judge(story) == found


def test_an_event_is_late_only_by_the_time_for_which_it_was_free_to_run():
    events = [{"id": name, "key": name[0], "free_at": 100} for name in ("a1", "a2", "b1", "c1")]
    ended_at = {"a1": 150, "a2": 200, "b1": 170}
    assert checker.late(events, ended_at, 300, []) == (["b1", "c1"], 200)
    assert checker.late(events, ended_at, 300, [(90, 115)]) == (["c1"], 185)


def judge_a_conversation(change):
    def ending(agent, name, output, parent=None):
        about = {"agent": agent, "event_id": name, "task_id": name, "key": "k", "output": output}
        return about | {"status": "completed", "parent_task_id": parent}

    endings = {
        "parent": ending("talks", "m1", {"seen": ["m1", "m2"], "written": [1, 2]}),
        "joined": ending("talks", "m2", None) | {"status": "skipped", "cause": "joined"},
        "helper": ending("helper", "c1", 1, "m1"),
        "own": ending("talks", "c2", 2, "m1"),
        **{n: ending("clock", n, f"2026-01-01T00:00:{n}Z") for n in ("00", "05", "10")},
    }
    endings["joined"]["joined_task_id"] = "m1"
    write = Arrival(0, "", {"seen": endings["parent"]["output"]["seen"]})
    ledger = defaultdict(list, {("plain", n): [write] for n in ("m1", "m1/helper", "m1/talks")})
    change(endings, ledger)
    delivered = {"all": list(map(json.dumps, endings.values()))}
    found = conversations.violations([{"id": "m1"}, {"id": "m2"}], ledger, delivered)
    return [kind for kind, names in found.items() if names]


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda endings, _: None, []),
        (lambda endings, _: endings.pop("joined"), ["lost"]),
        (lambda endings, _: endings.pop("05"), ["lost"]),
        (lambda endings, _: endings.pop("helper"), ["unaccounted"]),
        (lambda endings, _: endings["joined"].update(joined_task_id="m0"), ["unaccounted"]),
        (lambda endings, _: endings["parent"]["output"]["seen"].reverse(), ["disordered"]),
        (lambda endings, _: endings.update(again=endings["own"] | {"output": 3}), ["two_outcomes"]),
        (lambda _, ledger: ledger["plain", "m1/talks"].append(None), ["doubled"]),
    ],
)
def test_the_checker_of_conversations(change, found):
    assert judge_a_conversation(change) == found
