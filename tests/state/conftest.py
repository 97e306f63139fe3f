import asyncio
import contextlib
import uuid

import pytest
from redis.asyncio import Redis

from stepline.operators.local.processes import free_ports
from stepline.operators.local.servers import RedisServer
from stepline.state.redis.store import RedisStore
from tests.support.waiting import until

SLOTS = [(0, 5460), (5461, 10922), (10923, 16383)]


async def form_cluster(nodes, bus_ports):
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(Redis.from_url(node.url)) for node in nodes]
        for client, slots in zip(clients, SLOTS, strict=True):
            await client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            await client.execute_command(
                "CLUSTER", "MEET", "127.0.0.1", nodes[0].port, bus_ports[0]
            )

        async def agreed():
            answers = [await client.execute_command("CLUSTER", "INFO") for client in clients]
            return all("cluster_state:ok" in str(answer) for answer in answers)

        await until(agreed)


@pytest.fixture(scope="session")
def cluster_url(tmp_path_factory):
    ports = free_ports(6)
    with contextlib.ExitStack() as stack:
        nodes = []
        for port, bus_port in zip(ports[:3], ports[3:], strict=True):
            options = ["--cluster-enabled", "yes", "--cluster-port", str(bus_port)]
            nodes.append(RedisServer(tmp_path_factory.mktemp("node"), port, options))
            nodes[-1].start()
            stack.callback(nodes[-1].child.stop, 0)
        asyncio.run(form_cluster(nodes, ports[3:]))
        yield nodes[0].url


@pytest.fixture(params=["redis", "cluster"])
def store_url(request):
    if request.param == "cluster":
        return request.getfixturevalue("cluster_url")
    return request.getfixturevalue("addresses")["STEPLINE_REDIS"]


@pytest.fixture
async def store(store_url):
    async with contextlib.aclosing(await RedisStore.open(store_url, uuid.uuid4().hex)) as opened:
        yield opened
