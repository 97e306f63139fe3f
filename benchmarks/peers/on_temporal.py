"""Temporal's development server, with local activities.

Local activities are its fastest steps, and less durable than the other peers': their results reach
the server together when the workflow task ends, so a crash before that repeats finished steps.
The development server on SQLite says little about a production cluster.
"""

import contextlib
from collections.abc import AsyncIterator
from datetime import timedelta
from functools import partial

import work
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.worker import PollerBehaviorAutoscaling, UnsandboxedWorkflowRunner, Worker

PACKAGE = "temporalio"

_QUEUE = "bench"
_ACTIVITIES = [activity.defn(step) for step in (work.produce, work.ask_model, work.call_tool)]

_local = partial(
    workflow.execute_local_activity,
    start_to_close_timeout=timedelta(seconds=60),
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
    async def run(self, run_id: str) -> work.Json:
        model, tool = partial(_local, work.ask_model), partial(_local, work.call_tool)
        return await work.agent(run_id, model, tool)


@contextlib.asynccontextmanager
async def worker(address: str, agent: bool) -> AsyncIterator[work.Run]:
    client = await Client.connect(address)

    async def run(run_id: str) -> work.Json:
        return await client.execute_workflow(
            Agent.run if agent else Steps.run,
            run_id,
            id=run_id,
            task_queue=_QUEUE,
            # The first workflow task comes back with the reply, without passing through the queue.
            request_eager_start=True,
        )

    async with Worker(
        client,
        task_queue=_QUEUE,
        workflows=[Steps, Agent],
        activities=_ACTIVITIES,
        no_remote_activities=True,
        # The sandbox imports the workflow's module anew for each run and adds no durability.
        workflow_runner=UnsandboxedWorkflowRunner(),
        # A slot for every run, and as many again for pollers: an eager start needs a free one.
        max_concurrent_workflow_tasks=2 * work.IN_FLIGHT,
        max_concurrent_local_activities=work.IN_FLIGHT,
        # What Temporal's guide to worker performance recommends.
        workflow_task_poller_behavior=PollerBehaviorAutoscaling(),
    ):
        yield run
