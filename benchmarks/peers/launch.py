"""Installs the peers, and measures one of them in a process of its own."""

import contextlib
import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import filelock

from benchmarks import calls
from stepline.operators.local.processes import Child, free_ports
from stepline.operators.local.programs import cache_folder

from . import servers

_RUNTIMES = ("restate", "dbos", "langgraph", "temporal")
BY_WORKLOAD = {
    **dict.fromkeys(("steps", "lone"), _RUNTIMES),
    **dict.fromkeys(("agent", "support"), ("bare", *_RUNTIMES)),
    "pydantic-ai": ("bare", "dbos", "temporal"),
}
_SERVERS = {
    "restate": servers.restate,
    "dbos": servers.postgres,
    "langgraph": servers.postgres,
    "temporal": servers.temporal,
    "bare": lambda _: contextlib.nullcontext(""),
}
PEERS = tuple(_SERVERS)

_HERE = Path(__file__).absolute().parent
# LangSmith reads these before its other switches, so they win over the caller's settings.
_NO_TRACING = {"LANGSMITH_TRACING_V2": "false", "LANGSMITH_TRACING": "false"}


def measure(peer: str, workload: str, url: str, scale: float) -> dict[str, Any]:
    """Returns the report of `driver`. `url` is the server of the model and the tools."""
    python = _python()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stepline-peer-")))
        environment = _NO_TRACING | {"PYTHONPATH": str(_HERE.parents[1]), "BENCH_URL": url}
        environment["PEER_SERVER"] = stack.enter_context(_SERVERS[peer](folder))

        def start(module: str, *arguments: str) -> Child:
            command = [python, "-m", f"{__package__}.{module}", *arguments]
            child = Child(f"The {module} of {peer}", command, folder / f"{module}.log", environment)
            stack.callback(child.stop, 0)
            return child

        if peer == "restate":
            # Its server pushes work to the worker, so the driver is only the load.
            (port,) = free_ports(1)
            service = start("restate_service", workload, str(port))
            service.wait_for_log("running on")
            environment["PEER_SERVICE"] = f"http://127.0.0.1:{port}"
            environment["PEER_WORKER_PID"] = str(service.process.pid)
        calls.take(url)
        driver = start("driver", peer, workload, str(scale), "report.json")
        if driver.process.wait():
            driver.check_alive()  # Raises, with the end of the log.
        report = dict(json.loads((folder / "report.json").read_text()))
    report["calls"] = calls.verify(url, workload, report["tasks_in_all"], peer)
    if peer == "restate":
        report["version"] += f", server {servers.RESTATE_VERSION}"
    return report


def _python() -> Path:
    lock = _HERE / "requirements.lock"
    digest = hashlib.sha256(lock.read_bytes() + sys.version.encode()).hexdigest()
    folder = cache_folder() / f"peers-{digest[:12]}"
    python, marker = folder / "bin" / "python", folder / ".complete"
    with filelock.FileLock(f"{folder}.lock"):
        if not marker.exists():
            print(f"Installing the peers into {folder}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            install = ["install", "--quiet", "--disable-pip-version-check", "--no-deps", "-r"]
            subprocess.run([python, "-m", "pip", *install, lock], check=True)
            marker.touch()
    return python
