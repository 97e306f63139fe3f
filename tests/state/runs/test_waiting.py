import pytest

from stepline.schemas.errors import Suspended
from stepline.state.journal.entries import FailedAttempt
from stepline.state.runs.waiting import Wait


async def test_a_deadline_is_fixed_when_it_is_first_reached(bench):
    async def sleep():
        waiting = bench.run.waiting
        await waiting.sleep_until(await waiting.deadline("nap/timer", 5), "sleeping")

    for bench.now in (1000, 5999):
        with pytest.raises(Suspended):
            await bench.execute(lambda: bench.step("nap", sleep))
        assert bench.run.waiting.parked == [Wait("sleeping", 6000)]
    bench.now = 6000
    await bench.execute(lambda: bench.step("nap", sleep))
    assert bench.worked == ["nap"]


@pytest.mark.parametrize(("signal", "expected"), [(b'"yes"', "yes"), (None, None)])
async def test_the_first_of_a_signal_and_its_expiry_stands(bench, signal, expected):
    async def receive():
        return (await bench.run.waiting.receive("ask/q", Wait("asking", 2000))).value

    with pytest.raises(Suspended):
        await bench.execute(lambda: bench.step("ask", receive))
    if signal:
        await bench.signal("task", "ask/q", signal)
    bench.now = 2000
    assert await bench.execute(lambda: bench.step("ask", receive)) == expected
    assert await bench.signal("task", "ask/q", b'"late"') == (signal or b"null")


async def test_a_long_back_off_parks_and_a_short_one_does_not(bench):
    def backing_off(path, ms):
        attempt = FailedAttempt(reason="down", retry_at=bench.now + ms)
        return lambda: bench.step(path, lambda: bench.run.waiting.back_off(attempt))

    with pytest.raises(Suspended):
        await bench.execute(backing_off("long", 31_000))
    await bench.execute(backing_off("short", 1))
    assert bench.worked == ["short"]
