"""Conversations and children on real Kafka and Redis."""

import json
import signal

import pytest

from stepline import SteplineError
from stepline.consumers.dispatch.executor import Executor
from tests.agents.relatives.programs import does, team
from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.waiting import until
from tests.support.world import calls, says

LONG = 3600


def waits_for(words):
    return lambda task: task["status"] == "waiting" and words in task["why"]


async def joined(stage):
    return {m["event_id"]: m["joined_task_id"] for m in await stage.messages("skipped")}


async def empty_redis(stage):
    await stage.redis.delete(*await stage.redis.keys(f"stepline:{{{stage.namespace}*"))


async def test_an_event_has_joined_before_its_offset_is_committed_and_is_known_after(stage):
    definition = team(debounce_seconds=LONG, debounce_max_events=4)
    await stage.run(definition)
    for name in "abc":
        await stage.publish(does(name), key="k")
        await stage.lag_is_zero()
        assert list(await joined(stage)) == list("abc"[1 : "abc".index(name) + 1])
    await stage.publish(does("b"), does("d"), does("b", ["sleep", 1]), key="k")
    outcome = await stage.outcome()
    assert (outcome["output"], outcome["joined_event_ids"]) == ([list("abcd")], list("bcd"))
    await stage.lag_is_zero()
    assert await joined(stage) == dict.fromkeys("bcd", outcome["task_id"])
    assert (await stage.task("c"))["joined_task_id"] == outcome["task_id"]
    assert [letter["cause"] for letter in await stage.messages("dead-letters")] == ["id_conflict"]
    assert await stage.client.tasks(status="queued") == []


async def test_a_running_task_finds_what_the_worker_has_only_fetched(stage, world):
    world.routes |= {"slow": lambda _: world.held({}), "reply": {"id": "r"}}
    tools = {
        "slow": read_tool(world, "slow", timeout_seconds=60),
        "reply": write_tool(world, "reply"),
    }
    actions = [["call", "slow", {}], ["call", "reply", {}], ["next", 0], ["next", 0], ["next", 0]]
    await stage.publish(does("a", *actions, catch=True), b"broken", does("b"), does("c"), key="k")
    await stage.run(team(tools, stop_stale_writes=True))
    await until(lambda: world.received)
    world.released.set()
    assert (await stage.outcome())["output"][2:] == ["stale", "b", "c", None]
    await stage.lag_is_zero()
    assert (list(await joined(stage)), world.at("reply")) == (["b", "c"], [])


async def test_a_newer_event_withdraws_a_request_and_a_rerun_keeps_the_grouping(stage, world):
    world.routes["reply"] = {"id": "r"}
    tools = {"reply": write_tool(world, "reply", approval="always"), "wait": {"next_event": {}}}
    replies = (calls(("reply", {"n": n})) for n in (1, 2))
    world.script(*replies, calls(("wait", {})), lambda r: says(json.dumps([r.event, r.results[2]])))
    definition = model_app(
        world, tools, event_id="/id", stop_stale_writes=True, debounce_seconds=LONG,
        debounce_max_events=2,
    )  # fmt: skip
    await stage.publish({"id": "a"}, {"id": "b"}, key="k")
    await stage.run(definition)
    (old,) = await stage.requests()
    await stage.publish({"id": "c"}, key="k")
    task = await stage.task("a", lambda t: [r["arguments"] for r in t["requests"]] == [{"n": 2}])
    with pytest.raises(SteplineError, match="no such open request"):
        await stage.client.approve(old["task_id"], by="late", request=old["id"])
    await stage.client.approve(old["task_id"], by="lead", request=task["requests"][0]["id"])
    await stage.task("a", waits_for("next event"))
    await stage.publish({"id": "d"}, key="k")
    first = await stage.outcome()
    await stage.lag_is_zero()
    shadow = await stage.replay(definition, "--mode", "shadow", "--from", "earliest")
    await stage.replay(definition, "--mode", "rerun", "--from", "earliest")
    again = (await stage.messages("outcomes", 2))[1]
    assert (again["output"], again["joined_event_ids"]) == (first["output"], list("bcd"))
    assert (shadow["replay"]["counts"], [r.json for r in world.at("reply")]) == (
        {"unchanged": 1},
        [{"n": 2}],
    )


