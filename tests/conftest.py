import contextlib
import gc
import os
import uuid

import pytest
from hypothesis import settings

from stepline.operators.local import programs
from stepline.operators.local.servers import RedisServer, local_servers
from tests.support import sharing
from tests.support.servers import QUICK_RETURN, common_servers
from tests.support.stage import Stage
from tests.support.world import World

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_LEADER = pytest.StashKey[str]()
# The registry fails registrations that come at the same moment, and browsers starve other tests.
_ONE_AT_A_TIME = {"registry", "visit"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests that need no server")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "long: starts early, so as not to be left running at the end"
    )
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    if hasattr(config, "workerinput"):
        sharing.follow(config.workerinput["leader"])
    else:
        config.stash[_LEADER] = stack.enter_context(sharing.leading())
    if config.getoption("quick"):
        # For the tests whose fixtures do not tell: whoever looks for a server is skipped.
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for finder in ("java", "redis_server", "conda_prefix"):
            patch.setattr(programs, finder, _skip_as_not_quick)
        # A command that would start Kafka fails instead, until its test is marked `long`.
        patch.setenv("STEPLINE_CACHE", f"{os.devnull}/no-servers-with---quick")


def _skip_as_not_quick(*_):
    pytest.skip("it needs a server")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["leader"] = node.config.stash[_LEADER]


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(config, items):
    for item in items:
        for fixture in _ONE_AT_A_TIME & {*item.fixturenames}:
            item.add_marker(pytest.mark.xdist_group(fixture))
    items.sort(key=lambda item: not item.get_closest_marker("long"))
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)


def _is_quick(item):
    return not (
        item.get_closest_marker("long")
        or {"addresses", "new_stage", "own_redis"} & {*item.fixturenames}
    )


def pytest_collection_finish():
    # As in a worker. Full collections would otherwise stall the servers that live in this process.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def addresses(pytestconfig):
    """One Kafka and one Redis for all tests that leave the servers alone."""
    if pytestconfig.getoption("quick"):
        _skip_as_not_quick()
    return sharing.shared(common_servers)


@pytest.fixture(scope="session")
def own_servers():
    """For tests that stop servers, and start them again. The group keeps them in one process."""
    with local_servers() as servers:
        servers.kafka.overrides |= QUICK_RETURN
        yield servers


@pytest.fixture
def own_redis(tmp_path):
    server = RedisServer(tmp_path / "redis")
    server.start()
    yield server
    server.child.stop(0)


@pytest.fixture
async def world():
    async with World() as server:
        yield server


@pytest.fixture
async def new_stage(request, tmp_path, monkeypatch):
    async with contextlib.AsyncExitStack() as stack:

        async def create(environment):
            for name, value in environment.items():
                monkeypatch.setenv(name, value)
            monkeypatch.setenv("STEPLINE_NAMESPACE", f"t{uuid.uuid4().hex[:10]}")
            is_common = "addresses" in request.fixturenames and (
                environment["STEPLINE_KAFKA"] == sharing.shared(common_servers)["STEPLINE_KAFKA"]
            )
            return await stack.enter_async_context(Stage(tmp_path).opened(tidy=is_common))

        yield create


@pytest.fixture
async def stage(addresses, world, new_stage):
    # Asking for `world` makes it outlive the workers that call it.
    return await new_stage(addresses)
