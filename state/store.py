"""What a running task asks of a store. Every operation is atomic and safe to repeat."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol

from stepline.schemas.wire import Record
from stepline.schemas.wire.subjects import NOBODY

from .redis.drift import Drift
from .redis.meters import Meters
from .vault.seals import UNSEALED, Seal

# That of tasks and of most entries, so that the releases before can still run them.
FORMAT_VERSION = 2
NEWEST_FORMAT = 3
# The name of the signal that asks a task to end.
CANCEL = "cancel"
# How the names of children's reports begin. state/lua/signal.lua knows this too.
FROM_CHILD = "child:"
UNFINISHED = ("queued", "ready", "running", "waiting")


class Denied(StrEnum):
    """Why a claim did not succeed."""

    PARKED = "parked"  # It is queued behind its key, or waiting. Any worker will wake it.
    AWAITED = "awaited"  # It is queued behind a task that waits for it, and can now go on.
    BUSY = "busy"  # It has an owner, or is joining another task.
    FINISHED = "finished"
    CONFLICT = "conflict"  # The same ID was seen with other content.
    FULL = "full"  # There is no room for it, so the event was not stored.
    NEWER = "newer"  # It was stored in a format that this release does not know.
    GONE = "gone"
    ERASED = "erased"  # Its event came before an erasure of its subject.
    LOST = "lost"  # The store has lost data, and must be recovered first.


@dataclass(slots=True)
class Claim:
    """One attempt by one worker to own a task. The token is never used again."""

    task_id: str
    worker: str
    token: str
    lease_ms: int
    # The task's, once the claim has succeeded.
    seal: Seal = field(default=UNSEALED, compare=False)


@dataclass(slots=True)
class NewTask:
    event_id: str
    key: bytes | None
    fingerprint: str
    first_entry: bytes
    # How many tasks of its key may be there already. Below 0, no new task is stored at all.
    max_queue: int
    # The producer's trace, if the event carries one.
    trace_id: str = ""
    # The first entry before it was encoded.
    created: Any = None
    subject: str = NOBODY
    record: Record | None = None


@dataclass(slots=True)
class MemoryWrite:
    """A key's new memory. When copies are restored, the highest version stands."""

    key: bytes
    version: int
    value: bytes
    keep_ms: int
    # The subjects of the users whose tasks have written it.
    users: Sequence[str] = ()
    # When the memory was last erased, as far as its writer knows.
    erased: int = 0
    # A task that leaves the data as it was does not make it its own subject's.
    is_news: bool = True


@dataclass(slots=True)
class Append:
    index: int
    entry: bytes
    step: str = ""  # Its path, if it is progress.
    usage: str = ""
    # Given if a write rests on it: the fewest replicas that must have it.
    replicas: int | None = None
    memory: MemoryWrite | None = None


@dataclass(slots=True)
class Snapshot:
    """Where a task stands. Times are the store's, in milliseconds."""

    task_id: str
    format: int = FORMAT_VERSION
    status: str = "running"
    event_id: str = ""
    key: str = ""
    generation: int = 1
    created: int = 0
    updated: int = 0
    step: str = ""
    usage: str = ""
    owner: str = ""
    reason: str = ""
    requests: str = ""
    takeovers: int = 0
    # Since the last finished step: crashes seen, and those seen while it ran alone.
    crashes: int = 0
    strikes: int = 0
    stalls_after: int = 0
    # Once only its marker is left: `PARTITION:OFFSET` of its journal, or of its skip, on Kafka.
    archive: str = ""
    # The label of its seal. Tasks of formats before 4 may have none.
    subject: str = ""


@dataclass(slots=True)
class StoredTask:
    snapshot: Snapshot
    entries: list[bytes]
    signals: dict[str, bytes] = field(default_factory=dict)
    # An erased task shows no entries. `damage` says which sealed part was refused.
    is_erased: bool = False
    damage: str = ""


class Trouble(StrEnum):
    """Why a task is parked, if a service is the cause."""

    NONE = ""
    BACK_OFF = "back_off"
    OUTAGE = "outage"


@dataclass(slots=True)
class Wake:
    """When a released task is to run again. A signal that it has not seen wakes it at once."""

    after_ms: int | None
    reason: str
    signals_seen: int
    hold_key: bool = True
    trouble: Trouble = Trouble.NONE
    # Whether a new event of its key wakes it, and for how many children it waits.
    listens: bool = False
    children: int = 0
    # Whether it is known to have no open question for a person.
    asks_nothing: bool = False


@dataclass(slots=True)
class Ending:
    status: str
    reason: str
    keep_journal_ms: int
    deduplicate_ms: int
    archive: str = ""
    # Names and numbers in turn, as `agents/spending.py` makes them.
    costs: Sequence[bytes] = ()


class Store(Protocol):
    @property
    def meters(self) -> Meters | None:
        """None in a store that serves one simulated task, where nothing is shared."""

    @property
    def drift(self) -> Drift | None: ...

    def now_ms(self) -> int: ...

    async def claim(
        self, claim: Claim, stalls_after_ms: int, new: NewTask | None = None
    ) -> StoredTask | Denied:
        """Own a task if it is free to run. With `new`, store it first if it is unknown."""

    async def append(self, claim: Claim, new: Append) -> bool:
        """True if the task is asked to cancel."""

    async def explain(
        self, claim: Claim, reason: str, *, alone: bool = False, requests: bytes = b""
    ) -> bool:
        """Say what holds a running task up. True if asked to cancel."""

    async def release(self, claim: Claim, wake: Wake) -> str | None:
        """Give an unfinished task up. Returns the task that may now take its key."""

    async def close(self, claim: Claim, ending: Ending) -> str | None:
        """End a task whose outcome is delivered. Returns the task that may now take its key."""

    async def signal(self, task_id: str, name: str, payload: bytes) -> bytes | None:
        """Wake a task with a message. Returns the first of that name, or None if it has ended."""

    async def attest(self, claim: Claim, entries: int) -> None:
        """Make sure that the entries are stored, and their loss would show. Fenced, as append."""

    async def check_guards(self) -> None:
        """Raises Held if the store may have evicted what keeps a write from happening twice."""

    async def recall(self, agent_id: str, key: bytes) -> bytes | None:
        """A key's memory."""

    async def status_of(self, task_id: str, asked_by: str) -> str | None:
        """None if the task is unknown, or queued behind the one that asks."""

    async def get(self, name: str) -> bytes | None:
        """Read a value that tasks share, such as a business key. May raise Erased."""

    async def swap(
        self,
        name: str,
        old: bytes | None,
        new: bytes | None,
        keep_ms: int = 0,
        replicas: int | None = None,
        seal: Seal = UNSEALED,
    ) -> bytes | None:
        """Replace a shared value if it is still `old`. Returns what it is afterwards."""

    async def note_shared(self, task_id: str, seal: Seal, name: str, keep_ms: int) -> None:
        """Have a shared value erased with the task's subject."""