@pytest.mark.parametrize("loses_redis", [False, True])
async def test_every_kind_of_wait_holds_no_slot_and_outlives_its_worker(stage, world, loses_redis):
    world.routes["pay"] = {"id": "p"}
    child = does("child", ["call", "pay", {}], ["signal", "go", LONG])
    definition = team({"pay": write_tool(world, "pay")}, max_in_flight=1)
    definition["tool_execution"]["send_within_seconds"] = 2
    events = {
        "talks": does("talks", ["next", LONG], ["next", LONG]),
        "hears": does("hears", ["signal", "paid", LONG], ["signal", "paid", LONG]),
        "leads": does("leads", ["delegate", "b", child]),
    }
    worker = await stage.spawn(definition)
    await stage.publish(*events.values(), key=lambda event: event["id"])
    await stage.publish(does("one"), key="talks")
    await stage.lag_is_zero()
    leads = await stage.task("leads", lambda t: "'go'" in str(t["children"]))
    worker.signal(signal.SIGKILL)
    hears = (await stage.task("hears"))["task_id"]
    await stage.client.signal(hears, "paid", {"n": 1}, by="the bank")
    if loses_redis:
        await empty_redis(stage)
    await stage.publish(does("one"), does("two"), key="talks")
    await stage.spawn(definition)
    await stage.task("hears", lambda t: "the bank" in str(t["journal"]))
    assert (await stage.cli("tasks", "signal", "hears", "paid", "--data", "2"))[0] == 0
    await stage.client.signal(leads["children"][0]["task_id"], "go")
    outputs = {name: o["output"][1:] for name, o in (await stage.outcomes(3)).items()}
    assert outputs == {
        "talks": ["one", "two"],
        "hears": [{"n": 1}, 2],
        "leads": [[["child"], {"id": "p"}, True]],
    }
    await stage.lag_is_zero()
    assert (len(world.received), list(await joined(stage))) == (1, ["one", "two"])


async def test_an_answer_that_came_in_time_counts_although_no_worker_ran(stage):
    worker = await stage.run(team())
    await stage.publish(does("a", ["next", 3]), key="k")
    await stage.lag_is_zero()
    await worker.stop()
    await stage.publish(does("answer"), key="k")
    store = stage.client._store
    where = await store.locate((await stage.task("a"))["task_id"])
    await until(lambda: store.now_ms() > where.wakes_at)
    await stage.run(team())
    assert (await stage.outcome())["output"] == [["a"], "answer"]


async def test_an_answer_that_came_too_late_gets_its_own_task_although_no_worker_ran(stage):
    worker = await stage.run(team())
    await stage.publish(does("a", ["next", 3]), key="k")
    await stage.lag_is_zero()
    await worker.stop()
    store = stage.client._store
    where = await store.locate((await stage.task("a"))["task_id"])
    await until(lambda: store.now_ms() > where.wakes_at + 100)
    await stage.publish(does("answer"), key="k")
    await stage.run(team())
    assert (await stage.outcomes(1))["a"]["output"] == [["a"], None]
    assert (await stage.outcomes(2))["answer"]["output"] == [["answer"]]


async def test_a_parent_finds_a_child_that_ended_before_redis_was_lost(stage, world):
    world.routes["pay"] = {"id": "p"}
    definition = team({"pay": write_tool(world, "pay")})
    definition["tool_execution"]["send_within_seconds"] = 2
    await stage.publish(does("e", ["delegate", "b", does("child", ["call", "pay", {}])]))
    parents = stage.command("run", stage.app_file(definition), "--agent", "a")
    await stage.lag_is_zero()
    await parents.terminate()
    assert any(b"child" in record.value for record in await stage.records("journals"))
    children = stage.command("run", stage.app_file(definition), "--agent", "b")
    await stage.outcomes(1, agent="b")
    await children.terminate()
    await empty_redis(stage)
    await stage.run(definition)
    assert ((await stage.outcome())["output"][1][1], len(world.received)) == ({"id": "p"}, 1)


