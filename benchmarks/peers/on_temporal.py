"""Temporal's development server, with local activities.

Local activities are its fastest steps, and less durable than the other peers': their results reach
the server together when the workflow task ends, so a crash before that repeats finished steps.
The development server on SQLite says little about a production cluster.
"""

import contextlib
from collections.abc import AsyncIterator
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.worker import PollerBehaviorAutoscaling, UnsandboxedWorkflowRunner, Worker

from . import work

PACKAGE = "temporalio"

_QUEUE = "bench"
# A busy worker can miss the default of 10 s for a workflow task, and would then repeat its work.
_PATIENCE = timedelta(seconds=120)
_ACTIVITIES = [activity.defn(step) for step in (work.produce, work.ask_model, work.call_tool)]


def _local(step: Any, *arguments: Any) -> Any:
    return workflow.execute_local_activity(
        step,
        args=arguments,
        start_to_close_timeout=_PATIENCE,
        # As with the other peers, a failed step fails the measurement.
        retry_policy=RetryPolicy(maximum_attempts=1),
    )


@workflow.defn
class Steps:
    @workflow.run
    async def run(self, run_id: str) -> work.Json:
        return await work.steps(run_id, partial(_local, work.produce))


@workflow.defn
class Agent:
    @workflow.run
    async def run(self, chat: str, run_id: str) -> work.Json:
        model, tool = partial(_local, work.ask_model), partial(_local, work.call_tool)
        return await work.agent(chat, run_id, model, tool)


@contextlib.asynccontextmanager
async def worker(address: str, workload: str) -> AsyncIterator[work.Run]:
    async with running(
        await Client.connect(address),
        *((Agent, workload) if workload in work.CHATS else (Steps,)),
        activities=_ACTIVITIES,
        no_remote_activities=True,
        max_concurrent_local_activities=work.IN_FLIGHT,
    ) as run:
        yield run


@contextlib.asynccontextmanager
async def running(
    client: Client, flow: Any, *arguments: str, **options: Any
) -> AsyncIterator[work.Run]:
    async def run(run_id: str) -> work.Json:
        return await client.execute_workflow(
            flow.run,
            args=[*arguments, run_id],
            task_timeout=_PATIENCE,
            id=run_id,
            task_queue=_QUEUE,
            # The first workflow task comes back with the reply, without passing through the queue.
            request_eager_start=True,
        )

    async with Worker(
        client,
        task_queue=_QUEUE,
        workflows=[flow],
        # The sandbox imports the workflow's module anew for each run and adds no durability.
        workflow_runner=UnsandboxedWorkflowRunner(),
        # A slot for every run, and as many again for pollers: an eager start needs a free one.
        max_concurrent_workflow_tasks=2 * work.IN_FLIGHT,
        # Turns off the deadlock detector, which takes a wait for a busy core for a deadlock.
        debug_mode=True,
        # Past this, the server would make the worker replay a workflow that it still has.
        sticky_queue_schedule_to_start_timeout=_PATIENCE,
        # What Temporal's guide to worker performance recommends.
        workflow_task_poller_behavior=PollerBehaviorAutoscaling(),
        **options,
    ):
        yield run
