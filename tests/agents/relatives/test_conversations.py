"""Bursts, next events, stale writes and signals in the simulator, with a crash after each step."""

from datetime import timedelta

import pytest

from stepline import App
from stepline.testing import simulate_async
from tests.agents.relatives.programs import does, team
from tests.support.apps import converse, write_tool
from tests.support.world import calls, says


async def at_every_crash_point(definition, event, **how):
    """The result, which is the same wherever the worker dies."""
    app = App.model_validate(definition)

    def told(result):
        others = (*result.later, *result.children)
        return result.status, result.output, result.memory, list(map(told, others))

    calm = await simulate_async(app, event, **{"key": "k"} | how)
    for crash_after in (*range(1, len(calm.steps) + 4), range(100)):
        shaken = await simulate_async(app, event, crash_after=crash_after, **{"key": "k"} | how)
        assert told(shaken) == told(calm), crash_after
    assert shaken.crashes >= len(calm.steps) > 0
    return calm


def later(*times):
    return [(after, {"id": f"at {after}"}) for after in times]


def fates(result):
    return [own.cause or own.output[0] for own in result.later]


@pytest.mark.parametrize(
    ("bounds", "times", "burst", "rest"),
    [
        ({}, (1, 5, 9, 15, 16), 4, [["at 15", "at 16"], "joined"]),
        ({"debounce_max_seconds": 7}, (3, 6, 9), 3, [["at 9"]]),
        ({"debounce_max_events": 2}, (0, 1, 2), 2, [["at 1", "at 2"], "joined"]),
        ({}, range(4, 56, 4), 13, [["at 52"]]),
    ],
)
async def test_a_burst_ends_with_quiet_or_at_a_bound(bounds, times, burst, rest):
    definition = team(debounce_seconds=5, **bounds)
    result = await at_every_crash_point(definition, does("first"), events=later(*times))
    assert result.output == [["first", *(f"at {at}" for at in times[: burst - 1])]]
    assert fates(result) == ["joined"] * (burst - 1) + rest


@pytest.mark.parametrize("after", [0, 5, 14.5, 15.5, 60])
async def test_an_event_and_a_timeout_race_and_the_event_ends_in_one_place(after):
    event = does("first", ["sleep", 5], ["next", 10], ["sleep", 1])
    result = await at_every_crash_point(team(), event, events=later(after))
    is_in_time, name = after < 15, f"at {after}"
    assert result.output[2] == (name if is_in_time else None)
    assert fates(result) == ["joined" if is_in_time else [name]]


async def test_concurrent_waits_get_an_event_each_and_the_memory_counts_all():
    memory = {
        "initial": {"n": 0},
        "each_event": {"n": "memory.n + 1", "last": "event.id"},
        "after_task": {"ids": "events.map(e, e.id)"},
    }
    event = does("first", ["together", ["next", 60], ["next", 60]], ["remember", {"x": 1}])
    definition = team(memory=memory, debounce_seconds=2)
    result = await at_every_crash_point(definition, event, events=later(1, 10, 20))
    assert result.output[:2] == [["first", "at 1"], ["at 10", "at 20"]]
    ids = ["first", "at 1", "at 10", "at 20"]
    assert result.memory == {"n": 4, "last": "at 20", "x": 1, "ids": ids}


async def test_another_users_event_never_joins_and_is_not_overtaken():
    definition = team(identity={"user": "event.user"}, debounce_seconds=5)
    events = [(1, does("other", user="b")), (2, does("own", user="a"))]
    first = does("first", ["next", None], user="a")
    result = await at_every_crash_point(definition, first, events=events)
    assert (result.output, fates(result)) == ([["first"], None], [["other"], ["own"]])


async def test_an_event_without_a_key_has_no_burst_and_no_next_event():
    app = App.model_validate(team(debounce_seconds=5))
    result = await simulate_async(app, does("e", ["next", 1]), events=later(1))
    assert (result.cause, fates(result)) == ("no_key", [["at 1"]])


