"""Replaces the old workers one by one, while events flow and tasks are in every state."""

import asyncio
import contextlib
import itertools
import json
import random
import signal
import sys
import time
from collections import Counter
from datetime import UTC, datetime

import httpx
from standardwebhooks import Webhook

from benchmarks import before
from stepline import Client, SteplineError
from stepline.operators.local.processes import Child, free_ports
from stepline.producers.kafka import topics
from stepline.producers.kafka.reader import reading
from stepline.producers.kafka.sender import Sender
from stepline.producers.outgoing import event_record
from stepline.producers.serving import listening
from stepline.state.store import UNFINISHED
from tests.support.stage import ROOT
from tests.support.waiting import until
from tests.upgrade import verdict
from tests.upgrade.app import AGENTS, SECRET
from tests.upgrade.services import Services

_PATIENCE_SECONDS = 120
_KEYS = 300
# How many tasks each worker must end before it counts as having worked beside another.
_SHARE = 60
# For each state: what its events ask for, and its tasks' status with a part of the reason.
_STATES = {
    "sleeping": ({}, "waiting", "sleeping"),
    "approval": ({"asks": True}, "waiting", "approval"),
    "approval_in_a_loop": ({"asks": True, "agent": "loop"}, "waiting", "approval"),
    "job": ({"calls": "job"}, "waiting", "waiting for job"),
    "callback": ({"calls": "callback"}, "waiting", "waiting for job"),
    "in_doubt": ({}, "waiting", "unknown_write"),
    "failed": ({"calls": "broken"}, "failed", ""),
    "cancelled": ({"asks": True}, "waiting", "approval"),
    "with_memory": ({}, "completed", ""),
}
_PER_STATE = 4
_OLD_OPERATOR = """
import asyncio, sys, stepline
async def act():
    async with stepline.Client() as client:
        await client.pause("paused", by="check")
        for task_id in sys.argv[1:]:
            await client.cancel(task_id, by="check")
asyncio.run(act())
"""


async def wait(condition):
    return await until(condition, _PATIENCE_SECONDS)


async def upgrade(servers, rate, without, say):
    (port,), services, began = free_ports(1), Services(), time.monotonic()
    kafka = servers.kafka.address
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(listening(services.routes(), "127.0.0.1", port))
        stack.callback(services.holds.clear)
        reader = await stack.enter_async_context(reading(kafka))
        await topics.create_missing(reader.admin, AGENTS, 6)
        client = Client(servers.redis.url, kafka=kafka, namespace="")
        story = Story(
            Fleet(servers, f"http://127.0.0.1:{port}", without, stack),
            services,
            await stack.enter_async_context(client),
            await stack.enter_async_context(contextlib.aclosing(Sender(kafka))),
            lambda line: say(f"{time.monotonic() - began:3.0f} s: {line}"),
        )
        await story.play(rate, reader)
        delivered = []
        names = [f"{agent}.outcomes" for agent in AGENTS]
        async for batch in reader.scan(await reader.bounds(names)):
            delivered += (record.value for record in batch)
    return {
        "from": before.RELEASE,
        "seconds": round(time.monotonic() - began),
        "events": len(services.events),
        **story.figures,
        **verdict.of(services, delivered, story.killed, story.resumed_at),
    }


class Fleet:
    def __init__(self, servers, url, without, stack):
        self._folder, self._url, self._stack = servers.folder, url, stack
        (old := servers.folder / "old").mkdir(exist_ok=True)
        self._sources = {"old": before._check_out(old), "new": ROOT / "src"}
        self._environment = servers.environment | {"STEPLINE_NAMESPACE": ""}
        self._environment |= {"STEPLINE_LOG_LEVEL": "warning", "UPGRADE_WITHOUT": without}
        self.running = {}

    def python(self, name, *arguments):
        """The name begins with the release."""
        own = {"PYTHONPATH": f"{self._sources[name[:3]]}:{ROOT}"}
        own |= self._environment | {"UPGRADE_URL": f"{self._url}/{name}"}
        child = Child(name, [sys.executable, *arguments], self._folder / f"{name}.log", own)
        self._stack.callback(child.stop, 0)
        return child

    def start(self, name, command="run", *options):
        module = "tests.upgrade.app"
        self.running[name] = self.python(name, "-m", module, command, f"{module}:app", *options)

    async def watch(self):
        while True:
            for child in self.running.values():
                child.check_alive()
            await asyncio.sleep(0.5)


