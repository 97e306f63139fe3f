"""Publishes events while faults strike, plays the people, and has the checker judge the end."""

import asyncio
import contextlib
import json
import os
import random
import time
from collections import Counter
from unittest import mock

from aiokafka.errors import KafkaError
from redis.exceptions import RedisError

from stepline import Client, SteplineError, Unsealer
from stepline.operators.local.processes import free_ports
from stepline.producers.kafka import topics
from stepline.producers.kafka.reader import reading
from stepline.producers.kafka.sender import Sender
from stepline.producers.outgoing import event_record
from stepline.producers.serving import listening
from stepline.state.store import UNFINISHED
from tests.privacy.shop import new_key
from tests.soak import checker, conversations
from tests.soak.cluster import Cluster
from tests.soak.faults import OF_SERVERS, OF_SOME_EVENTS, WEIGHTS, Faults
from tests.soak.services import Services, is_hit
from tests.support.waiting import until

_GIVE_UP_SECONDS = checker.PROGRESS_SECONDS + 5
# More than three workers have slots.
_EVENTS_HIT = 160
# Beyond this, events would be late only because they come faster than the machine can run them.
_MOST_UNFINISHED = 400


def choose_faults(count, seed):
    """Each kind at least once."""
    dice = random.Random(seed)
    faults = [*WEIGHTS, *dice.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count)][:count]
    dice.shuffle(faults)
    return faults


