"""Checks at the stand-in server that a system made every call of its tasks, and only once."""

import http.client
import json

_DESK = {"turns": 4, "reads": 2, "writes": 1}
_PER_TASK = {
    "agent": {"turns": 4, "reads": 3},
    "support": _DESK,
    "pydantic-ai": _DESK,
    "concurrent": {"turns": 3, "reads": 1, "writes": 1},
}


def take(url: str) -> dict[str, int]:
    """The calls since this was last asked."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
    try:
        connection.request("DELETE", "/calls")
        return dict(json.load(connection.getresponse()))
    finally:
        connection.close()


def verify(url: str, workload: str, tasks: int, system: str) -> dict[str, int]:
    expected = {kind: each * tasks for kind, each in _PER_TASK.get(workload, {}).items()}
    if (seen := take(url)) != expected:
        raise RuntimeError(f"In {tasks} tasks, {system} made the calls {seen}, not {expected}.")
    return seen
