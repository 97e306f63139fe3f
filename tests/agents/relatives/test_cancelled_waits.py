"""A wait that loses a race takes nothing."""

import asyncio

import pytest

from stepline import App
from stepline.testing import simulate_async
from tests.support.apps import app
from tests.support.waiting import until


async def first_of(*waits):
    racing = list(map(asyncio.ensure_future, waits))
    done, pending = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
    for loser in pending:
        loser.cancel()
    return [own.result() for own in racing if own in done]


def simulated(handle, crash_after):
    later = {"events": [(1, "event"), (2, "another")], "signals": [(3, "paid", "signal")]}
    definition = App.model_validate(app(handler=handle))
    return simulate_async(definition, "first", key="k", crash_after=crash_after, **later)


@pytest.mark.parametrize("crash_after", [(), range(99), 2, 3, 4])
@pytest.mark.parametrize("order", [1, -1])
async def test_the_next_wait_gets_what_the_loser_had(order, crash_after):
    async def handle(task):
        if task.event != "first":
            return task.event
        await task.sleep(10)
        won = await first_of(*[task.wait_for_signal("paid", 99), task.next_event(99)][::order])
        return [
            *won,
            await (task.next_event(5) if won == ["signal"] else task.wait_for_signal("paid", 5)),
        ]

    result = await simulated(handle, crash_after)
    assert sorted(result.output) == ["event", "signal"]
    assert [later.cause or later.output for later in result.later] == ["joined", "another"]


@pytest.mark.parametrize("crash_after", [(), range(99)])
async def test_an_event_that_nothing_takes_gets_its_own_task(crash_after):
    async def handle(task):
        if task.event != "first":
            return task.event
        await task.sleep(10)
        return await first_of(task.wait_for_signal("paid", 99), task.next_event(99))

    result = await simulated(handle, crash_after)
    assert [result.output, *(later.output for later in result.later)] == [
        ["signal"],
        "event",
        "another",
    ]


async def test_on_a_worker_each_event_is_seen_once(stage):
    async def handle(task):
        if "delay" not in task.event:
            return task.event
        await task.sleep(1 + task.event["delay"] * 200)
        won = await first_of(
            task.step("look", asyncio.sleep, task.event["delay"]), task.next_event(99)
        )
        return won[0] if won[0] or task.event["n"] % 2 else await task.next_event(0)

    firsts = [{"n": n, "delay": n / 4000} for n in range(20)]
    await stage.publish(*firsts, *({"n": n} for n in range(20)), key=lambda event: str(event["n"]))
    await stage.run(app(handler=handle))
    await stage.lag_is_zero()

    async def seen():
        outputs = [outcome["output"] for outcome in (await stage.outcomes()).values()]
        return len(found := sorted(output["n"] for output in outputs if output)) >= 20 and found

    assert await until(seen) == list(range(20))


async def test_a_signal_follows_an_event_to_the_task_that_it_joined(stage):
    async def handle(task):
        return await task.wait_for_signal("paid")

    await stage.publish(1, 2, key="k")
    await stage.run(app(handler=handle, debounce_seconds=0.1))
    (skip,) = await stage.messages("skipped", 1)
    await stage.task(skip["event_id"], status="skipped")
    await stage.client.signal(skip["task_id"], "paid", 7)
    assert (await stage.outcome())["output"] == 7
