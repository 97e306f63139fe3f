"""Finds Redis, Java and Kafka's jars, and fetches into a cache whatever is missing."""

import asyncio
import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from stepline.schemas.errors import SteplineError
from stepline.schemas.support import describe

try:
    import filelock
    import platformdirs
    import rattler
except ImportError:
    raise SteplineError(
        "Local servers need Stepline's `local` extra. Install it again with [local] added, "
        'as in: pip install ".[local]"'
    ) from None

_HERE = Path(__file__).parent
_JAVA_PACKAGES = ["openjdk=21", "maven=3"]
_APICURIO = "2.3.1.Final"
_console = Console(stderr=True)


def cache_folder() -> Path:
    return Path(
        os.environ.get("STEPLINE_CACHE") or platformdirs.user_cache_dir("stepline")
    ).absolute()


def redis_server() -> Path:
    found = _on_path("redis-server", "--version", r"v=(\d+)", at_least=7)
    return found or conda_prefix("redis", ["redis-server>=8"]) / "bin" / "redis-server"


def java() -> Path:
    found = _on_path("java", "-version", r'version "(\d+)', at_least=17)
    return found or _own_java_home() / "bin" / "java"


def kafka_jars() -> Path:
    pom = _HERE / "pom.xml"
    folder = cache_folder() / f"kafka-{hashlib.sha256(pom.read_bytes()).hexdigest()[:12]}"
    with filling(folder) as empty:
        if empty:
            with tempfile.TemporaryDirectory() as scratch:
                shutil.copy(pom, scratch)
                goal = ["dependency:copy-dependencies", "-DincludeScope=runtime"]
                _run_maven("Apache Kafka", goal, Path(scratch), folder)
    return folder


def registry_jar() -> Path:
    folder = cache_folder() / f"apicurio-{_APICURIO}"
    with filling(folder) as empty:
        if empty:
            with tempfile.TemporaryDirectory() as scratch:
                artifact = f"io.apicurio:apicurio-registry-app:{_APICURIO}:tar.gz:all"
                goal = ["dependency:copy", f"-Dartifact={artifact}"]
                _run_maven("Apicurio Registry", goal, Path(scratch), folder)
            (archive,) = folder.glob("*.tar.gz")
            shutil.unpack_archive(archive, folder, filter="data")
            archive.unlink()
    return folder / f"apicurio-registry-app-{_APICURIO}-runner.jar"


def conda_prefix(name: str, specs: list[str]) -> Path:
    prefix = cache_folder() / name
    with filling(prefix) as empty:
        if empty:
            _console.print(f"Fetching {', '.join(specs)} from conda-forge into {prefix}")
            try:
                asyncio.run(_install(specs, prefix))
            except Exception as error:
                raise SteplineError(
                    f"Cannot fetch {', '.join(specs)}: {describe(error)}. Check the network, "
                    "or install it yourself so that it is on PATH."
                ) from None
    return prefix


def exclusive(folder: Path) -> contextlib.AbstractContextManager[object]:
    try:
        return filelock.FileLock(folder / "in-use.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise SteplineError(f"Other local servers are using {folder}. Stop them first.") from None


def _own_java_home() -> Path:
    return conda_prefix("java", _JAVA_PACKAGES) / "lib" / "jvm"


def _on_path(name: str, flag: str, version: str, at_least: int) -> Path | None:
    if path := shutil.which(name):
        answer = subprocess.run([path, flag], capture_output=True, text=True, check=False)
        match = re.search(version, answer.stdout + answer.stderr)
        if match and int(match[1]) >= at_least:
            return Path(path)
    return None


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[bool]:
    """True if the caller is to fill the folder. The marker is written last."""
    marker = folder / ".complete"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        empty = not marker.exists()
        if empty:
            shutil.rmtree(folder, ignore_errors=True)
        yield empty
        marker.touch()


async def _install(specs: list[str], prefix: Path) -> None:
    downloads = cache_folder() / "downloads"
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads, show_progress=sys.stderr.isatty())


def _run_maven(name: str, goal: list[str], project: Path, target: Path) -> None:
    environment = dict(os.environ)
    maven = shutil.which("mvn")
    if maven is None or shutil.which("java") != str(java()):
        home = _own_java_home()
        maven = str(home.parents[1] / "bin" / "mvn")
        environment["JAVA_HOME"] = str(home)
        environment["MAVEN_OPTS"] = f"{_trust(home, project)} {os.environ.get('MAVEN_OPTS', '')}"
    _console.print(f"Fetching {name} with Maven into {target}")
    errors = []
    with (
        _console.status("Starting Maven") as status,
        subprocess.Popen(
            [maven, "--batch-mode", "--strict-checksums", *goal, f"-DoutputDirectory={target}"],
            cwd=project,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process,
    ):
        for line in process.stdout or ():
            if jar := re.search(r"[\w.-]+\.jar", line):
                status.update(jar[0])
            if "ERROR" in line or not line.startswith("["):
                errors.append(line.strip())
    if process.returncode:
        raise SteplineError(
            f"Maven could not fetch {name}. Check the network, and the mirrors and proxies in "
            "~/.m2/settings.xml. It said: " + " ".join(errors[:3])
        )


def _trust(java_home: Path, scratch: Path) -> str:
    """Java ignores SSL_CERT_FILE, which is how Python users name their proxy's certificate."""
    if not (certificates := os.environ.get("SSL_CERT_FILE")):
        return ""
    arguments = [str(_HERE / "TrustStore.java"), certificates, "trusted.p12", "public"]
    if subprocess.run(
        [java_home / "bin" / "java", *arguments], cwd=scratch, check=False
    ).returncode:
        raise SteplineError(f"SSL_CERT_FILE names {certificates}, which is not a PEM file.")
    return "-Djavax.net.ssl.trustStore=trusted.p12 -Djavax.net.ssl.trustStorePassword=public"
