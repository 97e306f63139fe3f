"""Measures other durable runtimes on Stepline's workloads.

This module and `servers` run in Stepline's environment. `driver` runs as a script in the peers'
own environment, which has no Stepline, so it and its modules import each other by bare name.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import filelock

from stepline.operators.local.processes import Child
from stepline.operators.local.programs import cache_folder

from . import servers

__all__ = ["PEERS", "WORKLOADS", "measure"]

PEERS = ("dbos", "langgraph", "temporal")
WORKLOADS = ("steps", "agent", "lone")

_HERE = Path(__file__).absolute().parent
# LangSmith reads these before its other switches, so they win over the caller's settings.
_NO_TRACING = {"LANGSMITH_TRACING_V2": "false", "LANGSMITH_TRACING": "false"}


def measure(peer: str, workload: str, *, runs: int, repeats: int, url: str = "") -> dict[str, Any]:
    """Returns `version`, `rates`, `cpu_ms`, `peak_mb` and `p50_ms`, which only `lone` fills.

    `url` is the server of the model and the tool, which only `agent` needs.
    """
    if peer not in PEERS or workload not in WORKLOADS:
        raise ValueError(f"Choose a peer from {PEERS} and a workload from {WORKLOADS}.")
    if runs < 1 or repeats < 1:
        raise ValueError("runs and repeats must be at least 1.")
    if workload == "agent" and not url:
        raise ValueError("The agent workload needs the url of its model and tool server.")
    python = _python()
    server = servers.temporal if peer == "temporal" else servers.postgres
    with tempfile.TemporaryDirectory(prefix="stepline-peer-") as scratch:
        folder = Path(scratch)
        report = folder / "report.json"
        with server(folder) as address:
            worker = Child(
                f"The {peer} worker",
                [python, _HERE / "driver.py", peer, workload, str(runs), str(repeats), report],
                folder / "worker.log",
                {**_NO_TRACING, "PEER_SERVER": address, "PEER_URL": url.rstrip("/")},
            )
            try:
                if worker.process.wait():
                    worker.check_alive()  # Raises, with the end of the log.
            finally:
                worker.stop(0)
        return dict(json.loads(report.read_text()))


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