async def test_costs_add_up_and_the_trace_and_the_links_hold(stage, world):
    world.script(says("Fine.", prompt_tokens=100))
    definition = team()
    definition["agents"]["b"] = model_app(world, topics=[])["agents"]["a"]
    await stage.publish(
        does("e", ["together", *(["delegate", "b", n] for n in range(30))]), key="k"
    )
    await stage.run(definition)
    parent, children = await stage.outcome(), list((await stage.outcomes(30, agent="b")).values())
    assert (parent["usage"]["input_tokens"], parent["output"][1]) == (3000, ["Fine."] * 30)
    links = {(child["parent_task_id"], child["trace_id"], child["key"]) for child in children}
    assert links == {(parent["task_id"], parent["trace_id"], "k")}
    await stage.task("e", status="completed")
    assert (await stage.client.costs())["total"]["input_tokens"] == 3000


async def test_cancelling_reaches_grandchildren_and_a_retry_or_rerun_writes_no_more(stage, world):
    world.routes["pay"] = {"id": "p"}
    definition = team({"pay": write_tool(world, "pay")})
    last = does("last", ["call", "pay", {}], ["signal", "go", LONG])
    await stage.publish(does("e", ["delegate", "b", does("child", ["delegate", "b", last])]))
    await stage.run(definition)
    await until(lambda: world.received)
    parent = (await stage.task("e"))["task_id"]
    await stage.client.cancel(parent, by="the lead")
    ended = await stage.outcomes(2, agent="b")
    assert [outcome["status"] for outcome in ended.values()] == ["cancelled"] * 2
    assert await stage.records("dead-letters", agent="b") == []
    await stage.task("e", status="cancelled")
    await stage.client.retry(parent, by="the lead")
    name = next(name for name in ended if name.startswith("b-"))
    await stage.client.signal((await stage.task(name, waits_for("'go'")))["task_id"], "go")
    await stage.task("e", status="completed")
    await stage.replay(definition, "--mode", "rerun", "--from", "earliest")
    retried, rerun = (await stage.messages("outcomes", 3))[1:]
    assert (
        retried["output"] == rerun["output"] == [["e"], [["child"], [["last"], {"id": "p"}, True]]]
    )
    assert (len(await stage.records("outcomes", agent="b")), len(world.received)) == (6, 1)


async def test_a_signal_that_cannot_be_taken_is_refused(stage):
    await stage.publish(does("e"))
    await stage.run(team())
    task_id = (await stage.task("e", status="completed"))["task_id"]
    for name, data, words in (
        ("go", None, "already completed"),
        ("a b", None, "letters, digits"),
        ("go", "x" * 300_000, "Send a reference"),
        ("go", object(), "must be JSON"),
    ):
        with pytest.raises(SteplineError, match=words):
            await stage.client.signal(task_id, name, data)


async def test_an_answer_is_not_lost_if_redis_is_emptied_as_it_is_about_to_join(stage, monkeypatch):
    bring = Executor._bring_to_its_taker

    async def after_a_loss(*arguments):
        monkeypatch.setattr(Executor, "_bring_to_its_taker", bring)
        await empty_redis(stage)
        return await bring(*arguments)

    async def handle(task):
        return await task.next_event(LONG)

    await stage.publish("question", key="k")
    await stage.run(app(handler=handle))
    await stage.lag_is_zero()
    monkeypatch.setattr(Executor, "_bring_to_its_taker", after_a_loss)
    await stage.publish("answer", key="k")
    assert [o["output"] for o in (await stage.outcomes(1, seconds=40)).values()] == ["answer"]
