"""One test's own topic and namespace on real servers, with workers in or out of process."""

import asyncio
import contextlib
import itertools
import json
import os
import ssl
import sys
from pathlib import Path

import httpx
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.errors import GroupCoordinatorNotAvailableError

from stepline import App, Client, SteplineError
from stepline.consumers.worker import run_worker
from stepline.operators.local.processes import free_ports
from stepline.producers.kafka import topics
from stepline.producers.kafka.connection import client_options
from stepline.producers.kafka.sender import stop_producer
from tests.support import forking
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
# Each client would otherwise load every authority's certificate.
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class WorkerProcess(forking.ForkedChild):
    def lines(self, event):
        found = (json.loads(x) for x in self.log.read_text().split("\n")[:-1] if x.startswith("{"))
        return [line for line in found if line.get("event") == event]

    async def logs(self, event, count=1):
        def enough():
            self.check_alive()
            return len(self.lines(event)) >= count and self.lines(event)

        return await until(enough)

    def signal(self, number):
        self.process.send_signal(number)

    async def terminate(self):
        return await asyncio.to_thread(self.stop, 40)


class InProcessWorker:
    def __init__(self, app, listen):
        self._stop = asyncio.Event()
        self.task = asyncio.create_task(run_worker(app, list(app.agents), self._stop, listen))

    async def stop(self):
        self._stop.set()
        await self.task


