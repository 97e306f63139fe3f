"""Each run of a concurrent handler sees what the runs before it saw."""

import asyncio
import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepline import Agent, App, SteplineError, tool
from stepline.agents.driver import Output
from stepline.state.runs import idleness
from stepline.testing import FakeTool, ScriptedModel, simulate, simulate_async
from tests.agents.handler.programs import World, generate
from tests.support.waiting import until

SEEDS = range(int(os.environ.get("STEPLINE_TEST_SEEDS", 24)))


@pytest.mark.parametrize("seed", SEEDS)
async def test_random_handlers_with_a_crash_at_every_point(seed):
    program, calm = generate(seed), World(seed)
    steps = len((await simulate_async(calm.app(), program, approve=True)).steps)
    calm.check()
    for crash_after in (range(999), *range(1, steps + 1)):
        world = World(seed)
        result = await simulate_async(world.app(), program, approve=True, crash_after=crash_after)
        world.check()
        in_doubt = any(request["kind"] == "unknown_write" for request in result.requests)
        assert (
            result.status == "completed" or result.cause in ("step_failed", "refused") or in_doubt
        )


@pytest.mark.long
async def test_random_handlers_on_a_real_worker_that_is_stopped_again_and_again(stage):
    world, leaves = World(0), ["step", "read", "write", "fail", "sleep", "sleep", "nap"]
    await stage.publish(*(generate(seed, leaves) for seed in range(60)))
    definition = {"agents": {"a": dict(world.app().agents["a"])}, "tools": dict(world.app().tools)}
    for runs in (30, 70):
        worker = await stage.run(definition)
        await until(lambda runs=runs: sum(map(len, world.runs.values())) >= runs, 30)
        await worker.stop()
    await stage.run(definition)
    outcomes = await stage.outcomes(60)
    world.check()
    assert {outcome["cause"] for outcome in outcomes.values()} <= {None, "step_failed"}


def app_of(handler, *tools, **agent):
    agent = Agent(topics=["t"], handler=handler, tools=[each.name for each in tools], **agent)
    return App(agents={"a": agent}, tools=list(tools))


@tool(effect="write", approval="never")
def label() -> str:
    raise NotImplementedError


@tool(effect="write")
def pay() -> bool:
    return True


@pytest.mark.parametrize("operation", ["call", "ask", "step"])
def test_equal_operations_stay_with_their_branch_whatever_happens_outside_steps(operation):
    passes, made = [], FakeTool("first", "second")

    def make() -> str:
        return made()

    async def handle(task):
        async def ship(slow_in_pass):
            await asyncio.to_thread(time.sleep, 0.05 * (len(passes) == slow_in_pass))
            if operation == "ask":
                return await task.ask("Label?")
            return await (task.call("label") if operation == "call" else task.step(make))

        passes.append(await asyncio.gather(ship(0), ship(1)))
        await task.sleep(60)

    model = ScriptedModel("first", "second")
    simulate(app_of(handle, label, model="openai:m"), {}, tools={"label": made}, model=model)
    assert passes == [["second", "first"]] * 2


@pytest.mark.parametrize("busy", ["sleep", "thread", "executor", "socket", "many sleeps"])
async def test_a_branch_that_is_busy_outside_a_step_does_not_wait_for_its_sibling(world, busy):
    import httpx

    async def slowly(_):
        return await asyncio.sleep(0.05, {})

    world.routes["slow"] = slowly

    async def outside():
        if busy == "socket":
            async with httpx.AsyncClient(timeout=None) as client:
                await client.get(f"{world.url}/slow")
        elif busy == "executor":
            await asyncio.get_running_loop().run_in_executor(None, time.sleep, 0.05)
        elif busy == "thread":
            await asyncio.to_thread(time.sleep, 0.05)
        else:
            for _ in range(1 if busy == "sleep" else 30):
                await asyncio.sleep(3600 if busy == "sleep" else 0.002)

    async def handle(task):
        async def urgent():
            await outside()
            await task.step("urgent", int)

        await asyncio.gather(task.sleep(86_400), urgent())

    result = await simulate_async(app_of(handle), {})
    assert (result.status, result.steps[0]) == ("completed", "urgent")


def test_a_branch_that_only_ticks_does_not_keep_its_task_from_parking():
    ticks = []

    async def handle(task):
        async def tick():
            while True:
                ticks.append(await asyncio.sleep(0.001))

        ticking = asyncio.create_task(tick())
        try:
            return await task.call("pay")
        finally:
            ticking.cancel()

    assert simulate(app_of(handle, pay), {}).status == "waiting"
    assert len(ticks) > 10


@pytest.mark.parametrize(("approve", "expected"), [(True, True), (None, "expired")])
def test_a_timeout_goes_on_while_its_task_is_parked(approve, expected):
    async def handle(task):
        try:
            verdict = await asyncio.wait_for(task.call("pay"), 3600)
        except TimeoutError:
            verdict = "expired"
        await task.sleep(86_400)
        return verdict

    assert simulate(app_of(handle, pay), {}, approve=approve).output == expected


def test_a_deadline_that_has_passed_by_the_time_of_a_replay_changes_nothing():
    seconds = iter([60, -1])

    async def handle(task):
        async with asyncio.timeout(next(seconds)):
            await task.step("a", int)
        await task.sleep(1)
        return "in time"

    assert simulate(app_of(handle), {}).output == "in time"


