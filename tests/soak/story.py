"""Publishes events while faults strike, plays the people, and has the checker judge the end."""

import asyncio
import contextlib
import json
import random
import time
from collections import Counter

from aiokafka.errors import KafkaError

from stepline import Client, SteplineError
from stepline.operators.local.processes import free_ports
from stepline.producers.kafka import topics
from stepline.producers.kafka.reader import reading
from stepline.producers.kafka.sender import Sender
from stepline.producers.outgoing import event_record
from stepline.producers.serving import listening
from stepline.state.store import UNFINISHED
from tests.soak import checker
from tests.soak.faults import WEIGHTS, Cluster
from tests.soak.services import Services

_GIVE_UP_SECONDS = 40


def choose_faults(count, seed):
    """Each kind at least once."""
    dice = random.Random(seed)
    faults = [*WEIGHTS, *dice.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count)][:count]
    dice.shuffle(faults)
    return faults


async def soak(folder, tasks, faults, seed, without="", say=lambda _: None):
    dice, (port,), started = random.Random(seed), free_ports(1), time.monotonic()
    events = [
        {
            "id": f"e{n}",
            "key": f"k{dice.randrange(tasks // 5)}",
            "asks": dice.random() < 0.05,
            "sleeps": dice.random() < 0.1,
        }
        for n in range(tasks)
    ]
    services, done = Services(random.Random(seed)), Counter()
    environment = {"SOAK_URL": f"http://127.0.0.1:{port}", "SOAK_WITHOUT": without}
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(listening(services.routes(), "127.0.0.1", port))
        cluster = await stack.enter_async_context(
            Cluster(folder, dice, services, environment).running()
        )
        kafka = cluster.kafka.address
        async with topics.admin_client(kafka) as admin:
            await topics.create_missing(admin, ["in"], 6)
        client = await stack.enter_async_context(
            Client(cluster.environment["STEPLINE_REDIS"], kafka=kafka, namespace="")
        )
        people = asyncio.create_task(_play_the_people(client, cluster, services, done))
        stack.callback(people.cancel)
        share = -(-tasks // len(faults))
        for number, fault in enumerate(faults):
            cluster.supervise()
            await _until_working(client, cluster)
            await _publish(kafka, events[number * share : (number + 1) * share])
            done["faults_amid_writes"] += await _until_writing(
                services, dice.randint(1, max(share // 3, 1))
            )
            await getattr(cluster, fault)()
            done[fault] += 1
            say(f"{number + 1} of {len(faults)}: {fault}")
        deliveries = await _outcomes(cluster, client, tasks, say)
    ledger = {" ".join(name): arrivals for name, arrivals in services.ledger.items()}
    (folder / "ledger.json").write_text(json.dumps(ledger))
    found = checker.violations(events, services.ledger, deliveries)
    return {
        "tasks": tasks,
        "seconds": round(time.monotonic() - started),
        "done": dict(done + services.struck),
        "violations": found,
    }


async def _until_working(client, cluster):
    """So that a fault meets tasks, and not a worker that is still starting."""
    deadline = time.monotonic() + _GIVE_UP_SECONDS
    while time.monotonic() < deadline:
        cluster.supervise()
        with contextlib.suppress(SteplineError):
            workers = await client._store.control("soak").workers()
            own = [
                s for name, s in workers.items() if f":{cluster.workers[0].process.pid}:" in name
            ]
            if own and "--mode recover" not in str(own):
                return
        await asyncio.sleep(0.1)


async def _until_writing(services, count):
    wanted, deadline = services.writes + count, time.monotonic() + 10
    while services.writes < wanted and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    return services.writes >= wanted


async def _publish(kafka, events):
    async with contextlib.aclosing(Sender(kafka)) as sender:
        await sender.send_all(event_record("in", event, key=event["key"]) for event in events)


async def _play_the_people(client, cluster, services, done):
    while True:
        await asyncio.sleep(0.5)
        with contextlib.suppress(SteplineError):
            if not await client._store.loss_detector("soak", "on-call").is_intact():
                command = cluster.start(
                    "replay", "tests.soak.worker:app", "--mode", "recover", "--yes"
                )
                try:
                    while command.process.poll() is None:
                        await asyncio.sleep(0.1)
                finally:
                    done["recoveries"] += command.stop(0) == 0
            for request in await client.requests():
                with contextlib.suppress(SteplineError):
                    await _answer(client, services, request)
                    done[request["kind"]] += 1


async def _answer(client, services, request):
    who = {"by": "soak", "request": request["id"]}
    if request["kind"] == "approval":
        services.note_approval(request["event_id"])
        return await client.approve(request["task_id"], **who)
    arrivals = services.ledger[request["tool"], request["event_id"]]
    return await client.resolve(
        request["task_id"], happened=bool(arrivals), result={"id": 0}, **who
    )


async def _outcomes(cluster, client, tasks, say):
    """Reads until nothing is left that could still write or deliver, or until nothing moves."""
    deliveries, ended, read_to, moved_at = [], set(), {}, time.monotonic()
    at_rest = False
    async with reading(cluster.kafka.address) as reader:
        while not at_rest and time.monotonic() - moved_at < _GIVE_UP_SECONDS:
            cluster.supervise()
            with contextlib.suppress(KafkaError, SteplineError):
                at_rest = len(ended) == tasks and await _is_at_rest(reader, client)
                bounds = await reader.bounds(["soak.outcomes"])
                async for batch in reader.scan(
                    {tp: range(read_to.get(tp, 0), at.stop) for tp, at in bounds.items()}
                ):
                    deliveries += [record.value for record in batch]
                    ended |= {json.loads(record.value)["event_id"] for record in batch}
                    moved_at = time.monotonic()
                read_to = {tp: at.stop for tp, at in bounds.items()}
            say(f"{len(ended)} of {tasks} ended")
            await asyncio.sleep(1)
    return deliveries


async def _is_at_rest(reader, client):
    committed = await topics.group_offsets(reader.admin, "soak")
    ends = await reader.bounds(["in"])
    return all(committed[tp].offset == at.stop for tp, at in ends.items()) and not any(
        [await client.tasks(status=status, limit=1) for status in UNFINISHED]
    )
