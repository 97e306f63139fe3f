"""What is done to the soak's workers, servers and services."""

import asyncio
import contextlib
import os
import re
import signal

from redis.asyncio import Redis
from redis.exceptions import ResponseError

from stepline import SteplineError
from stepline.producers.kafka.sender import Outgoing, Sender
from tests.soak.cluster import ask
from tests.support.waiting import until

OF_WORKERS = {"kill_worker": 16, "kill_workers_twice": 2, "freeze_worker": 8}
OF_WORKERS |= {"add_or_drain_worker": 10, "skew_a_clock": 3}
# While one of these strikes, no event's own services are healthy.
OF_SERVERS = {
    "restart_a_broker": 2,
    "damage_a_batch": 1,
    "restart_redis": 2,
    "switch_redis_over": 2,
    "kill_redis_primary": 1,
    "empty_redis": 1,
    "fill_redis": 3,
    "evict_from_redis": 2,
    "cut_redis_connections": 8,
    "lose_redis_replies": 8,
    "lose_tool_replies": 8,
    "take_first_model_down": 3,
    "take_both_models_down": 3,
}
# Each hits more events than there are slots, and lasts until the events behind those have ended.
OF_SOME_EVENTS = {"tool_is_down": 1, "tool_hangs": 1, "tenant_is_down": 1, "events_are_bad": 1}
WEIGHTS = OF_WORKERS | OF_SERVERS | OF_SOME_EVENTS


class Faults:
    def __init__(self, cluster, services, client, dice):
        self._cluster, self._services, self._client, self._dice = cluster, services, client, dice

    async def kill_worker(self):
        self._cluster.workers.pop(0).stop(0)

    async def kill_workers_twice(self):
        cluster, services = self._cluster, self._services
        services.reads_are_slow = True
        for _ in range(2):
            before = services.slow_reads
            with contextlib.suppress(TimeoutError):  # No task may be left to begin.
                await until(lambda before=before: services.slow_reads > before, 10)
            while cluster.workers:
                cluster.workers.pop().stop(0)
            cluster.supervise()
        services.reads_are_slow = False

    @contextlib.contextmanager
    def _frozen(self, *children):
        for child in children:
            child.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for child in children:
                child.process.send_signal(signal.SIGCONT)

    async def freeze_worker(self):
        with self._frozen(self._cluster.workers[0]):
            await asyncio.sleep(self._dice.choice([1, 5, 6]))

    async def add_or_drain_worker(self):
        if len(self._cluster.workers) > 2:
            await asyncio.to_thread(self._cluster.workers.pop(0).stop, 20)
        else:
            self._cluster.add_worker()

    async def skew_a_clock(self):
        await self.kill_worker()
        self._cluster.add_worker(SOAK_SKEW=str(self._dice.choice([-600, 600])))

    async def restart_a_broker(self):
        broker = self._dice.choice(self._cluster.brokers)
        broker.child.stop(0)
        await asyncio.to_thread(broker.start)

    async def damage_a_batch(self):
        """It holds no event of the soak. An operator skips it, and the disks are then mended."""
        marker, files = os.urandom(8).hex().encode(), []
        with self._frozen(*self._cluster.workers):
            await asyncio.sleep(2.2)  # Until no fetch of theirs is waiting for it.
            async with contextlib.aclosing(Sender(self._cluster.kafka)) as sender:
                sent = await sender.send(Outgoing("in", None, marker))
            for path in self._cluster.folder.rglob(f"in-{sent.partition}/*.log"):
                if (at := path.read_bytes().rfind(marker)) >= 0:
                    files.append((os.open(path, os.O_WRONLY), at))
                    os.pwrite(files[-1][0], b"!", at)
        try:
            with contextlib.suppress(TimeoutError):  # The checker then finds its neighbours late.
                await self._client.skip("soak", await until(self._damaged_at), by="soak")
                await until(self._is_skipped)
        finally:
            for file, at in files:
                os.pwrite(file, marker[:1], at)
                os.close(file)

    async def _damaged_at(self):
        with contextlib.suppress(SteplineError):
            found = re.search(r"agents skip soak (\S+)`", str(await self._client.agents()))
            return found and found[1]

    async def _is_skipped(self):
        return not await self._damaged_at()

    async def restart_redis(self):
        primary, _ = await self._cluster.settled()
        primary.child.stop(0)
        await asyncio.to_thread(primary.start)

    async def _is_primary(self, server):
        return await self._cluster.named_primaries() == {server.port}

    async def switch_redis_over(self):
        _, replica = await self._cluster.settled()

        async def is_accepted():
            with contextlib.suppress(ResponseError):  # It may not know the replica's state yet.
                return await ask(self._cluster.sentinel_ports[0], "SENTINEL", "FAILOVER", "main")

        await until(is_accepted)
        await until(lambda: self._is_primary(replica))

    async def kill_redis_primary(self):
        primary, replica = await self._cluster.settled()
        primary.child.stop(0)
        with contextlib.suppress(TimeoutError):  # The sentinels may fail to elect a leader.
            await until(lambda: self._is_primary(replica), 30)
        await asyncio.to_thread(primary.start)

    async def empty_redis(self):
        primary, _ = await self._cluster.settled()
        await ask(primary.port, "FLUSHALL")

    async def fill_redis(self):
        primary, _ = await self._cluster.settled()
        await ask(primary.port, "CONFIG", "SET", "maxmemory", "1")
        await asyncio.sleep(1.5)
        await ask(primary.port, "CONFIG", "SET", "maxmemory", "0")

    async def evict_from_redis(self):
        primary, _ = await self._cluster.settled()
        async with Redis(port=primary.port) as redis:
            await redis.config_set("maxmemory-policy", "volatile-ttl")

            async def is_guarded():
                keys = await redis.keys("*}:slices")
                return all([await redis.ttl(key) == -1 for key in keys])

            await until(is_guarded)
            await asyncio.sleep(1.5)  # Until the slowest worker has seen the policy too.
            await redis.config_set("maxmemory", (await redis.info())["used_memory"] + 2**21)
            for number in range(100):
                with contextlib.suppress(ResponseError):  # Nothing may be left to evict.
                    await redis.set(f"cache:{number}", bytes(100_000), ex=10**9)
            self._services.struck["keys_evicted"] += (await redis.info())["evicted_keys"]
            await redis.config_resetstat()
            await redis.delete(*(f"cache:{number}" for number in range(100)))
            await redis.config_set("maxmemory", 0, "maxmemory-policy", "noeviction")

    async def cut_redis_connections(self):
        for server in self._cluster.redises:
            await ask(server.port, "CLIENT", "KILL", "TYPE", "normal")

    async def lose_redis_replies(self):
        """Batches have run and wait for the replica when their connections are cut."""
        primary, replica = await self._cluster.settled()
        with self._frozen(replica.child):
            await asyncio.sleep(0.2)
            await ask(primary.port, "CLIENT", "KILL", "TYPE", "normal")

    async def _for_a_moment(self, flag, value, seconds):
        before = getattr(self._services, flag)
        setattr(self._services, flag, value)
        await asyncio.sleep(seconds)
        setattr(self._services, flag, before)

    async def lose_tool_replies(self):
        await self._for_a_moment("loses_replies", True, 0.5)

    async def take_first_model_down(self):
        await self._for_a_moment("models_down", ("model",), 1.5)

    async def take_both_models_down(self):
        await self._for_a_moment("models_down", ("model", "spare"), 1.5)