def test_a_sleep_can_win_against_a_slow_step():
    async def handle(task):
        slow = asyncio.create_task(task.step("slow", asyncio.Event().wait))
        await task.sleep(0.01)
        slow.cancel()
        await task.sleep(60)
        return "gave up"

    assert simulate(app_of(handle), {}).output == "gave up"


def test_a_timeout_that_ended_an_attempt_does_not_end_the_next():
    delays = iter([60, 0])

    async def handle(task):
        return await asyncio.wait_for(task.step("a", asyncio.sleep, next(delays), "fine"), 0.2)

    assert simulate(app_of(handle), {}).output == "fine"


@pytest.mark.parametrize(
    ("steps", "is_noticed"),
    [("a b", False), ("b a", False), ("a b c", False), ("a x", True), ("a", True)],
)
def test_changed_code_is_noticed_inside_branches(steps, is_noticed):
    ran = []

    def version(names):
        async def handle(task):
            def steps(names):
                return [task.step(name, ran.append, name) for name in names]

            await asyncio.gather(task.call("label"), *steps(names[:2]))
            await task.sleep(60)
            await asyncio.gather(*steps(names[2:]), task.step("last", int))

        return app_of(handle, label)

    tools = {"label": FakeTool("one")}
    waiting = simulate(version("ab"), {}, tools=tools, stop_at_wait=True)
    if is_noticed:
        with pytest.raises(SteplineError, match="has the step 'b'"):
            simulate(version(steps.split()), journal=waiting.journal, tools=tools)
    else:
        result = simulate(version(steps.split()), journal=waiting.journal, tools=tools)
        assert result.status == "completed"
    assert (sorted(ran)[:2], "x" in ran, len(tools["label"].calls)) == (["a", "b"], False, 1)


def test_a_call_that_new_code_makes_in_another_branch_is_not_made_again():
    async def before(task):
        await asyncio.gather(task.call("label"), task.step("a", int))
        await task.sleep(60)

    async def after(task):
        made = await task.call("label")
        await task.step("a", int)
        await task.sleep(60)
        return made

    tools = {"label": FakeTool("one", "two")}
    waiting = simulate(app_of(before, label), {}, tools=tools, stop_at_wait=True)
    assert simulate(app_of(after, label), journal=waiting.journal, tools=tools).output == "one"


def test_each_timeout_of_a_loop_is_durable():
    async def handle(task):
        for number in range(15):
            await asyncio.wait_for(task.step(f"s{number}", int), 60)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(task.call("pay"), 3600)

    assert simulate(app_of(handle, pay), {}).status == "completed"


def test_calls_that_queue_behind_parked_ones_do_not_keep_the_task_from_parking(monkeypatch):
    monkeypatch.setattr(idleness, "_BEFORE_PARKING", dict.fromkeys(idleness._BEFORE_PARKING, 999))

    async def handle(task):
        await asyncio.gather(*(task.call("pay") for _ in range(12)))

    assert len(simulate(app_of(handle, pay), {}).requests) == 8


@pytest.mark.parametrize("outside", ["future", "generator"])
def test_a_replay_waits_for_a_branch_that_is_busy_outside_a_step(outside):
    async def slowly():
        yield await asyncio.to_thread(time.sleep, 0.02)

    async def handle(task):
        async def first():
            if outside == "future":
                with ThreadPoolExecutor() as pool:
                    await asyncio.wrap_future(pool.submit(time.sleep, 0.02))
            else:
                await anext(slowly())
            await task.step("first", int)

        async def second():
            await task.sleep(60)
            await task.step("second", int)

        await asyncio.gather(first(), second())

    assert simulate(app_of(handle), {}, crash_after=2).steps == ["first", "sleep@60s.1", "second"]


def test_a_timeout_that_a_write_was_built_on_is_kept_when_the_handler_fails():
    attempts = []

    async def handle(task):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(task.step("slow", asyncio.Event().wait), 0.01)
        attempts.append(None)
        return await asyncio.wait_for(task.call("pay"), 3600)

    result = simulate(app_of(handle, pay), {}, approve=lambda _: len(attempts) > 2 or None)
    assert (result.status, result.output) == ("completed", True)


async def test_a_write_that_is_given_up_during_its_backup_is_not_sent(monkeypatch):
    backing_up, given_up, sent = asyncio.Event(), asyncio.Event(), FakeTool("label")

    async def back_up(_):
        backing_up.set()
        await given_up.wait()

    async def handle(task):
        call = asyncio.create_task(task.call("label"))
        await task.step("wait", backing_up.wait)
        call.cancel()
        await task.step("pause", asyncio.sleep, 0.01)
        given_up.set()

    monkeypatch.setattr(Output, "back_up", back_up)
    result = await simulate_async(app_of(handle, label), {}, tools={"label": sent})
    assert (result.status, sent.calls) == ("completed", [])
    assert b'"cause":"abandoned"' in b"".join(result.journal.task.entries)


def test_code_that_has_lost_the_sibling_of_a_running_timer_goes_on():
    def version(with_sleep):
        async def handle(task):
            await asyncio.gather(asyncio.sleep(1.1), *([task.sleep(60)] if with_sleep else []))

        return app_of(handle)

    waiting = simulate(version(True), {}, stop_at_wait=True)
    assert simulate(version(False), journal=waiting.journal).status == "completed"
