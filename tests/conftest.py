import contextlib
import gc
import uuid

import pytest
from hypothesis import settings

from stepline.operators.local.servers import local_servers
from tests.support import containers
from tests.support.stage import Stage
from tests.support.world import World

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # As in a worker. Full collections would otherwise stall the servers that live in this process.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def addresses():
    """One Kafka and one Redis for all tests that leave the servers alone."""
    if containers.engine_answers():
        with containers.servers() as environment:
            yield environment
    else:
        with local_servers() as servers:
            yield servers.environment


@pytest.fixture
async def world():
    async with World() as server:
        yield server


@pytest.fixture
async def new_stage(tmp_path, monkeypatch):
    async with contextlib.AsyncExitStack() as stack:

        async def create(environment):
            for name, value in environment.items():
                monkeypatch.setenv(name, value)
            monkeypatch.setenv("STEPLINE_NAMESPACE", f"t{uuid.uuid4().hex[:10]}")
            return await stack.enter_async_context(Stage(tmp_path).opened())

        yield create


@pytest.fixture
async def stage(addresses, world, new_stage):
    # Asking for `world` makes it outlive the workers that call it.
    return await new_stage(addresses)
