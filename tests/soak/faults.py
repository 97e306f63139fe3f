"""The soak's servers and workers, and what is done to them."""

import asyncio
import contextlib
import itertools
import signal
import sys

from redis.asyncio import Redis

from stepline.operators.local.processes import Child, free_ports
from stepline.operators.local.servers import KafkaServer, RedisServer
from tests.support.servers import QUICK_RETURN
from tests.support.stage import ROOT
from tests.support.waiting import until

WEIGHTS = {
    "kill_worker": 8,
    "freeze_worker": 4,
    "add_or_drain_worker": 5,
    "restart_kafka": 1,
    "restart_redis": 2,
    "fail_redis_over": 1,
    "fill_redis": 2,
    "cut_redis_connections": 4,
    "lose_redis_replies": 4,
    "lose_tool_replies": 4,
    "take_model_down": 3,
}


class Relay:
    """Stands between the workers and whichever Redis is the primary."""

    def __init__(self, target):
        self.target = target
        self.swallows_replies = False
        self._open = set()

    async def serve(self, reader, writer):
        self._open.add(writer)
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target)
            await asyncio.gather(
                self._copy(reader, far_writer, False), self._copy(far_reader, writer, True)
            )
        self._open.discard(writer)

    async def _copy(self, reader, writer, is_reply):
        with contextlib.suppress(OSError, RuntimeError), contextlib.closing(writer):
            while (data := await reader.read(65536)) and not (is_reply and self.swallows_replies):
                writer.write(data)

    def cut(self):
        for writer in list(self._open):
            writer.transport.abort()


class Cluster:
    def __init__(self, folder, dice, services, environment):
        self._folder, self._dice, self._services = folder, dice, services
        self._numbers = itertools.count()
        self.kafka = KafkaServer(folder / "kafka")
        self.kafka.overrides |= QUICK_RETURN
        quick = ["--repl-diskless-sync-delay", "0"]
        self.primary, self.replica = (
            RedisServer(folder / n, options=quick) for n in ("one", "two")
        )
        self._relay, (self._port,) = Relay(self.primary.port), free_ports(1)
        self.environment = environment | {
            "STEPLINE_KAFKA": self.kafka.address,
            "STEPLINE_REDIS": f"redis://127.0.0.1:{self._port}",
            "STEPLINE_NAMESPACE": "",
            "STEPLINE_LOG_LEVEL": "warning",
            "PYTHONPATH": str(ROOT),
        }
        self.workers = []

    @contextlib.asynccontextmanager
    async def running(self):
        servers = (self.kafka, self.primary, self.replica)
        listener = await asyncio.start_server(self._relay.serve, "127.0.0.1", self._port)
        try:
            await asyncio.gather(*(asyncio.to_thread(server.start) for server in servers))
            await self._replicate()
            yield self
        finally:
            listener.close()
            self._relay.cut()
            for child in (*self.workers, *(s.child for s in servers if hasattr(s, "child"))):
                child.stop(0)

    async def _ask(self, server, *command):
        async with Redis.from_url(server.url) as client:
            return await client.execute_command(*command)

    async def _replicate(self):
        await self._ask(self.replica, "REPLICAOF", "127.0.0.1", self.primary.port)

        async def is_in_step():
            return "'master_link_status': 'up'" in str(await self._ask(self.replica, "INFO"))

        await until(is_in_step)

    def start(self, *arguments):
        command = [sys.executable, "-m", "tests.soak.worker", *arguments]
        return Child(
            "A worker", command, self._folder / f"{next(self._numbers)}.log", self.environment
        )

    def supervise(self, fewest=2):
        """A worker that starts while a server is down exits, and is started again."""
        for worker in [worker for worker in self.workers if worker.process.poll() is not None]:
            worker.stop(0)
            self.workers.remove(worker)
        while len(self.workers) < fewest:
            self.workers.append(self.start("run", "tests.soak.worker:app"))

    async def kill_worker(self):
        self.workers.pop(0).stop(0)

    async def freeze_worker(self):
        process = self.workers[0].process
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(self._dice.choice([1, 5, 6]))
        process.send_signal(signal.SIGCONT)

    async def add_or_drain_worker(self):
        if len(self.workers) > 2:
            await asyncio.to_thread(self.workers.pop(0).stop, 20)
        else:
            self.supervise(3)

    async def restart_kafka(self):
        self.kafka.child.stop(0)
        await asyncio.to_thread(self.kafka.start)

    async def restart_redis(self):
        self.primary.child.stop(0)
        await asyncio.to_thread(self.primary.start)
        await self._ask(self.replica, "REPLICAOF", "NO", "ONE")
        await self._replicate()

    async def fail_redis_over(self):
        """The replica is cut off first, so that it lacks the primary's last moments."""
        await self._ask(self.replica, "REPLICAOF", "NO", "ONE")
        await asyncio.sleep(0.5)
        self.primary.child.stop(0)
        self.primary, self.replica = self.replica, self.primary
        self._relay.target = self.primary.port
        await asyncio.to_thread(self.replica.start)
        await self._replicate()

    async def fill_redis(self):
        await self._ask(self.primary, "CONFIG", "SET", "maxmemory", "1")
        await asyncio.sleep(1.5)
        await self._ask(self.primary, "CONFIG", "SET", "maxmemory", "0")

    async def cut_redis_connections(self):
        self._relay.cut()

    async def _for_a_moment(self, owner, flag, seconds):
        setattr(owner, flag, True)
        await asyncio.sleep(seconds)
        setattr(owner, flag, False)

    async def lose_redis_replies(self):
        await self._for_a_moment(self._relay, "swallows_replies", 0.3)

    async def lose_tool_replies(self):
        await self._for_a_moment(self._services, "loses_replies", 0.5)

    async def take_model_down(self):
        await self._for_a_moment(self._services, "model_is_down", 1.5)
