import asyncio
import contextlib

import pytest

from stepline.schemas.errors import Suspended
from stepline.state.runs.waiting import Wait


def parking(bench, path):
    return bench.step(path, lambda: bench.run.waiting.park(Wait(path)))


async def test_a_run_is_not_idle_while_a_sibling_of_a_parked_step_works(bench):
    async def work():
        await bench.step("slow", lambda: asyncio.sleep(0.05))
        await bench.step("next")

    async def code():
        await asyncio.gather(parking(bench, "wait"), work())

    with pytest.raises(Suspended):
        await bench.execute(code)
    assert bench.worked == ["slow", "next"]


async def test_a_handover_lets_the_step_in_flight_end_and_begins_no_other(bench):
    async def hand_over():
        bench.run.activity.handing_over = True

    async def code():
        await bench.step("in flight", hand_over)
        await bench.step("next")

    with pytest.raises(Suspended):
        await bench.execute(code)
    assert bench.worked == ["in flight"]


async def test_code_that_swallows_its_cancellation_does_no_more_work(bench):
    ended = asyncio.Event()

    async def code():
        for step in (parking(bench, "wait"), bench.step("next")):
            with contextlib.suppress(asyncio.CancelledError):
                await step
        ended.set()

    with pytest.raises(Suspended):
        await bench.execute(code)
    await ended.wait()
    assert bench.worked == []
