"""The demo from start to verdict."""

import asyncio
import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import orjson
import uvloop
from aiohttp import web
from aiokafka import AIOKafkaConsumer
from pydantic import ValidationError

from stepline.agents.models import routes
from stepline.operators.client import Client
from stepline.operators.console.server import serving
from stepline.operators.local.processes import Child, free_ports
from stepline.operators.local.servers import Servers, local_servers
from stepline.producers.files.publishing import publish_all
from stepline.producers.kafka import topics
from stepline.producers.outgoing import event_record
from stepline.schemas.definitions import Model, load_app
from stepline.schemas.errors import SteplineError
from stepline.tools.downstream.transport import Transport

from . import tickets as ticket_source
from . import verdict
from .services import Services

_STAND_IN = "openai:rule-based-stand-in"
_APP = Path(__file__).parent / "app.yaml"
_PARTITIONS = 4
# A short run is slowed down, so that there is something to watch.
_SHORT_RUN = 1000
_TAKEOVERS_SHOWN = 5
_PROGRESS_SECONDS = 5
_PAUSED_SECONDS = 20
_GIVE_UP_SECONDS = 180

Say = Callable[[str], None]


def run_demo(
    say: Say,
    report: Callable[[verdict.Verdict], None],
    events: Path | None,
    model: str | None,
    base_url: str | None,
    console: bool,
) -> bool:
    """Whether every promise held."""
    tickets = ticket_source.load(events)
    real_model = _real_model(model, base_url)
    say(f"Model: {model or 'a rule-based stand-in served over HTTP, not a language model'}.")
    say("Starting Kafka and Redis ...")
    with local_servers() as servers:
        story = _Story(say, servers, tickets, real_model)
        try:
            uvloop.run(story.tell(report, console))
        except KeyboardInterrupt:
            if story.verdict is None:
                raise
        return story.verdict is not None and story.verdict.clean


def _real_model(name: str | None, base_url: str | None) -> dict[str, str]:
    if name is None:
        if base_url:
            raise SteplineError("--base-url needs --model.")
        return {}
    settings = {"name": name}
    if base_url:
        settings |= {"base_url": base_url, "api_key": os.environ.get("MODEL_KEY", "")}
    try:
        routes.connect(Model.model_validate(settings), Transport())
    except ValidationError as error:
        raise SteplineError(f"Cannot use this model: {error.errors()[0]['msg']}") from None
    return {
        "DEMO_MODEL": name,
        "DEMO_MODEL_URL": base_url or "",
        "DEMO_MODEL_KEY": settings.get("api_key", ""),
    }