class Stage:
    def __init__(self, folder):
        self.folder = folder
        self.kafka = os.environ["STEPLINE_KAFKA"]
        self.namespace = os.environ["STEPLINE_NAMESPACE"]
        self.topic = f"{self.namespace}.in"
        self._numbers = itertools.count()
        self._readers = {}
        self._created = False

    @contextlib.asynccontextmanager
    async def opened(self, *, tidy=False):
        async with contextlib.AsyncExitStack() as stack:
            self._stack = stack
            self.admin = await stack.enter_async_context(topics.admin_client(self.kafka))
            if tidy:
                stack.push_async_callback(self._delete_topics, self.admin)
            self.client = await stack.enter_async_context(Client())
            self.redis = self.client._store._client
            self.http = await stack.enter_async_context(httpx.AsyncClient(timeout=30, verify=_TLS))
            self.producer = await self.new_producer()
            yield self

    async def _delete_topics(self, admin):
        """Clients fetch the list of all topics, so those left behind slow every later test."""
        names = await topics.partition_counts(admin)
        if own := [name for name in names if name.startswith(self.namespace)]:
            await admin.delete_topics(own)

    async def new_producer(self, **options):
        producer = AIOKafkaProducer(
            **client_options(self.kafka), **{"enable_idempotence": True} | options
        )
        await producer.start()
        self._stack.push_async_callback(stop_producer, producer)
        return producer

    async def create_topic(self, partitions=1):
        if not self._created:
            self._created = True
            await topics.create_missing(self.admin, [self.topic], partitions)

    async def publish(self, *events, key=None, producer=None, **options):
        """Events are bytes, None or data. `key` is bytes, text, or a function of the event."""
        await self.create_topic()
        pending = []
        for event in events:
            value = (
                event if event is None or isinstance(event, bytes) else json.dumps(event).encode()
            )
            chosen = key(event) if callable(key) else key
            chosen = chosen.encode() if isinstance(chosen, str) else chosen
            pending.append(
                await (producer or self.producer).send(self.topic, value, chosen, **options)
            )
        await asyncio.gather(*pending)

    def bound(self, app):
        agents = {
            name: agent | ({"topics": [self.topic]} if agent.get("topics") else {})
            for name, agent in app["agents"].items()
        }
        sources = {
            kind: {name: source | {"topic": self.topic} for name, source in app[kind].items()}
            for kind in app.keys() & {"webhooks", "streams"}
        }
        return app | {"agents": agents} | sources

    def app_file(self, app):
        path = self.folder / f"app{next(self._numbers)}.json"
        path.write_text(json.dumps(self.bound(app)))
        return path

    async def run(self, app, listen=None):
        """Start a worker in this process."""
        await self.create_topic()
        worker = InProcessWorker(App.model_validate(self.bound(app)), listen)

        async def stop():
            if not worker.task.done():
                worker.task.cancel()
                assert (await asyncio.wait([worker.task], timeout=30))[0], "it does not stop"

        self._stack.push_async_callback(stop)
        return worker

    def command(self, *arguments, module="stepline", **environment):
        process = WorkerProcess(
            "The command",
            module,
            list(map(str, arguments)),
            self.folder / f"process{next(self._numbers)}.log",
            {"PYTHONPATH": str(ROOT), "STEPLINE_LOG_LEVEL": "info"} | environment,
        )
        # pytest shows what was printed only if the test fails.
        self._stack.callback(lambda: print(process.log, process.log.read_text()[-3000:]))
        self._stack.callback(process.stop, 0)
        return process

    async def spawn(self, app, *, holding=False, module="stepline", **environment):
        """Start a worker process, and wait until it is in the group."""
        await self.create_topic()
        module = "tests.support.holding_worker" if holding else module
        worker = self.command("run", self.app_file(app), module=module, **environment)
        await worker.logs("assigned", len(app["agents"]))
        return worker

    async def serve(self, command, app, *arguments, **environment):
        """Start a command that listens, and return it with its URL once it answers."""
        await self.create_topic()
        (port,) = free_ports(1)
        process = self.command(
            command, self.app_file(app), "--port", port, *arguments, **environment
        )

        async def answers():
            process.check_alive()
            with contextlib.suppress(httpx.TransportError):
                return (await self.http.get(f"http://127.0.0.1:{port}/livez")).is_success

        await until(answers)
        return process, f"http://127.0.0.1:{port}"

    async def replay(self, app, *arguments):
        """The report of `stepline replay`, once it has ended."""
        code, output, errors = await self.cli(
            "replay", self.app_file(app), *arguments, "--yes", "--json"
        )
        assert code == 0, errors
        return json.loads(output)[0]

    async def records(self, kind, agent="a"):
        """Every record that one of the agent's topics holds now."""
        topic = kind if kind.startswith(self.topic) else f"{self.namespace}.{agent}.{kind}"
        if topic not in self._readers:
            count = (await topics.partition_counts(self.admin)).get(topic)
            if not count:
                return []
            consumer = AIOKafkaConsumer(
                **client_options(self.kafka), auto_offset_reset="earliest", fetch_max_wait_ms=20
            )
            await self._stack.enter_async_context(consumer)
            consumer.assign([TopicPartition(topic, number) for number in range(count)])
            self._readers[topic] = (consumer, [])
        consumer, seen = self._readers[topic]
        for partition, end in (await consumer.end_offsets(list(consumer.assignment()))).items():
            while await consumer.position(partition) < end:
                consumer.resume(*consumer.assignment())
                for batch in (await consumer.getmany(timeout_ms=100)).values():
                    seen += batch
        consumer.pause(*consumer.assignment())  # Or it would fetch fifty times a second, for good.
        return seen

    async def messages(self, kind, count=0, agent="a"):
        async def enough():
            return len(await self.records(kind, agent)) >= count

        await until(enough)
        return [json.loads(record.value) for record in await self.records(kind, agent)]

    async def outcomes(self, count=0, agent="a", seconds=60):
        """By event ID, once that many events have one."""
        found = {}

        async def enough():
            found.update({m["event_id"]: m for m in await self.messages("outcomes", agent=agent)})
            return len(found) >= count

        await until(enough, seconds)
        return found

    async def outcome(self):
        (only,) = (await self.outcomes(1)).values()
        return only

    async def committed(self):
        try:
            offsets = await self.admin.list_consumer_group_offsets(f"{self.namespace}.a")
        except GroupCoordinatorNotAvailableError:
            return {}
        return {partition.partition: found.offset for partition, found in offsets.items()}

    async def lag_is_zero(self):
        async with AIOKafkaConsumer(**client_options(self.kafka)) as consumer:
            count = (await topics.partition_counts(self.admin))[self.topic]
            ends = await consumer.end_offsets([TopicPartition(self.topic, n) for n in range(count)])

        async def caught_up():
            return await self.committed() == {tp.partition: end for tp, end in ends.items()}

        await until(caught_up)

    async def task(self, event_id, condition=lambda task: True, **fields):
        """The event's task, once it has these fields and meets the condition."""

        async def matches():
            try:
                task = await self.client.task((await self.client.find(event_id))[0])
            except SteplineError:
                return None
            return fields.items() <= task.items() and condition(task) and task

        return await until(matches)

    async def requests(self, count=1):
        async def enough():
            found = await self.client.requests()
            return len(found) >= count and found

        return await until(enough)

    async def held_up(self, words, agent="a"):
        """What `stepline agents` says holds the agent up, once that has these words."""

        async def says():
            found = [
                r for a in await self.client.agents() if a["agent"] == agent for r in a["held_up"]
            ]
            return any(words in reason for reason in found) and found

        return await until(says)

    async def cli(self, *arguments, **options):
        return await run_cli(*arguments, cwd=self.folder, **options)


async def run_cli(*arguments, cwd, stdin=b"", **environment):
    """The exit status, standard output and standard error of one command."""
    about = (list(map(str, arguments)), cwd, os.environ | {"PYTHONPATH": str(ROOT)} | environment)
    code, output, errors = await (_run_piped(stdin, *about) if stdin else forking.run(*about))
    assert b"Traceback" not in errors, errors.decode()
    return code, output.decode(), errors.decode()


async def _run_piped(stdin, arguments, cwd, environment):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "stepline", *arguments, cwd=cwd, env=environment, **pipes
    )
    try:
        output, errors = await process.communicate(stdin)
    finally:
        if process.returncode is None:
            process.kill()
    return process.returncode, output, errors
