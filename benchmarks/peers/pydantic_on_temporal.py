"""The Pydantic AI agent on Temporal, through Pydantic AI's own integration.

That runs turns and tools as ordinary activities, and has no option for local ones.
"""

import contextlib
from collections.abc import AsyncIterator

from pydantic_ai.durable_exec.temporal import PydanticAIPlugin, TemporalDurability
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import PollerBehaviorAutoscaling

from . import on_temporal, pydantic_agent, work

PACKAGE = on_temporal.PACKAGE
# With as many as the others have, its server falls behind and the rate halves.
IN_FLIGHT = 40

_AGENT = pydantic_agent.build([TemporalDurability()])


@workflow.defn
class Desk:
    __pydantic_ai_agents__ = (_AGENT,)

    @workflow.run
    async def run(self, run_id: str) -> work.Json:
        return await pydantic_agent.run(_AGENT, run_id)


@contextlib.asynccontextmanager
async def worker(address: str, workload: str) -> AsyncIterator[work.Run]:
    async with on_temporal.running(
        await Client.connect(address, plugins=[PydanticAIPlugin()]),
        Desk,
        max_concurrent_activities=2 * work.IN_FLIGHT,
        activity_task_poller_behavior=PollerBehaviorAutoscaling(),
    ) as run:
        yield run
