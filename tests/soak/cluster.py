"""The soak's servers and workers: three brokers, and two Redis servers under three sentinels."""

import asyncio
import contextlib
import itertools
import json
import sys

from redis.asyncio import Redis

from stepline.operators.local import programs
from stepline.operators.local.processes import Child, free_ports
from stepline.operators.local.servers import RedisServer
from tests.support.servers import three_brokers
from tests.support.stage import ROOT
from tests.support.waiting import until


async def ask(port, *command):
    async with Redis(port=port) as client:
        return await client.execute_command(*command)


class Cluster:
    def __init__(self, folder, environment):
        self.folder = folder
        self._numbers = itertools.count()
        self.brokers = list(three_brokers(folder).values())
        self.kafka = ",".join(broker.address for broker in self.brokers)
        quick = ["--repl-diskless-sync-delay", "0"]
        self.redises = [RedisServer(folder / name, options=quick) for name in ("one", "two")]
        self.sentinel_ports = free_ports(3)
        self.redis_url = "redis+sentinel://{}/main".format(
            ",".join(f"127.0.0.1:{port}" for port in self.sentinel_ports)
        )
        self._environment = environment | {
            "STEPLINE_KAFKA": self.kafka,
            "STEPLINE_REDIS": self.redis_url,
            "STEPLINE_NAMESPACE": "",
            "STEPLINE_LOG_LEVEL": "warning",
            "PYTHONPATH": str(ROOT),
        }
        self.workers = []

    @contextlib.asynccontextmanager
    async def running(self):
        servers, sentinels = (*self.brokers, *self.redises), []
        try:
            await asyncio.gather(*(asyncio.to_thread(server.start) for server in servers))
            await ask(self.redises[1].port, "REPLICAOF", "127.0.0.1", self.redises[0].port)
            await until(lambda: _is_in_step(self.redises[1], self.redises[0]))
            sentinels += map(self._start_sentinel, self.sentinel_ports)
            await self.settled()
            yield self
        finally:
            started = (server.child for server in servers if hasattr(server, "child"))
            for child in (*self.workers, *sentinels, *started):
                child.stop(0)

    def _start_sentinel(self, port):
        config = self.folder / f"sentinel{port}.conf"
        config.write_text(
            f"port {port}\nbind 127.0.0.1\n"
            f"sentinel monitor main 127.0.0.1 {self.redises[0].port} 2\n"
            "sentinel down-after-milliseconds main 4000\nsentinel failover-timeout main 5000\n"
        )
        command = [programs.redis_server(), config, "--sentinel"]
        sentinel = Child("Sentinel", command, config.with_suffix(".log"))
        sentinel.wait_for_log("+monitor")
        return sentinel

    async def named_primaries(self):
        named = [await ask(port, "SENTINEL MASTERS") for port in self.sentinel_ports]
        return {view["main"]["port"] for view in named}

    async def settled(self):
        """The primary and its replica, once the sentinels agree and the replica is in step."""

        async def roles():
            if len(ports := await self.named_primaries()) > 1:
                return None
            primary, replica = sorted(self.redises, key=lambda server: server.port not in ports)
            return await _is_in_step(replica, primary) and (primary, replica)

        return await until(roles, 90)

    def add_worker(self, **environment):
        command = [sys.executable, "-m", "tests.soak.worker", "run", "tests.soak.worker:app"]
        log = self.folder / f"{next(self._numbers)}.log"
        self.workers.append(Child("A worker", command, log, self._environment | environment))

    def supervise(self):
        """A worker that starts while a server is down exits, and is started again."""
        for worker in [worker for worker in self.workers if worker.process.poll() is not None]:
            worker.stop(0)
            self.workers.remove(worker)
        while len(self.workers) < 2:
            self.add_worker()

    def logged(self, event):
        logs = self.folder.glob("[0-9]*.log")
        lines = (line for log in logs for line in log.read_text().splitlines())
        return [json.loads(line) for line in lines if f'"{event}"' in line]


async def _is_in_step(replica, primary):
    info = await ask(replica.port, "INFO")
    return (info.get("master_port"), info.get("master_link_status")) == (primary.port, "up")