class _Story:
    def __init__(
        self, say: Say, servers: Servers, tickets: list[dict[str, Any]], real_model: dict[str, str]
    ) -> None:
        self._say = say
        self._servers = servers
        self._tickets = tickets
        self._real_model = real_model
        self._short = len(tickets) < _SHORT_RUN
        self._services = Services(delay_seconds=0.05 if self._short else 0)
        self._client = Client(servers.redis.url, kafka=servers.kafka.address, namespace="")
        self.verdict: verdict.Verdict | None = None
        self._workers: dict[int, Child] = {}
        self._outcomes: dict[str, dict[str, Any]] = {}
        self._orphans: dict[str, Any] = {}
        self._counts = Counter(workers_killed=0, tasks_taken_over=0, approvals=0, unknown_writes=0)

    async def tell(self, report: Callable[[verdict.Verdict], None], console: bool) -> None:
        kafka = self._servers.kafka.address
        async with topics.admin_client(kafka) as admin:
            await topics.create_missing(admin, ["tickets", "support.outcomes"], _PARTITIONS)
        outcomes = AIOKafkaConsumer(
            "support.outcomes", bootstrap_servers=kafka, auto_offset_reset="earliest"
        )
        async with self._client, outcomes, self._services_and_workers(console):
            started = time.monotonic()
            records = (event_record("tickets", t, key=t["customer"]) for t in self._tickets)
            await publish_all(kafka, records)
            self._say(
                f"Published {len(self._tickets) - 1} tickets, and one that asks for a refund."
            )
            await self._watch(outcomes)
            self.verdict = await verdict.check(
                self._client,
                self._services.ledger,
                [ticket["id"] for ticket in self._tickets],
                self._outcomes,
                seconds=round(time.monotonic() - started, 1),
                **self._counts,
            )
            report(self.verdict)
            if console:
                self._say("The console stays up. Ctrl-C stops everything.")
                await asyncio.Event().wait()

    @contextlib.asynccontextmanager
    async def _services_and_workers(self, console: bool) -> AsyncIterator[None]:
        runner = web.AppRunner(self._services.routes(), access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        (port,) = free_ports(1)
        await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
        environment = self._servers.environment | {
            "STEPLINE_NAMESPACE": "",
            "STEPLINE_LOG_LEVEL": "info",
            "DEMO_URL": f"http://127.0.0.1:{port}",
            "DEMO_IN_FLIGHT": "10" if self._short or self._real_model else "100",
            "DEMO_MODEL": _STAND_IN,
            "DEMO_MODEL_URL": f"http://127.0.0.1:{port}/model",
            "DEMO_MODEL_KEY": "",
        }
        command = [sys.executable, "-m", "stepline", "run", str(_APP)]
        try:
            for name in "AB":
                log = self._servers.folder / f"worker-{name}.log"
                worker = Child(f"Worker {name}", command, log, environment | self._real_model)
                self._workers[worker.process.pid] = worker
                await asyncio.to_thread(worker.wait_for_log, '"assigned"')
                self._say(f"{worker.name} (process {worker.process.pid}) has joined the group.")
            async with contextlib.AsyncExitStack() as stack:
                if console:
                    os.environ.update(environment | self._real_model)
                    served = serving(load_app(_APP), self._client, "127.0.0.1", *free_ports(1))
                    self._say(f"The console is at {await stack.enter_async_context(served)}")
                yield
        finally:
            for worker in self._workers.values():
                worker.stop(0)
            await runner.cleanup()

    async def _watch(self, outcomes: AIOKafkaConsumer) -> None:
        reported_at = moved_at = time.monotonic()
        while len(self._outcomes) < len(self._tickets):
            await asyncio.sleep(0.1)
            for messages in (await outcomes.getmany()).values():
                moved_at = time.monotonic()
                self._outcomes |= {(o := orjson.loads(m.value))["event_id"]: o for m in messages}
            await self._kill_when_due()
            await self._show_takeovers()
            await self._play_the_person()
            for worker in self._workers.values():
                worker.check_alive()
            now = time.monotonic()
            if now - reported_at > _PROGRESS_SECONDS:
                reported_at = now
                self._say(f"  {len(self._outcomes)} of {len(self._tickets)} done")
                if now - moved_at > _PAUSED_SECONDS:
                    await self._stop_if_paused()
            if now - moved_at > _GIVE_UP_SECONDS:
                return
        await self._show_takeovers()
        if not self._counts["workers_killed"]:
            self._say("The work ended before a kill, so nothing was shown. Give it more tickets.")

    async def _stop_if_paused(self) -> None:
        for task in await self._client.tasks(status="running"):
            if "unavailable" in (task["why"] or ""):
                raise SteplineError(f"The workers have paused, because {task['why']}")

    async def _kill_when_due(self) -> None:
        services = self._services
        if services.killed.is_set():
            return
        if services.refunding_task:
            await asyncio.sleep(0.3)  # More writes arrive meanwhile, and are caught in flight too.
            owner = (await self._client.task(services.refunding_task))["owner"]
            moment = "The refund has reached the server, but its reply is still on the way."
        elif self._real_model and len(self._outcomes) >= len(self._tickets) // 2:
            # A real model may never ask for the refund.
            running = await self._client.tasks(status="running", limit=1)
            owner, moment = running and running[0]["owner"], "Half of the tickets are done."
        else:
            return
        if not owner:
            return
        victim = self._workers.pop(int(owner.split(":")[-2]))
        victim.stop(0)
        services.killed.set()
        self._counts["workers_killed"] += 1
        running = await self._client.tasks(status="running", limit=1000)
        self._orphans = {task["task_id"]: task for task in running if task["owner"] == owner}
        self._say(f"{moment}\nSIGKILL to {victim.name}, with {len(self._orphans)} tasks under way.")

    async def _show_takeovers(self) -> None:
        (survivor, *_) = self._workers.values()
        for task_id, before in list(self._orphans.items()):
            task = await self._client.task(task_id)
            if not task["takeovers"] or task["status"] == "ready":
                return
            del self._orphans[task_id]
            self._counts["tasks_taken_over"] += 1
            if self._counts["tasks_taken_over"] <= _TAKEOVERS_SHOWN:
                place = f"after {before['step']}" if before["step"] else "from its start"
                self._say(f"  {survivor.name} goes on with {task['event_id']} {place}")

    async def _play_the_person(self) -> None:
        for request in await self._client.requests():
            call = (
                f"{request['tool']}({orjson.dumps(request['arguments'], default=float).decode()})"
            )
            who = {"by": "demo", "request": request["id"]}
            if request["kind"] == "approval":
                self._say(f"{call} waits for approval. The demo approves it.")
                await self._client.approve(request["task_id"], **who)
                self._counts["approvals"] += 1
                continue
            result = self._services.ledger.results.get(request["idempotency_key"])
            # "It did not happen" is refused until the write has settled.
            with contextlib.suppress(SteplineError):
                await self._client.resolve(
                    request["task_id"], happened=bool(result), result=result, **who
                )
                self._say(
                    f"{call} has an unknown result, so it was not sent again. The demo looks at "
                    f"the ledger and answers: it {'happened' if result else 'did not happen'}."
                )
                self._counts["unknown_writes"] += 1
