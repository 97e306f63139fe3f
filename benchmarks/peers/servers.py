"""The peers' servers. Each lives in the given folder, listens on loopback and gives its address."""

import contextlib
import os
import platform
import pwd
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from stepline.operators.local.processes import Child, free_ports
from stepline.operators.local.programs import cache_folder, conda_prefix, filling

RESTATE_VERSION = "1.8.1"
_RESTATE_SETTINGS = """\
disable-telemetry = true
disable-prometheus = true
log-filter = "warn"
listen-mode = "tcp"
bind-ip = "127.0.0.1"
advertised-host = "127.0.0.1"
bind-address = "127.0.0.1:{node}"
advertised-address = "http://127.0.0.1:{node}"
# The default of 24 is for larger machines. Fewer put more steps into each write to the disk.
default-num-partitions = 1
rocksdb-perf-level = "disable"
[ingress]
bind-address = "127.0.0.1:{ingress}"
[admin]
bind-address = "127.0.0.1:{admin}"
disable-web-ui = true
[worker.storage]
rocksdb-disable-statistics = true
[log-server]
rocksdb-disable-statistics = true
# The default, spelled out because the comparison rests on it.
rocksdb-disable-wal-fsync = false
"""
_POSTGRES_SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    # The defaults, spelled out because the comparison rests on them.
    "fsync": "on",
    "synchronous_commit": "on",
    # Room for the whole data set, and no checkpoint forced in the middle of a repeat.
    "shared_buffers": "512MB",
    "max_wal_size": "4GB",
}
# Replaces itself with the program, so that Child's signals reach that.
_AS_USER = (
    "import os, sys; _, uid, gid, *command = sys.argv; "
    "os.setgroups([]); os.setgid(int(gid)); os.setuid(int(uid)); os.execv(command[0], command)"
)


@contextlib.contextmanager
def postgres(folder: Path) -> Iterator[str]:
    # Postgres refuses to run as root. Other users cannot read root's cache, and the programs hold
    # their own path, so root installs them in the folder, from the cached downloads.
    root = os.geteuid() == 0
    prefix = conda_prefix(str(folder / "programs") if root else "postgres", ["postgresql=18"])
    home = folder / "postgres"
    home.mkdir(mode=0o700)
    password = secrets.token_hex(16)
    (home / "password").write_text(password)
    launcher: list[str] = []
    if root:
        nobody = pwd.getpwnam("nobody")
        launcher = [sys.executable, "-c", _AS_USER, str(nobody.pw_uid), str(nobody.pw_gid)]
        folder.chmod(0o711)
        for path in (home, home / "password"):
            os.chown(path, nobody.pw_uid, nobody.pw_gid)
        os.sync()  # Or the programs would be flushed during the measurement.

    log = home / "postgres.log"
    options = ["--username=postgres", "--pwfile=password", "--auth=scram-sha-256"]
    options += ["--encoding=UTF8", "--locale=C"]
    initdb = Child("initdb", [*launcher, prefix / "bin" / "initdb", *options, "data"], log)
    initdb.wait_until(lambda: initdb.process.poll() == 0)
    initdb.stop(0)

    (port,) = free_ports(1)
    settings = [f"--{name}={value}" for name, value in _POSTGRES_SETTINGS.items()]
    command = [*launcher, prefix / "bin" / "postgres", "-D", "data", "-p", str(port), *settings]
    with _running(Child("Postgres", command, log), "ready to accept connections"):
        yield f"postgresql://postgres:{password}@127.0.0.1:{port}/postgres"


@contextlib.contextmanager
def temporal(folder: Path) -> Iterator[str]:
    program = conda_prefix("temporal", ["temporalio-cli=1.7"]) / "bin" / "temporal"
    (port,) = free_ports(1)
    options = [
        "--headless",
        "--ip=127.0.0.1",
        f"--port={port}",
        "--db-filename=temporal.db",
        # SQLite's fastest mode that still syncs every commit.
        "--sqlite-pragma=journal_mode=WAL",
        "--sqlite-pragma=synchronous=FULL",
        "--dynamic-config-value=system.enableEagerWorkflowStart=true",
        "--dynamic-config-value=system.enableActivityEagerExecution=true",
    ]
    server = Child(
        "Temporal",
        [program, "server", "start-dev", *options],
        folder / "temporal.log",
        {"TEMPORAL_VERSION_CHECK_DISABLED": "1"},
    )
    with _running(server, "Metrics:"):
        yield f"127.0.0.1:{port}"


@contextlib.contextmanager
def restate(folder: Path) -> Iterator[str]:
    """Gives two addresses with a space between them: for tasks, and for administration."""
    node, ingress, admin = free_ports(3)
    settings = _RESTATE_SETTINGS.format(node=node, ingress=ingress, admin=admin)
    (folder / "restate.toml").write_text(settings)
    command = [_restate_program(), "--no-logo", "--config-file=restate.toml"]
    server = Child("Restate", command, folder / "restate.log", {"DO_NOT_TRACK": "1"})
    server.wait_until(lambda: _listens(admin) and _listens(ingress))
    try:
        yield f"http://127.0.0.1:{ingress} http://127.0.0.1:{admin}"
    finally:
        server.stop(0)


def _restate_program() -> Path:
    # The makers' package for this platform. The general one adds one that reports installs.
    processor = "x64" if platform.machine() == "x86_64" else "arm64"
    package = f"@restatedev/restate-server-{sys.platform}-{processor}"
    folder = cache_folder() / f"restate-{RESTATE_VERSION}"
    with filling(folder) as empty:
        if empty:
            if not (npm := shutil.which("npm")):
                raise RuntimeError("Restate's server comes from npm. Install Node.js first.")
            folder.mkdir()
            options = ["--ignore-scripts", "--no-audit", "--no-fund", f"--prefix={folder}"]
            command = [npm, "install", *options, f"{package}@{RESTATE_VERSION}"]
            subprocess.run(command, stdout=sys.stderr, check=True)
    return folder / "node_modules" / package / "bin" / "restate-server"


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@contextlib.contextmanager
def _running(server: Child, ready: str) -> Iterator[None]:
    server.wait_for_log(ready)
    try:
        yield
    finally:
        server.stop()
