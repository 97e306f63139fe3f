"""Starts a task's next generation from the step that ended it."""

from stepline.agents.stored_tasks import stored_event
from stepline.consumers.replays import generations
from stepline.schemas.errors import Erased, SteplineError, UnusableJournal
from stepline.schemas.wire import task_ids
from stepline.state.journal import codec
from stepline.state.journal.entries import CallFailure, Ended, Retried

from . import reports
from .servers import Servers

RETRIABLE = ("failed", "cancelled", "insufficient_information")


async def retry(servers: Servers, task_id: str, by: str, only_after: int | None = None) -> int:
    """Returns the new generation. With `only_after`, nothing follows any other generation."""
    stored = await reports.read(servers, task_id)
    status, generation = stored.snapshot.status, stored.snapshot.generation
    if stored.is_erased:
        raise Erased("The task's subject has been erased.")
    if stored.damage:
        raise SteplineError(stored.damage)
    if status not in RETRIABLE:
        raise SteplineError(
            f"The task is {status}. Only one that failed, was cancelled or had "
            "insufficient information can be retried."
        )
    if not stored.entries:
        (facts,) = (await servers.agents(task_ids.split(task_id)[0])).values()
        raise SteplineError(
            "The task's journal is gone, so its writes are no longer known. Use "
            f"`stepline replay {facts.get('app', 'APP')} --mode rerun`, which asks before writes."
        )
    try:
        first, last = (codec.decode(stored.entries[at], at) for at in (0, -1))
        event = stored_event(task_id, first)
    except UnusableJournal as error:
        raise SteplineError(str(error)) from None
    opening = Retried(by=by, step=last.step if isinstance(last, Ended) else "")
    is_wanted = only_after in (None, generation)
    # Before the task runs, which may break a contract again.
    broken = (codec.decode(raw, 1) for raw in stored.entries if b'"violations"' in raw)
    for tool in {entry.tool for entry in broken if isinstance(entry, CallFailure) and is_wanted}:
        await servers.store.drift.forget_task(tool, task_id)
    if is_wanted and await generations.queue(
        servers.store, event, "", generation + 1, stored.entries, opening
    ):
        return generation + 1
    raise SteplineError("Someone else has just retried the task.")
