"""Imports Stepline and its libraries once, and then forks a `python -m MODULE` for each connection.

Each fork ends as any interpreter does.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import tempfile
import threading

MODULES = [
    *("aiohttp.web", "cel", "jsonschema", "jwt", "prometheus_client", "rich.table", "ruamel.yaml"),
    *("uvloop", "stepline.consumers.worker", "stepline.operators.cli", "stepline.operators.client"),
]


def accept(path):
    """Returns only in a fork, with that fork's connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        print("listening", flush=True)
        while True:
            connection, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()


def watch(pid, connection):
    """Report the process's ID and then its status. Kill it if the test goes away first."""

    def kill_when_abandoned():
        with contextlib.suppress(OSError):
            connection.recv(1)
        os.kill(pid, signal.SIGKILL)

    try:
        threading.Thread(target=kill_when_abandoned, daemon=True).start()
        with contextlib.suppress(OSError):
            connection.sendall(b"%8d" % pid)
        connection.sendall(b"%8d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def become(module, arguments, cwd, environment, outputs):
    os.setsid()
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(opened := os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
        os.close(opened)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.argv = [module, *arguments]
    sys.path[:0] = [cwd, *environment["PYTHONPATH"].split(os.pathsep)]
    gc.enable()
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def main():
    gc.disable()
    for module in MODULES:
        importlib.import_module(module)
    sys.modules["stepline"].App.model_rebuild()  # Its validators are built at their first use.
    gc.freeze()  # Or each fork would copy all these pages, at its first collection.
    with accept(sys.argv[1]) as connection, connection.makefile() as lines:
        request = json.loads(lines.readline())
        if pid := os.fork():
            watch(pid, connection)
    become(**request)


if __name__ == "__main__":
    main()
