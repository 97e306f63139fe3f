"""Brings a real task's journal into a simulation, to run its code again on a laptop."""

from stepline.operators import reports
from stepline.operators.servers import Servers
from stepline.schemas.definitions import App
from stepline.schemas.errors import SteplineError
from stepline.schemas.wire import task_ids
from stepline.state.journal import codec
from stepline.state.journal.entries import Ended, Entry, FailedAttempt, Failure, TakenOver
from stepline.state.store import CANCEL, Snapshot, StoredTask

from .simulated_tasks import Checkpoint


async def checkpoint_of(servers: Servers, task_id: str, *, retries_failure: bool) -> Checkpoint:
    """The task as it stood just before it ended. Nothing is written to the servers."""
    event, journal = await reports.journal_of(servers, task_id)
    ended = journal.all(Ended)
    failed = ended[-1].step if ended and retries_failure else None
    current = {entry.index for entry in journal.this_generation}

    def is_undone(entry: Entry) -> bool:
        """What only ended the task, and the attempts that it used up."""
        if entry.index not in current:
            return False
        if isinstance(entry, FailedAttempt):
            return entry.parent in ("", failed)
        return isinstance(entry, Ended | TakenOver) or (
            isinstance(entry, Failure) and entry.path == failed
        )

    kept = [
        raw for raw, entry in zip(journal.raw, journal.history, strict=True) if not is_undone(entry)
    ]
    signals = {name: payload for name, payload in journal.signals.items() if name != CANCEL}
    snapshot = Snapshot(task_id, generation=journal.generation)
    key, agent_id = event.record.key, task_ids.split(task_id)[0]
    memory = await servers.store.recall(agent_id, key) if key else None
    return Checkpoint(StoredTask(snapshot, kept, signals), memory=memory)


def agent_of(app: App, checkpoint: Checkpoint) -> str:
    agent_id = task_ids.split(checkpoint.task.snapshot.task_id)[0]
    for name in app.agents:
        if app.agent_id(name) == agent_id:
            return name
    raise SteplineError(f"The task belongs to the agent '{agent_id}', which this app lacks.")


def entries_of(checkpoint: Checkpoint) -> list[Entry]:
    return list(map(codec.decode, checkpoint.task.entries))
