"""Asks a person, and parks the task until the answer is there."""

from typing import Any

from stepline.schemas.support import clock
from stepline.state.runs.run import Run, Wait


async def record(run: Run, path: str, expires_at: int | None, **request: Any) -> None:
    """Journal a question, unless it has been asked. The worker announces it."""
    if not run.journal.get(path):
        times = {
            "asked_at": clock.to_text(run.journal.now_ms()),
            "expires_at": clock.to_text(expires_at) if expires_at else None,
        }
        await run.record(path, "request", {"id": path, **request, **times})


async def answer(run: Run, path: str, why: str) -> tuple[dict[str, Any], Any]:
    """The question as it was asked, and its answer, which is None if it expired."""
    entry = run.journal.get(path)
    assert entry, "the question has been recorded"
    expires_at = entry.value["expires_at"]
    wait = Wait(why, clock.from_text(expires_at) if expires_at else None, entry.value)
    return entry.value, await run.receive(path, wait)
