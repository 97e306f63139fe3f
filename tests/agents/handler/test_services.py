"""What steps and tools share: a service's outages, and the app's lifespan."""

import contextlib

import pytest

from stepline import CallContext, SteplineError, tool
from stepline.testing import FakeTool, simulate
from tests.agents.handler.test_determinism import app_of
from tests.support.apps import app
from tests.support.waiting import until


@pytest.mark.parametrize("operation", ["step", "call"])
@pytest.mark.parametrize("retries", [0, 4])
def test_options_set_the_retries_and_leave_every_keyword_to_the_function(operation, retries):
    broken = FakeTool(KeyError("no"))

    @tool(effect="read")
    def work(max_retries: int) -> int:
        return broken(max_retries=max_retries)

    async def handle(task):
        steps = task.options(max_retries=retries, retry_backoff=[0])
        await (
            steps.call("work", max_retries=9)
            if operation == "call"
            else steps.step("s", work, max_retries=9)
        )

    assert simulate(app_of(handle, work), {}).status == "failed"
    assert broken.calls == [{"max_retries": 9}] * (retries + 1)


@pytest.mark.parametrize("names_service", [False, True])
async def test_a_step_whose_service_is_down_waits_although_other_lambdas_pass(stage, names_service):
    is_up, tries = [], []

    def fetch(name):
        if name == "geocoder" and not is_up:
            raise RuntimeError(tries.append(name))

    async def handle(task):
        if names_service:
            for name in ("cache", "geocoder"):
                await task.options(service=name).step(name, fetch, name)
        else:
            await task.step("cache", lambda: fetch("cache"))
            await task.step("geocoder", lambda: fetch("geocoder"))

    await stage.run(app(handler=handle, execution={"retry_backoff": [0.2]}))
    await stage.publish({}, {}, {})
    while len(tries) < 7:
        count = len(tries)
        await stage.publish({})
        await until(lambda count=count: len(tries) > count, 10)
    is_up.append(True)
    await stage.lag_is_zero()
    statuses = [outcome["status"] for outcome in (await stage.outcomes(3)).values()]
    assert set(statuses) == {"completed"}


def pool_app(lifespan):
    @tool(effect="read")
    def query(context: CallContext[list[str]]) -> str:
        return context.resources[0]

    async def handle(task):
        return [task.resources[0], await task.call(query)]

    return app_of(handle, query).model_copy(update={"lifespan": lifespan})


@pytest.mark.parametrize("form", ["async", "sync", "decorated"])
def test_the_lifespans_value_reaches_handlers_and_tools_and_is_closed(form):
    pool = ["open"]

    async def lifespan():
        yield pool
        pool[0] = "closed"

    def plain():
        yield pool
        pool[0] = "closed"

    forms = {
        "async": lifespan,
        "sync": plain,
        "decorated": contextlib.asynccontextmanager(lifespan),
    }
    assert (simulate(pool_app(forms[form]), {}).output, pool) == (["open"] * 2, ["closed"])


def test_a_test_replaces_the_lifespan():
    app = pool_app(FakeTool(ConnectionError("no database")))
    assert simulate(app, {}, resources=["fake"]).output == ["fake"] * 2
    with pytest.raises(SteplineError, match="lifespan failed: ConnectionError: no database"):
        simulate(app, {})


async def test_a_worker_opens_the_lifespan_once_and_closes_it_when_it_has_drained(stage):
    log = []

    async def lifespan():
        log.append("opened")
        yield log
        log.append("closed")

    async def handle(task):
        await task.step("use", task.resources.append, "used")

    await stage.publish({}, {})
    worker = await stage.run(app(handler=handle) | {"lifespan": lifespan})
    await stage.outcomes(2)
    await worker.stop()
    assert log == ["opened", "used", "used", "closed"]
