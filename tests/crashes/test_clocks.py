"""A worker's clock is ten minutes off. Every deadline goes by Redis's."""

import signal

import pytest

from stepline.schemas.support import clock
from tests.support.apps import app, read_tool, write_tool
from tests.support.waiting import until
from tests.support.world import status

OBEY = "tests.support.handlers:obey"


def off_by(minutes):
    return {"holding": True, "DAYS_AHEAD": str(minutes / 1440)}


@pytest.mark.parametrize("minutes", [10, -10])
async def test_a_sleep_takes_its_time_on_whichever_worker_it_ends(stage, minutes):
    definition = app(handler=OBEY, event_id="/id")
    await stage.publish({"id": "e", "do": [4]})
    worker = await stage.spawn(definition, **off_by(minutes))
    await worker.logs("waiting")
    assert (await worker.logs("clock skew"))[0]["seconds"] == pytest.approx(60 * minutes, abs=1)
    await until(lambda: reports_skew(stage))
    await worker.terminate()
    await stage.spawn(definition, **off_by(-minutes))
    task = await stage.task("e", status="completed")
    times = [clock.from_text(entry["at"]) for entry in task["journal"]]
    assert (times == sorted(times), times[-1] - times[0] >= 4000) == (True, True)
    assert abs(times[-1] - clock.now_ms()) < 60_000


async def reports_skew(stage):
    return "s off Redis's" in (await stage.cli("agents"))[1]


async def test_a_clock_that_is_ahead_does_not_settle_a_write_early(stage, world):
    """The server applies the write late. Until it has settled, a lookup's "no" proves nothing."""
    world.routes["mail"] = lambda _: world.held({"id": "m"})
    world.routes["sent"] = lambda request: (
        {"id": "m"} if request.at > world.at("mail")[0].at + 12 else status(404)
    )
    tools = {
        "mail": write_tool(world, "mail", lookup={"tool": "sent", "absent_status": 404}),
        "sent": read_tool(world, "sent", contract={"fields": {"id": "/id"}}),
    }
    definition = app(tools, {"settle_seconds": 8}, handler=OBEY, event_id="/id")
    await stage.publish({"id": "e", "do": [["mail", {}]]})
    worker = await stage.spawn(definition)
    await until(lambda: world.at("mail"))
    worker.signal(signal.SIGKILL)
    worker = await stage.spawn(definition)
    await stage.task("e", status="waiting")
    await worker.terminate()
    await stage.client._store.signal((await stage.task("e"))["task_id"], "wake up", b"null")
    await stage.spawn(definition, **off_by(10))
    assert (await stage.outcome())["status"] == "completed"
    assert len(world.at("mail")) == 1
