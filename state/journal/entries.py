"""The kinds of journal entry. Their fields are the stored format: see `codec.py`."""

from typing import Any, ClassVar, Literal, TypedDict, dataclass_transform

from stepline.schemas.support import exact_json
from stepline.schemas.wire.events import Delegation
from stepline.schemas.wire.messages import Decision, Outcome, Skip
from stepline.state.store import FORMAT_VERSION, NEWEST_FORMAT

EVENT, OUTCOME, TIMEOUT = "/event", "/outcome", "/timeout/"
# The causes of a broken contract: one ends the task as insufficient_information, one as failed.
UNCONFIRMED, VIOLATION = "unconfirmed", "contract_violation"
# Entries of these kinds are finished steps. The others note what happened on the way to one.
STEP_KINDS = frozenset(
    {"step", "model", "tool", "page", "memory", "joined", "failure", "answer", "outcome"}
)
# The cause of a write that a newer event has stopped.
STALE = "stale"

# A user's data, or a part of an entry that we only pass on.
Json = dict[str, Any]


@dataclass_transform(kw_only_default=True)
class _Fields:
    """mypy checks its heirs as dataclasses. An instance holds only the fields that it was given."""

    def __init__(self, **fields: Any) -> None:
        self.__dict__ = fields


class Entry(_Fields):
    KIND: ClassVar[str]
    # If types share a kind, the field that only this one has.
    TOLD_BY: ClassVar[str] = ""

    path: str = ""
    at: int = 0
    duration_ms: int = 0
    usage: dict[str, int] | None = None
    # Its place in the journal, once it is in one.
    index: int = 0
    # Of a handler's concurrent code, the part that took the step.
    branch: str = ""
    format: int = FORMAT_VERSION

    @property
    def root(self) -> str:
        return root_of(self.path)

    @property
    def parent(self) -> str:
        return self.path.rpartition("/")[0]

    def given(self) -> Json:
        """The fields of its kind. Those that were never given are not stored."""
        return {name: value for name, value in self.__dict__.items() if name not in _ENVELOPE}


_ENVELOPE = frozenset(Entry.__annotations__)


def root_of(path: str) -> str:
    """`turn3` for `turn3/call1`. Entries about the whole task have the empty root."""
    return path.partition("/")[0]


class Bare(Entry):
    """It holds one value of any JSON type, and no fields."""

    value: Any = None


# The task as a whole.


class Created(Entry):
    KIND = "event"
    id: str
    version: str
    record: Json
    identity: Json = {}
    task_type: str | None = None
    delegation: Delegation | None = None


class Ended(Entry):
    KIND = "outcome"
    status: str
    step: str
    # Kept as text, so that every delivery has the same bytes whichever release sends it.
    message: str

    @property
    def published(self) -> Json:
        return dict(exact_json.load_stored(self.message))

    @property
    def outcome(self) -> Outcome | Skip:
        return (Skip if self.status == "skipped" else Outcome).model_validate(self.published)


class Retried(Entry):
    """Begins a generation that goes on from the step that ended the last one."""

    KIND = "retry"
    by: str
    step: str


class Replayed(Entry):
    """Begins a generation that starts over."""

    KIND = "replay"
    id: str
    by: str = ""
    version: str | None = None
    history_known: bool = False
    send_writes: bool = False


class Published(Bare):
    """All before it is on Kafka, and so is its audit trail."""

    KIND = "published"


class TakenOver(Bare):
    KIND = "takeover"


class Unreadable(Bare):
    """Stands for a damaged entry in a report. It is never stored."""

    KIND = "unreadable"


# Any step.


class StepResult(Bare):
    KIND = "step"


class Note(Bare):
    KIND = "note"


class Failure(Entry):
    KIND = "failure"
    cause: str
    reason: str
    # Where records were lost: the `hop`, and what is known of them.
    incident: Json | None = None


class FailedAttempt(Entry):
    KIND = "attempt"
    reason: str
    retry_at: int


class Timer(Entry):
    KIND = "timer"
    until: int


class Elapsed(Bare):
    """A timer of asyncio's went off."""

    KIND = "elapsed"


class Asked(Entry):
    """A question for a person. `Request` has these fields too, with those of the task."""

    KIND = "request"
    id: str = ""
    kind: Literal["approval", "unknown_write", "confirmation", "budget"]
    reason: str
    tool: str | None = None
    round: int | None = None
    arguments: Any = None
    data: Any = None
    group: str | None = None
    idempotency_key: str | None = None
    settles_at: str | None = None
    answer_schema: Json | None = None
    asked_at: str = ""
    expires_at: str | None = None
    joined_events: list[Any] = []


