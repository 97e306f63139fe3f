"""Offsets set back, dead letters, pauses, and history that has left Redis."""

import json

from aiokafka import AIOKafkaConsumer, TopicPartition

from tests.operators.replays.test_replay import ECHO, handled
from tests.support.apps import app, read_tool
from tests.support.handlers import echo, obey
from tests.support.waiting import until
from tests.support.world import in_turn, status


async def set_offsets_back(stage):
    async with AIOKafkaConsumer(
        bootstrap_servers=stage.kafka, group_id=f"{stage.namespace}.a", enable_auto_commit=False
    ) as tool:
        tool.assign([TopicPartition(stage.topic, 0)])
        await tool.commit({TopicPartition(stage.topic, 0): 0})
    assert await stage.committed() == {0: 0}


async def agent_where(stage, condition):
    async def matches():
        return next(filter(condition, await stage.client.agents()), None)

    return await until(matches)


async def test_an_offset_reset_within_the_window_repeats_nothing(stage):
    await stage.publish(b"bad")
    await (await handled(stage, ECHO, 5)).stop()
    await set_offsets_back(stage)
    await stage.run(ECHO)
    await stage.lag_is_zero()
    assert [len(await stage.records(kind)) for kind in ("outcomes", "dead-letters")] == [5, 1]


async def test_an_offset_reset_beyond_the_window_pauses_until_a_replay(stage):
    forgetful = app(handler="tests.support.handlers:echo", event_id="/id", deduplicate_seconds=0.01)
    await (await handled(stage, forgetful, 5)).stop()
    await set_offsets_back(stage)
    await stage.run(forgetful)
    await agent_where(stage, lambda agent: "stepline replay" in str(agent["held_up"]))
    assert await stage.committed() == {0: 0}
    await stage.replay(forgetful, "--mode", "recover", "--from", "earliest")
    await stage.lag_is_zero()
    assert len(await stage.records("outcomes")) == 5


async def test_dead_letters_are_grouped_and_redriven_once_to_their_own_agent(stage, world):
    world.routes["crm"] = in_turn(status(403), {})
    tools = {"crm": read_tool(world, "crm")}
    await stage.publish(
        {"id": "failed", "do": [["crm", {}]], "text": ""}, {"id": "x"}, {"id": "y"}, b"bad"
    )
    worker = await stage.run(
        app(tools, handler=obey, event_id="/id", event_schema={"required": ["text"]})
    )
    await stage.lag_is_zero()
    await worker.stop()
    groups = json.loads((await stage.cli("dead-letters", "--json"))[1])
    assert {g["cause"]: g["count"] for g in groups} == {
        "invalid_event": 2,
        "refused": 1,
        "not_json": 1,
    }
    one = groups[0]["letters"][0]["id"]
    assert "breaks event_schema" in (await stage.cli("dead-letters", "show", one))[1]

    await stage.run(app(tools, handler=obey, event_id="/id"))
    for arguments in ([one], [one], ["--all"], ["--all"]):
        done = json.loads((await stage.cli("dead-letters", "redrive", *arguments, "--json"))[1])
        for replay_id in done["replays"]:
            await stage.cli("replays", "show", replay_id, "--follow")
    ended = [(o["event_id"], o["status"]) for o in await stage.messages("outcomes", 4)]
    assert sorted(ended[1:]) == [(name, "completed") for name in ("failed", "x", "y")]
    assert [group["cause"] for group in await stage.client.dead_letters()] == ["not_json"]
    assert len(await stage.records(stage.topic)) == 4


async def test_a_pause_holds_on_every_worker_and_at_its_start(stage):
    first = await stage.run(app(handler=echo))
    await agent_where(stage, lambda agent: agent["workers"])
    await stage.cli("agents", "pause", "a", "--reason", "Bad deploy.", "--by", "ops")
    await first.stop()
    await stage.publish(1)
    second = await stage.spawn(ECHO | {"agents": {"a": ECHO["agents"]["a"] | {"event_id": []}}})
    await second.logs("paused")
    agent = await agent_where(stage, lambda agent: agent["workers"])
    assert (agent["held_up"], agent["lag"], agent["finished"]) == (
        ["ops paused it. Bad deploy."],
        1,
        0,
    )
    await stage.cli("agents", "resume", "a")
    assert (await stage.outcome())["output"] == 1


async def test_a_task_is_shown_audited_and_retried_from_kafka(stage, world):
    world.routes |= {"big": "x" * 1_500_000, "crm": in_turn(status(403), {})}
    tools = {name: read_tool(world, name) for name in world.routes}
    await stage.publish({"id": "e", "do": [["big", {}], ["crm", {}]]}, key="k")
    await stage.run(app(tools, handler=obey, event_id="/id", keep_journal_seconds=0.001))
    task = await stage.task("e", status="failed", step=None)
    assert not await stage.redis.keys(f"*{stage.namespace}*{task['task_id'][-32:]}")
    assert (task["key"], len(task["journal"][1]["value"]["data"])) == ("k", 1_500_000)
    assert [row["result"] for row in await stage.client.audit(task["task_id"])] == ["ok", "refused"]
    assert [found["task_id"] for found in await stage.client.search("k")] == [task["task_id"]]
    await stage.client.retry(task["task_id"], by="ops")
    await stage.task("e", status="completed")
    assert len(world.at("big")) == 1