async def soak(folder, tasks, faults, seed, without="", say=lambda _: None, *, encrypted=True):
    (port,), started = free_ports(1), time.monotonic()
    services = Services(random.Random(seed))
    environment = {"SOAK_URL": f"http://127.0.0.1:{port}", "SOAK_WITHOUT": without}
    async with contextlib.AsyncExitStack() as stack:
        if encrypted:
            stack.enter_context(mock.patch.dict(os.environ, STEPLINE_ENCRYPTION_KEY=new_key()))
        await stack.enter_async_context(listening(services.routes(), "127.0.0.1", port))
        cluster = await asyncio.to_thread(Cluster, folder, environment)  # It may fetch Redis.
        await stack.enter_async_context(cluster.running())
        async with topics.admin_client(cluster.kafka) as admin:
            await topics.create_missing(admin, ["in", "talk"], 6)
        client = Client(cluster.redis_url, kafka=cluster.kafka, namespace="")
        story = Story(cluster, services, await stack.enter_async_context(client), seed, tasks // 5)
        for job in (story.play_the_people(), story.read_outcomes()):
            task = asyncio.create_task(job)
            stack.push_async_callback(asyncio.wait, [task], timeout=5)
            stack.callback(task.cancel)
        for number, fault in enumerate(faults):
            await story.strike(fault, -(-tasks // len(faults)))
            seconds, ended = round(time.monotonic() - started), len(story.ended_at)
            say(f"{number + 1} of {len(faults)}: {fault}, {ended} ended after {seconds} s")
            if (folder / "stop").exists():
                break
        await story.come_to_rest()
        delivered = await story.read_conversations()
        async with Unsealer(cluster.kafka, namespace="") as unsealer:
            for values in (story.deliveries, *delivered.values()):
                values[:] = [await _opened(unsealer, value) for value in values]
    ledger = {" ".join(name): arrivals for name, arrivals in services.ledger.items()}
    (folder / "ledger.json").write_text(json.dumps(ledger))
    times = {"events": story.events, "ended_at": story.ended_at, "faults": story.server_faults}
    (folder / "times.json").write_text(json.dumps(times))
    found = checker.violations(story.events, services.ledger, story.deliveries)
    for kind, names in conversations.violations(story.messages, services.ledger, delivered).items():
        found[kind] = found.get(kind, []) + names
    story.done.update({topic: len(set(values)) for topic, values in delivered.items()})
    late, slowest = checker.late(story.events, story.ended_at, time.time(), story.server_faults)
    rebuilds = [line["seconds"] for line in cluster.logged("rebuilt redis")]
    return {
        "tasks": len(story.events),
        "framework_tasks": sum(event["framework"] for event in story.events),
        "messages": len(story.messages),
        "faults": sum(story.done[fault] for fault in WEIGHTS),
        "sealed_outcomes": sum('\\"sealed\\"' in value for value in story.deliveries),
        "seconds": round(time.monotonic() - started),
        "slowest_event_seconds": round(slowest),
        "slowest_rebuild_seconds": max(rebuilds, default=0),
        "done": dict(story.done + services.struck + Counter(rebuilds=len(rebuilds))),
        "violations": found | {"late": late, "unstaged_faults": story.unstaged},
    }


async def _opened(unsealer, value):
    """It keeps the bytes that were delivered, so that two deliveries are still compared whole."""
    return json.dumps(await unsealer.unseal(value) | {"as_delivered": value.decode()})


class Story:
    def __init__(self, cluster, services, client, seed, keys):
        self._cluster, self._services, self._client, self._keys = cluster, services, client, keys
        self._dice = random.Random(seed)
        self._faults = Faults(cluster, services, client, self._dice)
        self.events, self.deliveries, self.ended_at = [], [], {}
        self.server_faults, self.messages, self.unstaged = [], [], []
        self.done = Counter()
        self._has_read_all = asyncio.Event()

    async def strike(self, fault, count):
        with contextlib.suppress(TimeoutError):
            await until(self._is_working, _GIVE_UP_SECONDS)
            await until(self._has_caught_up, _GIVE_UP_SECONDS)
        if fault in OF_SOME_EVENTS:
            await self._hit_some_events(fault, count)
        else:
            wanted = self._services.writes + self._dice.randint(1, max(count // 3, 1))
            await self._publish(count)
            with contextlib.suppress(TimeoutError):
                await until(lambda: self._services.writes >= wanted, 10)
                self.done["faults_amid_writes"] += 1
            began = time.time()
            try:
                await getattr(self._faults, fault)()
            except (TimeoutError, RedisError, SteplineError) as error:
                # One fault that could not be staged must not cost an hour's evidence.
                self.unstaged.append(f"{fault}: {error!r}")
            self.server_faults += [(began, time.time())] * (fault in OF_SERVERS)
        self.done[fault] += 1

    def _has_caught_up(self):
        self._cluster.supervise()
        return len(self.events) - len(self.ended_at) <= _MOST_UNFINISHED

    async def _is_working(self):
        """So that a fault meets tasks, and not a worker that is still starting."""
        self._cluster.supervise()
        with contextlib.suppress(SteplineError):
            workers = await self._client._store.control("soak").workers()
            pid = self._cluster.workers[0].process.pid
            return any(
                f":{pid}:" in n and s["member"] and not s["held_up"] for n, s in workers.items()
            )

    async def _hit_some_events(self, fault, count):
        self._services.trouble = fault
        await self._publish(_EVENTS_HIT, is_unlucky=True)
        await self._publish(count)
        held_keys = set()

        def others_have_ended():
            self._cluster.supervise()
            waiting = [event for event in self.events if event["id"] not in self.ended_at]
            held_keys.update(event["key"] for event in waiting if is_hit(event, fault))
            return all(event["key"] in held_keys for event in waiting)

        with contextlib.suppress(TimeoutError):
            await until(others_have_ended, _GIVE_UP_SECONDS)
        self._services.trouble = None
        for event in self.events:
            if event["id"] not in self.ended_at and is_hit(event, fault):
                event["free_at"] = time.time()

    async def _publish(self, count, *, is_unlucky=False):
        dice, first = self._dice, len(self.events)
        events = [
            {
                "id": f"e{number}",
                "key": f"own{number}" if is_unlucky else f"k{dice.randrange(self._keys)}",
                "tenant": "unlucky" if is_unlucky else dice.choice(["one", "two"]),
                "needs_erp": is_unlucky or dice.random() < 0.1,
                "asks": dice.random() < 0.05,
                "sleeps": dice.random() < 0.1,
                "framework": number % 10 == 0,
            }
            for number in range(first, first + count)
        ]

        talk = (
            [] if is_unlucky else conversations.messages(dice, len(self.messages), -(-count // 5))
        )

        async def is_sent():
            with contextlib.suppress(SteplineError):
                async with contextlib.aclosing(Sender(self._cluster.kafka)) as sender:
                    records = [event_record("in", event, key=event["key"]) for event in events]
                    records += [event_record("talk", own, key=own["key"]) for own in talk]
                    return await sender.send_all(records)

        await until(is_sent)
        self.messages += talk
        self.events += [event | {"free_at": time.time()} for event in events]

    async def play_the_people(self):
        while True:
            await asyncio.sleep(0.5)
            with contextlib.suppress(SteplineError):
                for request in await self._client.requests():
                    with contextlib.suppress(SteplineError):
                        await self._answer(request)
                        self.done[request["kind"]] += 1
                for task in await self._client.tasks(agent="talks", status="waiting", limit=500):
                    if "the signal" in (task["why"] or ""):
                        await self._client.signal(task["task_id"], "go", by="soak")
                        self.done["signals"] += 1

    async def _answer(self, request):
        who, task_id = {"by": "soak", "request": request["id"]}, request["task_id"]
        if request["kind"] == "approval":
            self._services.note_approval(request["event_id"])
            return await self._client.approve(task_id, **who)
        arrivals = self._services.ledger[request["tool"], request["arguments"]["id"]]
        return await self._client.resolve(task_id, happened=bool(arrivals), result={"id": 0}, **who)

    async def read_outcomes(self):
        read_to = {}
        while True:
            with contextlib.suppress(KafkaError, SteplineError, TimeoutError):
                async with reading(self._cluster.kafka) as reader:
                    while True:
                        async with asyncio.timeout(10):
                            await self._read_new_outcomes(reader, read_to)
                        await asyncio.sleep(0.5)
            await asyncio.sleep(0.5)

    async def _read_new_outcomes(self, reader, read_to):
        is_at_rest = len(self.ended_at) >= len(self.events) and await self._is_at_rest(reader)
        bounds = await reader.bounds(["soak.outcomes"])
        ranges = {tp: range(read_to.get(tp.partition, 0), at.stop) for tp, at in bounds.items()}
        async for batch in reader.scan(ranges):
            for record in batch:
                self.deliveries.append(record.value)
                self.ended_at.setdefault(json.loads(record.value)["event_id"], time.time())
                read_to[record.partition] = record.offset + 1
        (self._has_read_all.set if is_at_rest else self._has_read_all.clear)()

    async def _is_at_rest(self, reader):
        """Whether nothing is left that could still write or deliver."""
        committed = await topics.group_offsets(reader.admin, "soak")
        committed |= await topics.group_offsets(reader.admin, "talks")
        ends = await reader.bounds(["in", "talk"])
        return all(
            tp in committed and committed[tp].offset == at.stop for tp, at in ends.items()
        ) and not any([await self._client.tasks(status=status, limit=1) for status in UNFINISHED])

    async def read_conversations(self):
        delivered = {topic: [] for topic in conversations.TOPICS}
        async with reading(self._cluster.kafka) as reader:
            async for batch in reader.scan(await reader.bounds(delivered)):
                for record in batch:
                    delivered[record.topic].append(record.value)
        return delivered

    async def come_to_rest(self):
        self._has_read_all.clear()
        moved_at, delivered = time.monotonic(), 0
        while not self._has_read_all.is_set() and time.monotonic() - moved_at < _GIVE_UP_SECONDS:
            self._cluster.supervise()
            if delivered != (delivered := len(self.deliveries)):
                moved_at = time.monotonic()
            await asyncio.sleep(0.5)
