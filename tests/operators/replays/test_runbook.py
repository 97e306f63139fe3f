"""Each recipe's own commands, on the incident that it is for."""

import re
import shlex

import pytest

from tests.manual.pages import text_of
from tests.support.apps import model_app, read_tool, write_tool
from tests.support.waiting import until
from tests.support.world import calls, says, status

RECIPES = dict(
    re.findall(
        r"## ([^\n]*)\n(?:(?!\n## ).)*?```sh\n(.*?)```", text_of("recover-from-an-incident"), re.S
    )
)


@pytest.fixture
def desk(world):
    world.routes |= {"crm": {"n": 1}, "mail": {"id": "m"}}
    world.script(
        calls(("crm", {})),
        calls(("mail", {})),
        lambda r: says(r.json["messages"][0]["content"][:4]),
    )

    def define(field="/n", **agent):
        tools = {
            "crm": read_tool(world, "crm", contract={"fields": {"n": field}}),
            "mail": write_tool(world, "mail"),
        }
        return model_app(
            world, tools, event_id="/id", execution={"send_within_seconds": 2}, **agent
        )

    return define


async def follow(stage, title, deploy=None, **words):
    """Returns all that the commands printed. A comment is where `deploy` happens."""
    printed = ""
    for line in RECIPES[title].splitlines():
        if line.startswith("#"):
            await deploy()
        else:
            code, output, errors = await stage.cli(
                *(words.get(word, word) for word in shlex.split(line)[1:])
            )
            assert code == 0, errors
            printed += output
    return printed


async def redeploy(stage, worker, definition):
    await worker.stop()
    await stage.run(definition)


async def test_a_crash(stage, world, desk):
    world.routes["mail"] = lambda _: world.held({})
    await stage.publish({"id": "e"})
    worker = await stage.spawn(desk())
    await until(lambda: world.at("mail"))
    worker.stop(0)
    await stage.run(desk())
    (request,) = await stage.requests()
    await follow(stage, "A worker crashed", TASK_ID=request["task_id"], RESULT='{"id": "m"}')
    assert ((await stage.outcome())["status"], len(world.at("mail"))) == ("completed", 1)


async def test_a_poison_event(stage, desk):
    await stage.publish({"id": "e"})
    worker = await stage.run(desk(filter="event.kind == 1"))
    await stage.lag_is_zero()
    await redeploy(stage, worker, desk())
    await follow(stage, "An event cannot be handled", CAUSE="filter_error")
    assert (await stage.outcome())["status"] == "completed"


async def test_a_bad_deploy(stage, world, desk):
    await stage.publish({"id": "e"})
    worker = await stage.run(desk(instructions="Bad."))
    await stage.lag_is_zero()
    await follow(
        stage,
        "A bad deploy",
        lambda: redeploy(stage, worker, desk()),
        AGENT="a",
        APP=stage.app_file(desk()),
    )
    assert [outcome["output"] for outcome in await stage.messages("outcomes")] == ["Bad.", "Help"]
    assert len(world.at("mail")) == 1


async def test_a_provider_outage(stage, world, desk):
    usual, world.routes["model"] = world.routes["model"], status(503)
    await stage.publish({"id": "e"})
    await stage.run(desk())

    async def is_explained():
        return "openai:test is unavailable" in await follow(stage, "The model's provider is down")

    await until(is_explained)
    world.routes["model"] = usual
    assert (await stage.outcome())["status"] == "completed"


async def test_an_upstream_change(stage, world, desk):
    await stage.publish({"id": "e"})
    worker = await stage.run(desk("/before"))
    await stage.lag_is_zero()
    assert "/before" in await follow(
        stage, "An upstream API changed", lambda: redeploy(stage, worker, desk()), TOOL="crm"
    )
    assert ((await stage.messages("outcomes", 2))[1]["status"], len(world.at("mail"))) == (
        "completed",
        1,
    )


async def test_a_lost_redis(stage, world, desk):
    await stage.publish({"id": "e"})
    await stage.run(desk())
    await stage.lag_is_zero()
    await stage.redis.delete(*await stage.redis.keys(f"stepline:{{{stage.namespace}*"))
    await stage.publish({"id": "e"}, {"id": "next"})
    await follow(stage, "Redis is lost", APP=stage.app_file(desk()))
    await stage.lag_is_zero()
    assert (len(await stage.records("outcomes")), len(world.at("mail"))) == (2, 2)
