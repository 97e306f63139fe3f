"""The Pydantic AI agent on DBOS, through Pydantic AI's own integration."""

from contextlib import AbstractAsyncContextManager

from dbos import DBOS
from pydantic_ai.durable_exec.dbos import DBOSDurability

from . import on_dbos, pydantic_agent, work

PACKAGE = on_dbos.PACKAGE

# The integration makes steps of model requests, and leaves function tools to their author.
_AGENT = pydantic_agent.build([DBOSDurability()], lambda name, tool: DBOS.step(name=name)(tool))


@DBOS.workflow()
async def _desk(run_id: str) -> work.Json:
    return await pydantic_agent.run(_AGENT, run_id)


def worker(address: str, workload: str) -> AbstractAsyncContextManager[work.Run]:
    return on_dbos.running(address, _desk)
