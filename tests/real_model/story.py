"""Runs the tickets example, kills its worker after a write, and lets another finish."""

import contextlib
import io
import os
import signal
import uuid

from stepline import SteplineError
from tests.real_model import checker
from tests.real_model.services import Services
from tests.support.apps import example
from tests.support.stage import Stage
from tests.support.waiting import until

# A small model can ramble, and one slow core serves all the tasks in turn.
_MODEL_OVERRIDE = {"max_output_tokens": 120, "timeout_seconds": 900, "options": {"temperature": 0}}
_GIVE_UP_SECONDS = 300
_RESULTS = {"refund": {"id": "r-0"}, "update_ticket": {}, "mail": {"message_id": "<0@example.com>"}}


def definition():
    app = example("tickets")
    # Its tickets have one message each, so nobody would answer a question.
    app["agents"] = {"a": (support := app["agents"]["a"])}
    support["model"] |= _MODEL_OVERRIDE
    for name in ("wait_for_answer", "ask_fraud_team"):
        support["tools"].remove(name)
        del app["tools"][name]
    # The tests' short lease could lapse while the model takes the CPU.
    del app["worker"]
    return app


async def play(folder, addresses, model_url, api, tickets, say):
    os.environ.update(addresses, STEPLINE_NAMESPACE=f"t{uuid.uuid4().hex[:10]}")
    # The stage prints its logs at the end, which is meant for pytest.
    with contextlib.redirect_stdout(io.StringIO()):
        async with Stage(folder).opened() as stage:
            return await _Story(stage, model_url, api, tickets, say).play()


class _Story:
    def __init__(self, stage, model_url, api, tickets, say):
        self._stage, self._api, self._tickets, self._say = stage, api, tickets, say
        # Each worker has its own, so that it is certain who sent a request.
        self._first, self._second = Services(model_url), Services(model_url)

    async def play(self):
        stage, first, second = self._stage, self._first, self._second
        await stage.publish(*self._tickets, key=lambda ticket: ticket["customer"])
        # A task asks the model again only once the results of its calls are journaled.
        first.holds = lambda ticket: any(ticket == written for written, _ in first.writes)
        async with first.running():
            worker = await self._work(first)
            worker.signal(signal.SIGKILL)
            await worker.terminate()
        at_kill = await self._tasks()
        if first.held:
            self._say(f"Killed worker {worker.process.pid} while it worked on {first.held}")
        async with second.running():
            worker = await self._work(second)
            # A clean stop delivers whatever is left, so that a second outcome would show.
            await worker.terminate()
        return checker.Evidence(
            api=self._api,
            event_ids=[ticket["message_id"] for ticket in self._tickets],
            deliveries=[record.value for record in await stage.records("outcomes")],
            first=first,
            second=second,
            at_kill=at_kill,
            at_end=await self._tasks(),
        )

    async def _work(self, services):
        """Runs a worker until a request is held, every ticket has ended, or nothing moves."""
        worker = await self._stage.spawn(definition(), MODEL_API=self._api, **services.environment)
        self._say(f"Started worker {worker.process.pid}")
        turns = 0

        async def is_over():
            return services.held or len(await self._stage.outcomes()) >= len(self._tickets)

        async def has_moved():
            worker.check_alive()
            await self._play_the_person()
            return len(worker.lines("model turn")) > turns or await is_over()

        while not await is_over():
            try:
                await until(has_moved, _GIVE_UP_SECONDS)
            except TimeoutError:
                self._say(f"Nothing moved for {_GIVE_UP_SECONDS} s. The worker's last words:")
                self._say("\n".join(worker.log.read_text().splitlines()[-3:]))
                break
            turns = len(worker.lines("model turn"))
        return worker

    async def _play_the_person(self):
        """Approves any refund, and looks up a write that the kill left in doubt."""
        client = self._stage.client
        for request in await client.requests():
            task_id, tool, ticket = request["task_id"], request["tool"], request["event"]["ticket"]
            who = {"by": "real-model", "request": request["id"]}
            if request["kind"] != "unknown_write":
                await client.approve(task_id, **who)
                self._say(f"Approved the {tool} of {ticket}")
                continue
            arrived = (self._first.writes + self._second.writes)[ticket, tool]
            known = checker.tools_sent((await client.task(task_id))["journal"])[tool]
            # "It did not happen" is refused until the write can no longer arrive.
            with contextlib.suppress(SteplineError):
                await client.resolve(
                    task_id, happened=arrived > known, result=_RESULTS[tool], **who
                )
                self._say(f"Resolved the {tool} of {ticket}, which was in doubt")

    async def _tasks(self):
        client = self._stage.client
        names = {ticket["message_id"]: ticket["ticket"] for ticket in self._tickets}
        return {
            names[task["event_id"]]: await client.task(task["task_id"])
            for task in await client.tasks(limit=len(names))
        }
