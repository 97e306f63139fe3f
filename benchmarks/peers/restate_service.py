"""Restate's worker: restate_service WORKLOAD PORT.

It is served over HTTP/2, so a task is one stream and is not replayed at each step. The server has
each step's result in its log before the handler goes on.
"""

import logging
import sys
from functools import partial

import restate
import uvloop
from restate.serde import JsonSerde

from . import work

# Naming the format spares it a look at the function's signature in every step.
_OPTIONS = restate.RunOptions(serde=JsonSerde(), max_attempts=1)


def _service(workload: str) -> restate.Service:
    service = restate.Service("bench")

    @service.handler()
    async def run(context: restate.Context, run_id: str) -> dict:
        if workload not in work.CHATS:
            produce = partial(context.run_typed, "produce", work.produce, _OPTIONS)
            return await work.steps(run_id, produce)
        model = partial(context.run_typed, "model", work.ask_model, _OPTIONS)
        tool = partial(context.run_typed, "tool", work.call_tool, _OPTIONS)
        return await work.agent(workload, run_id, model, tool)

    return service


if __name__ == "__main__":
    workload, port = sys.argv[1:]
    # No other peer writes a line for each task.
    logging.getLogger("uvicorn.access").addFilter(lambda _: False)
    work.tune_collector()
    uvloop.run(restate.serve(restate.app([_service(workload)]), host="127.0.0.1", port=int(port)))
