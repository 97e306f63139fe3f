import asyncio
import contextlib
import itertools
import random
from datetime import timedelta

import pytest
from pydantic import BaseModel

from stepline import Agent, App, Refused, StepFailed, SteplineError, tool
from stepline.testing import FakeTool, ScriptedModel, call, simulate


@tool(effect="write")
def mail(to: str) -> str:
    raise AssertionError("Tests replace this tool.")


def app_of(handler, **agent):
    return App(
        agents={"a": Agent(topics=["t"], handler=handler, tools=["mail"], **agent)}, tools=[mail]
    )


class Verdict(BaseModel):
    urgent: bool


@pytest.mark.parametrize("crash_after", range(1, 6))
def test_a_crash_after_any_step_repeats_none(crash_after):
    numbers, sent, model = itertools.count(), FakeTool("m1"), ScriptedModel({"urgent": True})

    async def handle(task):
        number = await task.step("draw", next, numbers)
        verdict = await task.ask(task.event["text"], schema=Verdict)
        await task.sleep(timedelta(days=7))
        return [number, verdict.urgent, await task.call("mail", to="x")]

    app = app_of(handle, model="openai:test")
    options = {"model": model, "tools": {"mail": sent}, "approve": True, "crash_after": crash_after}
    result = simulate(app, {"text": "Help"}, **options)
    assert (result.output, result.crashes) == ([0, True, "m1"], 1)
    assert (next(numbers), model.seen, sent.calls) == (1, ["Help"], [{"to": "x"}])


def test_a_result_is_plain_json_on_the_first_run_as_on_a_resume():
    seen = []

    async def handle(task):
        seen.append(await task.step("s", lambda: (1, Verdict(urgent=True), 2**64)))
        await task.sleep(1)

    simulate(app_of(handle), {})
    assert seen == [[1, {"urgent": True}, 2**64]] * 2


@pytest.mark.parametrize(
    "result", [float("nan"), {"a": [None, float("inf")]}, b"\xff", {1: 2, "1": 3}, object()]
)
def test_a_result_that_is_not_json_fails_the_task_and_is_not_run_again(result):
    work = FakeTool(result)

    async def handle(task):
        return await task.step("s", work)

    assert "cannot be stored as JSON" in simulate(app_of(handle), {}).reason
    assert len(work.calls) == 1


def test_a_failure_that_the_handler_caught_is_the_same_after_a_crash():
    flaky = FakeTool(*[ValueError("down")] * 3, "recovered")

    async def handle(task):
        try:
            return await task.step("first choice", flaky)
        except StepFailed:
            return await task.step("fallback", lambda: "fallback")

    assert simulate(app_of(handle), {}, crash_after=2).output == "fallback"
    assert len(flaky.calls) == 3


def test_parallel_branches_get_their_own_results_whatever_their_order():
    shuffler, sent = random.Random(7), []

    async def branch(task, name):
        await asyncio.sleep(shuffler.random() / 50)
        return await task.call("mail", to=await task.step(f"address of {name}", str, name))

    async def handle(task):
        return await asyncio.gather(*(branch(task, name) for name in "abcd"))

    def send(to):
        sent.append(to)
        return to.upper()

    result = simulate(app_of(handle), {}, tools={"mail": send}, approve=True, crash_after=[2, 3])
    assert (result.output, sorted(sent)) == (list("ABCD"), list("abcd"))


def test_a_write_whose_arguments_change_between_runs_is_not_sent_again():
    counter, sent = itertools.count(), FakeTool("m")

    async def handle(task):
        await task.call("mail", to=str(next(counter)))

    with pytest.raises(SteplineError, match="not repeatable"):
        simulate(app_of(handle), {}, tools={"mail": sent}, approve=True)
    assert sent.calls == []


def test_catching_every_exception_does_not_swallow_a_wait():
    async def handle(task):
        try:
            await task.call("mail", to="x")
        except BaseException:
            return "carried on"

    result = simulate(app_of(handle), {})
    assert (result.status, result.requests[0]["arguments"]) == ("waiting", {"to": "x"})


def test_a_reused_step_name_and_a_nested_step_are_explained():
    async def reuses(task):
        for _ in range(2):
            await task.step("fetch", int)

    async def nests(task):
        await task.step("outer", task.sleep, 1)

    assert "name of its own" in simulate(app_of(reuses), {}).reason
    assert "cannot use the task" in simulate(app_of(nests), {}).reason


def test_a_pydantic_event_arrives_as_its_model():
    async def handle(task):
        return task.event.urgent

    app = app_of(handle, event_schema=Verdict)
    assert simulate(app, {"urgent": True}).output is True
    with pytest.raises(SteplineError, match="at /urgent"):
        simulate(app, {"urgent": "yes"})


def test_a_secret_in_an_exception_is_masked():
    async def handle(task):
        raise RuntimeError("sk-handler-12345 was refused by postgres://app:hunter2@db/x")

    app = app_of(handle, model={"name": "openai:x", "api_key": "sk-handler-12345"})
    reason = simulate(app, {}, model=ScriptedModel()).reason
    assert "RuntimeError: [secret] was refused by postgres://[secret]@db/x" in reason


def test_a_fake_reply_is_held_to_the_real_contract():
    agent = Agent(topics=["t"], instructions="Mail.", model="openai:x", tools=["mail"])
    app, model = App(agents={"a": agent}, tools=[mail]), ScriptedModel(call("mail", to="x"))
    result = simulate(app, {}, model=model, tools={"mail": FakeTool(5)}, approve=True)
    assert [request["kind"] for request in result.requests] == ["approval", "unknown_write"]


def test_an_assertion_in_a_fake_tool_fails_the_test():
    async def handle(task):
        await task.call("mail", to="wrong")

    def fake(to):
        assert to == "right"

    with pytest.raises(AssertionError):
        simulate(app_of(handle), {}, tools={"mail": fake}, approve=True)


def test_a_caught_group_failure_replays_with_its_siblings_steps():
    failed = asyncio.Event()

    async def bad():
        await failed.wait()
        raise Refused("No.")

    async def branch(task):
        await asyncio.gather(task.step("x", int), task.step("y", int))
        failed.set()

    async def handle(task):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(task.step("bad", bad))
                group.create_task(branch(task))
        except* StepFailed:
            await task.sleep(60)
        return await task.step("after", lambda: "reached")

    assert simulate(app_of(handle), {}).output == "reached"


def test_a_write_that_its_caller_gave_up_is_neither_asked_about_nor_sent():
    sent = FakeTool("m")

    async def handle(task):
        with contextlib.suppress(StepFailed, ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(task.call("mail", to="x"))
                group.create_task(task.step("bad", FakeTool(Refused("No."))))
        await task.sleep(60)

    result = simulate(app_of(handle), {}, tools={"mail": sent}, approve=True)
    assert (result.status, result.requests, sent.calls) == ("completed", [], [])


def test_a_handlers_own_failure_is_bounded_and_storable():
    async def handle(task):
        raise StepFailed("\udcff" * 2_000_000, cause=404)

    assert simulate(app_of(handle), {}).reason == "?" * 1000
