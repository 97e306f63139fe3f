"""A schema registry on loopback. It keeps its schemas in memory."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import httpx

from . import programs
from .processes import Child, free_ports


class RegistryServer:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{port}/apis/ccompat/v6"
        command = [str(programs.java()), "-Xmx400m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
        command += ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}"]
        command += ["-Dquarkus.oidc.tenant-enabled=false", "-jar", str(programs.registry_jar())]
        self.child = Child("The schema registry", command, folder / "registry.log")

    def answers(self) -> bool:
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/subjects", trust_env=False).is_success
        return False


@contextlib.contextmanager
def local_registry(folder: Path) -> Iterator[RegistryServer]:
    server = RegistryServer(folder)
    try:
        server.child.wait_until(server.answers)
        yield server
    finally:
        server.child.stop(0)