class Answered(Bare):
    KIND = "answer"

    @property
    def decision(self) -> Decision | None:
        """None if the question expired."""
        return None if self.value is None else Decision.model_validate(self.value)


class Remembered(Entry):
    """A task's admission, or a change to its key's memory."""

    KIND = "memory"
    # The cause and the reason, if the event is passed over.
    skip: list[str] | None = None
    before: Json | None = None
    data: Json | None = None
    # What was written, as it is on the memory topic.
    stored: Json | None = None
    # The key's next events that were skipped with this one: each `task_id`, `fingerprint`,
    # `position` and `message`. The memory is as it was after the last.
    passed: list[Json] | None = None


# Other tasks.


class Joined(Entry):
    """Later events of the key that now belong to this task. With none, the wait for them ended."""

    KIND, format = "joined", NEWEST_FORMAT
    # Each has the fields of `Created`, with its own `task_id` and the time `at` of its arrival.
    events: list[Json]
    # Whether they came from an earlier generation, and whether they had stopped a write.
    is_repeat: bool = False
    stopped_a_write: bool = False


class Delegated(Entry):
    """A child's input. It is on Kafka before the child starts."""

    KIND, format = "delegated", NEWEST_FORMAT
    agent: str
    task_id: str
    event_id: str
    generation: int
    data: Any


class Returned(Entry):
    """A child has ended. The entry's usage is that child's."""

    KIND, format = "returned", NEWEST_FORMAT
    status: str


# A model's turn.


class Sent(TypedDict, total=False):
    """The measures of a request."""

    bytes: int
    fewest_tokens: int
    most_tokens: int
    window: int
    answer_room: int
    body: str
    records: dict[str, int]


class AboutModel(Entry):
    model: str
    sent: Sent


class ModelTurn(AboutModel):
    """With a `cause`, it did not fit and is sent again in parts. A retried task keeps that."""

    KIND = "model"
    text: str = ""
    calls: list[dict[Literal["id", "name", "arguments"], str]] = []
    stop: Any = "finished"
    native: Any = None
    prefix: str = ""
    turns_without_reasoning: int = 0
    cause: str | None = None
    reason: str | None = None


class TurnFailure(Failure, AboutModel):
    TOLD_BY = "model"


# A tool's call.


class Source(TypedDict):
    """How a list of records was read."""

    ids: list[str]
    total: int | None
    more: bool
    pages: int
    identity: Json
    parameters: Any
    is_counted: bool


class Result(Entry):
    """A call's checked reply, and how it came about."""

    data: Any
    cached: bool = False
    done_by: str | None = None
    edited_to: Json | None = None
    confirmed_by: str | None = None
    source: Source | None = None


class AboutCall(Entry):
    tool: str
    round: int
    arguments: Any = None
    # How its idempotency key begins. Empty if the call did not pass the gateway.
    key: str = ""


class CallResult(AboutCall, Result):
    KIND = "tool"
    size: int = 0


class CallFailure(AboutCall, Failure):
    TOLD_BY = "tool"
    # A business error's name and fields.
    error: str | None = None
    data: Json = {}
    # For a broken contract.
    correlation_id: str = ""
    violations: list[dict[str, str]] = []
    optional: bool = False
    message: str | None = None


class Check(AboutCall):
    """A read on another call's behalf: a lookup, or a look at a job."""

    KIND = "check"
    cause: str | None = None


class JobCreated(Result):
    KIND, TOLD_BY = "page", "data"


class Page(Entry):
    KIND = "page"
    records: list[Any]
    ids: list[str]
    total: int | None
    reply: Any = None
    next: Any = None


# Below a write. `tools/writes/intents.py` says how they go together.


class KeyHolder(TypedDict, total=False):
    """Who has a business key, with the `arguments` being sent or the `data` that came back."""

    task_id: str
    step: str
    arguments: Any
    data: Any


class Intent(Entry):
    KIND = "intent"
    tool: str | None = None
    round: int | None = None
    arguments: Any
    key: str
    send_by: int
    key_kept_until: int = 0
    # For how many seconds its business key is kept.
    business_key: float = 0
    inherited: KeyHolder | None = None


class Finding(Entry):
    reason: str


class Unsent(Finding):
    KIND = "unsent"


class Doubt(Finding):
    KIND = "doubt"


class Absent(Finding):
    KIND = "absent"


class Abandoned(Bare):
    KIND = "abandoned"


# A list of records on its way to a model.


class AboutList(Entry):
    name: str
    count: int


class Fit(AboutList):
    KIND = "fit"
    form: Any
    batches: list[int] | None = None
    ids: list[str] = []
    control_characters: int = 0
    with_control_characters: list[str] = []


class Batch(AboutList):
    KIND = "batch"
    notes: str = ""
    verdicts: Json = {}
