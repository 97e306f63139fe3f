"""DBOS on Postgres. It commits each step's result before the workflow goes on."""

import contextlib
from collections.abc import AsyncIterator

import work
from dbos import DBOS, SetWorkflowID

PACKAGE = "dbos"

_CONNECTIONS = 20  # Its default.

_produce = DBOS.step()(work.produce)
_ask_model = DBOS.step()(work.ask_model)
_call_tool = DBOS.step()(work.call_tool)


@DBOS.workflow()
async def _steps(run_id: str) -> work.Json:
    return await work.steps(run_id, _produce)


@DBOS.workflow()
async def _agent(run_id: str) -> work.Json:
    return await work.agent(run_id, _ask_model, _call_tool)


@contextlib.asynccontextmanager
async def worker(address: str, agent: bool) -> AsyncIterator[work.Run]:
    workflow = _agent if agent else _steps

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
