"""What a pause and a commit must not lose to a race."""

import asyncio
from types import SimpleNamespace

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import CommitFailedError

from stepline.consumers.dispatch.quarantine import Quarantine
from stepline.schemas.support.logs import SILENT
from stepline.state.runs.activity import Activity
from tests.support.apps import app
from tests.support.waiting import until


def a_run():
    journal = SimpleNamespace(explain=lambda *_, **__: asyncio.sleep(0))
    journal.claim = SimpleNamespace(task_id="task")
    return type("Run", (), {"journal": journal, "log": SILENT, "activity": Activity(journal)})


async def test_a_pause_holds_for_a_run_that_waits_behind_a_suspect():
    quarantine, suspect, waiting = Quarantine(), a_run(), a_run()

    async def enter():
        async with quarantine.enter(waiting, 0, 0):
            return waiting.activity.handing_over

    async with quarantine.enter(suspect, 3, 1):
        entering = asyncio.create_task(enter())
        await asyncio.sleep(0)
        assert not entering.done()
        waiting.activity.handing_over = True
    assert await entering


async def test_work_that_moves_no_offset_is_vouched_for_even_if_a_commit_fails(stage, monkeypatch):
    async def handle(task):
        await task.sleep(86_400)

    await stage.publish({"id": "e"})
    await stage.run(app(handler=handle, event_id="/id"))
    task_id = (await stage.task("e", status="waiting"))["task_id"]
    commit, committed, failures = AIOKafkaConsumer.commit, [], []

    async def failing_after_the_task(consumer, offsets):
        if (await stage.client.task(task_id))["status"] == "cancelled":
            if len(failures) < 3:
                failures.append(offsets)
                raise CommitFailedError
            committed.append(offsets)
        await commit(consumer, offsets)

    await stage.lag_is_zero()
    monkeypatch.setattr(AIOKafkaConsumer, "commit", failing_after_the_task)
    await stage.client.cancel(task_id, by="ops")
    await until(lambda: committed, 10)
