"""Runs short commands in forks of a process that has imported the slow libraries already.

Stepline's own modules are imported afresh. Workers and servers are never started this way.
"""

import asyncio
import multiprocessing.connection
import os
import runpy
import sys
import tempfile
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *("aiokafka.admin", "click", "httpx_aiohttp", "jsonschema", "pydantic.main"),
        *("redis.asyncio", "ruamel.yaml", "structlog"),
    ]
)


def _become_stepline(arguments, cwd, environment, outputs):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["stepline", *arguments]
    sys.path[:0] = [str(cwd), environment["PYTHONPATH"]]
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    runpy.run_module("stepline", run_name="__main__")


async def run(arguments, cwd, environment):
    """The exit status, standard output and standard error. Standard input is empty."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("output", "errors")]
        process = _FORKS.Process(
            target=_become_stepline, args=(arguments, cwd, environment, outputs)
        )
        process.start()
        try:
            await asyncio.to_thread(multiprocessing.connection.wait, [process.sentinel])
        finally:
            if process.is_alive():
                process.kill()
        return process.exitcode, *(path.read_bytes() for path in outputs)
