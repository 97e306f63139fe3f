"""What an agent makes of a key's earlier and later events."""

import json
import time

from stepline import App
from stepline.testing import simulate_async
from tests.support.apps import app, model_app, write_tool
from tests.support.handlers import echo, obey
from tests.support.world import says


async def test_only_the_latest_event_of_a_key_is_handled_and_each_skip_is_traceable(stage):
    ticks = [{"id": f"{key}{n}", "key": key} for n in range(50) for key in "AB"]
    await stage.publish(*ticks, key=lambda tick: tick["key"])
    # None of these would get a task, so none supersedes A49.
    await stage.publish(b"not JSON", ticks[0], {"id": "filtered", "key": "-"}, key="A")
    await stage.run(app(handler=echo, event_id="/id", latest_only=True, filter='event.key != "-"'))
    await stage.lag_is_zero()
    assert set(await stage.outcomes()) == {"A49", "B49"}
    assert {skip["cause"] for skip in await stage.messages("skipped", 98)} == {"superseded"}
    assert "later event" in (await stage.task("A7", status="skipped"))["why"]


async def test_events_queued_in_redis_are_conflated_too(stage, world):
    await stage.run(
        app(
            {"t": write_tool(world, "t", approval="always")},
            handler=obey,
            event_id="/id",
            latest_only=True,
        )
    )
    await stage.publish({"id": 0, "do": [["t", {}]], "catch": True}, key="A")
    (request,) = await stage.requests()
    await stage.publish(*({"id": n} for n in range(1, 6)), key="A")
    await stage.lag_is_zero()
    await stage.client.reject(request["task_id"], by="lead", reason="")
    assert list(await stage.outcomes(2)) == ["0", "5"]


async def test_an_old_event_is_skipped(stage):
    await stage.publish({"id": "old"}, timestamp_ms=int(time.time() - 120) * 1000)
    await stage.publish({"id": "new"})
    await stage.run(app(handler=echo, event_id="/id", max_age_seconds=60))
    (skip,) = await stage.messages("skipped", 1)
    assert (skip["event_id"], skip["cause"], list(await stage.outcomes(1))) == (
        "old",
        "too_old",
        ["new"],
    )


async def test_the_model_sees_a_tickets_last_messages(stage, world):
    world.script(lambda request: says(f"Answer {request.event}"))
    memory = {
        "initial": {"said": []},
        "after_task": {"said": "memory.said + [output]"},
        "keep_last": 2,
    }
    await stage.publish(1, 2, 3, 4, key="ticket")
    await stage.publish(5, key="other")
    await stage.publish(6)
    await stage.run(model_app(world, memory=memory))
    await stage.outcomes(5)
    seen = {r.event: json.loads(r.json["messages"][1]["content"])["memory"] for r in world.received}
    assert (seen[4], seen[5]) == ({"said": ["Answer 2", "Answer 3"]}, {"said": []})
    assert (await stage.messages("dead-letters", 1))[0]["cause"] == "no_key"


async def count(task):
    await task.remember(total=task.memory["total"] + task.event)
    await task.remember(total=task.memory["total"] * 2)
    return task.memory["total"]


async def test_a_handlers_memory_is_written_once_though_each_step_crashes():
    definition = App.model_validate(app(handler=count, memory={}))
    result = await simulate_async(
        definition, 1, key="k", memory={"total": 10}, crash_after=range(9)
    )
    assert (result.output, result.memory, result.crashes) == (22, {"total": 22}, 3)


async def test_one_agents_outcomes_are_anothers_events_in_the_same_trace(stage):
    definition = app(handler=echo)
    await stage.publish("hello", key="k", headers=[("stepline-tenant", b"shop")])
    await stage.run(definition)
    first = await stage.outcome()
    (record,) = await stage.records("outcomes")
    await stage.producer.send_and_wait(
        record.topic, record.value, record.key, headers=list(record.headers)
    )
    stage.topic = record.topic
    await stage.run(definition | {"agents": {"b": definition["agents"]["a"]}})
    (second,) = (await stage.outcomes(1, agent="b")).values()
    assert (second["output"], second["trace_id"], second["tenant"]) == (
        first,
        first["trace_id"],
        "shop",
    )
    assert second["event_id"] == f"{first['task_id']}:1"
