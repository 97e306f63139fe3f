"""Starts commands and workers as forks of `fork_server.py`. Each saves a second of imports."""

import asyncio
import contextlib
import itertools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from stepline.operators.local.processes import Child
from tests.support.sharing import shared

# Forks keep their server's hash seed. A worker and its successor must not agree on a set's order.
_SERVERS = 2
_turns = itertools.cycle(range(_SERVERS))


@contextlib.contextmanager
def fork_server(_number):
    with tempfile.TemporaryDirectory() as folder:
        path, program = f"{folder}/forks", Path(__file__).with_name("fork_server.py")
        server = Child(
            "The fork server", [sys.executable, "-P", program, path], Path(folder, "log")
        )
        server.wait_for_log("listening")
        try:
            yield path
        finally:
            server.stop(0)


class Fork:
    """A `python -m MODULE` with empty standard input, and the methods of a Popen."""

    def __init__(self, module, arguments, cwd, environment, outputs, *, in_turn=False):
        self.returncode = None
        self._reading = threading.Lock()
        for path in outputs:
            path.touch()
        request = {"module": module, "arguments": arguments, "cwd": cwd, "outputs": outputs}
        request["environment"] = dict(environment)
        path = shared(fork_server, next(_turns) if in_turn else 0)
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.connect(path)
        self._connection.sendall(json.dumps(request, default=str).encode() + b"\n")
        self.pid = self._number()

    def _number(self):
        return int(self._connection.recv(8, socket.MSG_WAITALL))

    def _has_news(self, seconds):
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        return poller.poll(None if seconds is None else seconds * 1000)

    def poll(self):
        with self._reading:
            if self.returncode is None and self._has_news(0):
                self.returncode = self._number()
                self._connection.close()
        return self.returncode

    def wait(self, timeout=None):
        with contextlib.suppress(ValueError):  # Closed, because the status is known.
            self._has_news(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def stop(self, grace_seconds=15):
        """As `Child.stop`."""
        try:
            if grace_seconds:
                self.send_signal(signal.SIGTERM)
                self.wait(grace_seconds)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.send_signal(signal.SIGKILL)
        return self.wait()


class ForkedChild(Child):
    def __init__(self, name, module, arguments, log, environment):
        self.name, self.log = name, log
        environment = os.environ | environment
        self.process = Fork(module, arguments, log.parent, environment, [log, log], in_turn=True)

    def stop(self, grace_seconds=15):
        return self.process.stop(grace_seconds)


async def run(arguments, cwd, environment):
    """The exit status, standard output and standard error of `stepline`."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("output", "errors")]
        process = Fork("stepline", arguments, Path(cwd).absolute(), environment, outputs)
        try:
            await asyncio.to_thread(process.wait)
        finally:
            process.stop(0)
        return process.returncode, *(path.read_bytes() for path in outputs)