async def test_signals_are_taken_in_order_whether_they_come_early_or_not():
    waits = [["signal", "paid", 10]] * 4
    event = does("e", ["sleep", 5], *waits, ["signal", "other", None])
    signals = [
        (1, "paid", 0),
        (2, "other"),
        (6, "paid", {"n": 2}),
        (timedelta(seconds=20), "paid", 3),
    ]
    result = await at_every_crash_point(team(), event, signals=signals)
    assert result.output[2:] == [0, {"n": 2}, None, 3, True]


async def test_a_simulation_goes_on_with_an_event_from_where_it_stopped():
    app = App.model_validate(team())
    waiting = await simulate_async(app, does("e", ["next", 60]), key="k", stop_at_wait=True)
    assert waiting.reason == "waiting for the next event of its key"
    result = await simulate_async(app, journal=waiting.journal, events=later(30))
    assert result.output[1] == "at 30"


async def test_a_newer_event_stops_only_the_named_writes(world):
    world.routes |= {"reply": {"id": "r"}, "note": {"id": "n"}}
    tools = {name: write_tool(world, name) for name in ("reply", "note")}
    actions = [["call", "note", {}], ["call", "reply", {}], ["next", 0], ["call", "reply", {}]]
    result = await at_every_crash_point(
        team(tools, stop_stale_writes=["reply"]), does("e", *actions, catch=True), events=later(0)
    )
    assert result.output[1:] == [{"id": "n"}, "stale", "at 0", {"id": "r"}]
    assert len(world.at("reply")) == len(world.at("note"))


async def test_the_model_sees_a_burst_asks_and_reconsiders_a_reply_that_awaits_approval(world):
    world.routes["reply"] = {"id": "r"}
    tools = {
        "reply": write_tool(world, "reply", approval={"unless": "size(events) != 3"}),
        "wait": {"next_event": {"timeout_seconds": 100}},
    }
    ask, wait, answer = calls(("reply", {"n": 1})), calls(("wait", {})), calls(("reply", {"n": 2}))
    world.script(ask, wait, answer, answer, wait, says("Bye."))
    how = {"key": "k", "events": later(1, 50, 70), "crash_after": range(100)}
    result = await converse(
        world, tools, {"id": "first"}, how=how, debounce_seconds=5, stop_stale_writes=True,
        max_tool_calls=2,
    )  # fmt: skip
    assert (result.output, [r.json["n"] for r in world.at("reply")]) == ("Bye.", [1, 2])
    assert [r["joined_events"] for r in result.requests] == [[{"id": "at 1"}, {"id": "at 50"}]]
    last = world.at("model")[-1]
    assert last.event == [{"id": "first"}, {"id": "at 1"}]
    assert [(r.get("cause"), r["data"]) for r in last.results] == [
        (None, {"id": "r"}),
        (None, {"event": {"id": "at 50"}}),
        ("stale", [{"id": "at 70"}]),
        (None, {"id": "r"}),
        (None, {"event": None}),
    ]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"debounce_max_events": 3}, "applies only with 'debounce_seconds'"),
        ({"debounce_seconds": 1, "latest_only": True}, "neither 'latest_only'"),
        ({"stop_stale_writes": ["replay"]}, "names 'replay'"),
        ({"stop_stale_writes": True, "hold_key_while_waiting": False}, "needs hold_key"),
        ({"schedule": "daily"}, "takes minute, hour"),
        ({"schedule": "0 8 * * *", "timezone": "Oslo"}, "such as Europe/Oslo"),
        ({"tools": {"t": {"delegate": "c"}}}, "delegates to 'c'"),
        ({"tools": {"t": {"delegate": "b"}}}, "use task.delegate"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, words):
    with pytest.raises(ValueError, match=words):
        App.model_validate(team(**keys))
