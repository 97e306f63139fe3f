"""DBOS on Postgres. It commits each step's result before the workflow goes on."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial

from dbos import DBOS, SetWorkflowID

from . import work

PACKAGE = "dbos"

_CONNECTIONS = 20  # Its default.

_produce = DBOS.step()(work.produce)
_ask_model = DBOS.step()(work.ask_model)
_call_tool = DBOS.step()(work.call_tool)


@DBOS.workflow()
async def _steps(run_id: str) -> work.Json:
    return await work.steps(run_id, _produce)


@DBOS.workflow()
async def _agent(chat: str, run_id: str) -> work.Json:
    return await work.agent(chat, run_id, _ask_model, _call_tool)


def worker(address: str, workload: str) -> contextlib.AbstractAsyncContextManager[work.Run]:
    return running(address, partial(_agent, workload) if workload in work.CHATS else _steps)


@contextlib.asynccontextmanager
async def running(address: str, workflow: work.Run) -> AsyncIterator[work.Run]:
    async def run(run_id: str) -> work.Json:
        # Called directly, which is as durable as a queue and spares its polling.
        with SetWorkflowID(run_id):
            return await workflow(run_id)

    DBOS(
        config={
            "name": "bench",
            "system_database_url": address,
            "enable_otlp": False,
            "log_level": "WARNING",
            # Queries run on threads, unlimited by default; more than the pool serves only contend.
            "sys_db_pool_size": _CONNECTIONS,
            "max_executor_threads": _CONNECTIONS,
            # Spares a round trip each time that a connection leaves the pool.
            "db_engine_kwargs": {"pool_pre_ping": False},
        }
    )
    DBOS.launch()
    try:
        yield run
    finally:
        DBOS.destroy()