class Story:
    def __init__(self, fleet, services, client, sender, say):
        self._fleet, self._services, self._client, self._sender = fleet, services, client, sender
        self._say, self._dice = say, random.Random(1)
        self._staged, self._undecided = [], set()
        self._ingest_ports = dict(zip(("old", "new"), free_ports(2), strict=True))
        self._is_flowing = True
        self.killed, self.resumed_at = set(), 0
        self.figures = {"states": Counter(), "side_by_side": [], "decided": Counter()}

    async def play(self, rate, reader):
        async with asyncio.TaskGroup() as group:
            chores = [group.create_task(c) for c in (self._fleet.watch(), self._play_the_people())]
            flow = group.create_task(self._flow(rate))
            await self._roll()
            self._is_flowing = False
            await flow
            # What is still open after this is for the verdict to name.
            with contextlib.suppress(TimeoutError):
                await wait(lambda: self._is_at_rest(reader))
            for chore in chores:
                chore.cancel()

    async def _roll(self):
        fleet = self._fleet
        fleet.start("old1")
        fleet.start("old2")
        fleet.start("old-ingest", "ingest", "--port", str(self._ingest_ports["old"]))
        await self._work_together("old1", "old2")
        await self._stage()
        fleet.start("new1")
        await self._work_together("old1", "old2", "new1")
        await self._free(self._staged[::2], "old")
        await self._stop("old1", signal.SIGTERM)
        await self._work_together("old2", "new1")
        await self._stop("new1", signal.SIGKILL)
        log = fleet.running["old2"].log
        await wait(lambda: "left to a newer release" in log.read_text())
        await self._work_together("old2")
        fleet.start("new2")
        await self._work_together("old2", "new2")
        await self._stop("old2", signal.SIGKILL)
        fleet.start("new3")
        await asyncio.to_thread(fleet.running.pop("old-ingest").stop)
        fleet.start("new-ingest", "ingest", "--port", str(self._ingest_ports["new"]))
        await self._work_together("new2", "new3")
        await self._free(self._staged[1::2], "new")
        self.resumed_at = self._services.endings[-1].number
        await self._client.resume("paused", by="check")
        await self._work_together("new2", "new3")

    async def _publish(self, *wishes):
        events = []
        for wish in wishes:
            name = f"event-{len(self._services.events)}"
            usual = {"id": name, "key": name, "agent": "handler", "state": ""}
            events.append(usual | {"asks": False, "sleeps": 0, "calls": ""} | wish)
            self._services.events[name] = events[-1]
            if events[-1]["state"] in _STATES:
                self._undecided.add(name)
        await self._sender.send_all(event_record(e["agent"], e, key=e["key"]) for e in events)
        return events

    async def _flow(self, rate):
        began, dice = time.monotonic(), self._dice
        for number in itertools.count():
            if not self._is_flowing:
                return
            agent = dice.choice(["handler", "handler", "loop"])
            wish = {"agent": agent, "key": f"{agent}{dice.randrange(_KEYS)}"}
            wish |= {"asks": dice.random() < 0.05, "sleeps": 0.5 * (dice.random() < 0.1)}
            await self._publish(wish)
            await asyncio.sleep(began + number / rate - time.monotonic())

    async def _work_together(self, *workers):
        """Until each has ended its share of tasks, all in the same stretch of time."""

        def ended_since(start):
            return Counter(arrival.worker for arrival in self._services.endings[start:])

        async def each_has_ended(count):
            start = len(self._services.endings)
            await wait(lambda: all(ended_since(start)[name] >= count for name in workers))
            return ended_since(start)

        await each_has_ended(1)
        ended = await each_has_ended(_SHARE // len(workers))
        self.figures["side_by_side"].append({name: ended[name] for name in workers})
        self._say(f"ended by each: {self.figures['side_by_side'][-1]}")

    async def _reach(self, state, events, status, reason=""):
        async def is_there():
            with contextlib.suppress(SteplineError):
                task = await self._client.task(*await self._client.find(event["id"]))
                event["task_id"] = task["task_id"]
                said = [task["why"] or "", *(request["kind"] for request in task["requests"])]
                return task["status"] == status and reason in " ".join(said)

        for event in events:
            try:
                await wait(is_there)
            except TimeoutError:
                raise AssertionError(f"{event['id']} never reached the state {state}.") from None
        self.figures["states"][state] = len(events)

    async def _stage(self):
        by_state = {}
        for state, (wish, *_) in _STATES.items():
            naps = [(state == "sleeping") * 30 * (n + 1) for n in range(_PER_STATE)]
            by_state[state] = await self._publish(
                *(wish | {"state": state, "sleeps": seconds} for seconds in naps)
            )
            self._staged += by_state[state]
        for state, (_, status, reason) in _STATES.items():
            await self._reach(state, by_state[state], status, reason)
        heads = [e for s in ("approval", "approval_in_a_loop", "callback") for e in by_state[s]]
        queued = await self._publish(
            *({"agent": e["agent"], "key": e["key"], "state": "queued"} for e in heads * 2)
        )
        await self._reach("queued", queued, "queued", "same key")

        cancelled = by_state["cancelled"]
        operator = self._fleet.python(
            "old-operator", "-c", _OLD_OPERATOR, *(event["task_id"] for event in cancelled)
        )
        await asyncio.to_thread(operator.wait_until, lambda: operator.process.poll() == 0)
        await self._reach("cancelled", cancelled, "cancelled")

        async def is_paused():
            workers = await self._client._store.control("paused").workers()
            return len(workers) == 2 and all(status["held_up"] for status in workers.values())

        await wait(is_paused)
        paused = await self._publish(*[{"agent": "paused", "key": "p", "state": "paused"}] * 10)
        self.figures["states"]["paused"] = len(paused)
        self._say(f"the old workers have tasks in every state: {dict(self.figures['states'])}")

    async def _stop(self, worker, how):
        """It has reads and writes in flight when the signal comes."""
        services = self._services
        for tool in ("plain", "read"):
            services.holds.add(place := (worker, tool))
            await wait(lambda place=place: services.held.count(place) >= 3)
        child = self._fleet.running.pop(worker)
        child.process.send_signal(how)
        if how == signal.SIGKILL:
            self.killed.add(worker)
            await asyncio.to_thread(child.process.wait)
        services.holds.clear()
        await wait(lambda: child.process.poll() is not None)
        assert child.process.returncode == (-how if worker in self.killed else 0), worker
        in_flight = sum(name == worker for name, _ in services.held)
        self.figures["states"][f"running_at_{how.name}_of_{worker}"] = in_flight
        self._say(f"{how.name} ended {worker}, with {in_flight} calls in flight")

    async def _free(self, events, ingest):
        for event in events:
            self._services.freed.add(event["id"])
            if event["state"] == "failed":
                await self._client.retry(event["task_id"], by="check")
            elif event["state"] == "callback":
                await wait(lambda event=event: self._call_back(event, ingest))
            elif event["state"] == "with_memory":
                await self._publish({"key": event["key"], "state": "after_memory"})
            if event["state"] != "cancelled":
                self._undecided.discard(event["id"])

    async def _call_back(self, event, ingest):
        body, now = json.dumps({"id": event["id"]}), datetime.now(UTC)
        headers = {"webhook-id": event["id"], "webhook-timestamp": str(int(now.timestamp()))}
        headers["webhook-signature"] = Webhook(SECRET).sign(event["id"], now, body)
        url = f"http://127.0.0.1:{self._ingest_ports[ingest]}/jobs/callback"
        with contextlib.suppress(httpx.ConnectError):
            async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
                return (await http.post(url, content=body, headers=headers)).raise_for_status()

    async def _play_the_people(self):
        while True:
            await asyncio.sleep(0.5)
            requests = []
            with contextlib.suppress(SteplineError):  # No worker has started yet.
                requests = await self._client.requests()
            for request in requests:
                if request["event_id"] not in self._undecided:
                    with contextlib.suppress(SteplineError):
                        await self._answer(request)
                        self.figures["decided"][request["kind"]] += 1

    async def _answer(self, request):
        who, task_id = {"by": "check", "request": request["id"]}, request["task_id"]
        if request["kind"] == "approval":
            self._services.note_approval(request["event_id"])
            return await self._client.approve(task_id, **who)
        arrivals = self._services.ledger[request["tool"], request["event_id"]]
        return await self._client.resolve(task_id, happened=bool(arrivals), result={"id": 0}, **who)

    async def _is_at_rest(self, reader):
        """Whether nothing is left that could still write or deliver."""
        committed = {}
        for agent in AGENTS:
            committed |= await topics.group_offsets(reader.admin, agent)
        ends = {tp: at.stop for tp, at in (await reader.bounds(AGENTS)).items() if at}
        return all(
            tp in committed and committed[tp].offset == end for tp, end in ends.items()
        ) and not any([await self._client.tasks(status=status, limit=1) for status in UNFINISHED])
