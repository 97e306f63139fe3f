"""Child processes that end with their parent, even if that is killed."""

import atexit
import itertools
import os
import random
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from stepline.schemas.errors import SteplineError

_START_SECONDS = 90
_LOG_LINES_SHOWN = 8
# Below those that the system hands out, so that none is taken while its server is starting.
_PORTS = range(12_000, 30_000)
_MOST_RESERVED = 200
_reserved: deque[socket.socket] = deque()


def free_ports(count: int) -> list[int]:
    candidates = random.SystemRandom().sample(_PORTS, 1000)
    return list(itertools.islice(filter(_reserve, candidates), count))


def _reserve(port: int) -> bool:
    """A server takes seconds to bind. Holding its number in UDP keeps other callers off it."""
    holder = socket.socket(type=socket.SOCK_DGRAM)
    try:
        holder.bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        holder.close()
        return False
    _reserved.append(holder)
    if len(_reserved) > _MOST_RESERVED:
        _reserved.popleft().close()
    return True


@atexit.register
def _release_ports() -> None:
    while _reserved:
        _reserved.pop().close()


class Child:
    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        log: Path,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self.log = log
        with log.open("ab") as output:
            # Its own session keeps Ctrl-C from reaching it before we stop things in order.
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=log.parent,
                env={**os.environ, **(environment or {})},
                start_new_session=True,
            )
        # The pipe closes when this process ends, however it ends.
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", f"read -r _; kill -9 {self.process.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            raise self._failure(f"ended with status {self.process.returncode}")

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """If this raises, the process has been stopped."""
        deadline = time.monotonic() + _START_SECONDS
        try:
            while not ready():
                if self.process.poll():
                    self.check_alive()
                if time.monotonic() > deadline:
                    raise self._failure(f"was not ready after {_START_SECONDS} s")
                time.sleep(0.05)
        except BaseException:
            self.stop(0)
            raise

    def wait_for_log(self, text: str) -> None:
        self.wait_until(lambda: text in self.log.read_text(errors="replace"))

    def _failure(self, what: str) -> SteplineError:
        lines = self.log.read_text(errors="replace").splitlines()
        tail = [line for line in lines if not line.startswith("\tat ")][-_LOG_LINES_SHOWN:]
        return SteplineError("\n".join([f"{self.name} {what}. Its last words:", *tail]))

    def stop(self, grace_seconds: float = 15) -> int:
        """Ask it to end, and kill it after the grace period. With none, kill it at once."""
        try:
            if grace_seconds:
                self.process.terminate()
                self.process.wait(grace_seconds)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.process.kill()
            self._watchdog.kill()
            self._watchdog.communicate()
        return self.process.wait()
