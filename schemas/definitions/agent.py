"""How an agent is declared, in YAML or in Python."""

import inspect
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Unpack, get_args

from pydantic import (
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)
from typing_extensions import is_typeddict

from stepline.schemas.support import Expression

from . import parts
from .access import IdentityRules
from .keywords import AgentKeys
from .limits import Budget
from .memory import Memory
from .model import Model
from .publishing import OutputDestination
from .records import RecordList
from .signatures import hints_of
from .tool import Tool

if TYPE_CHECKING:
    from stepline.schemas.support.cron import Schedule

_KEYS_THAT_NEED = {
    "schedule": {"timezone", "missed_ticks", "overlapping_ticks"},
    "debounce_seconds": {"debounce_max_seconds", "debounce_max_events"},
}


class Fallback(parts.Definition):
    """The one write that Stepline makes before a task ends as `insufficient_information`. Rules
    give its arguments, so no model words it.
    """

    tool: parts.Name
    """The write tool to call."""
    arguments: dict[str, Annotated[Expression, parts.rule(*parts.TASK_VARIABLES, "message")]] = {}
    """A rule for each of the tool's arguments."""


def _start(given: Any) -> Any:
    if given in ("earliest", "latest"):
        return given
    try:
        moment = datetime.fromisoformat(given.isoformat() if isinstance(given, date) else given)
    except (TypeError, ValueError):
        raise ValueError("expected earliest, latest, or a time like 2026-01-31T09:00:00Z") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


_Models = Model | list[Model] | None


def _models(given: Any, info: ValidationInfo) -> _Models:
    """Not left to the union, whose errors would list what is wrong with each reading."""
    if not isinstance(given, list | tuple):
        return None if given is None else Model.model_validate(given, context=info.context)
    if not given:
        raise ValueError("list at least one model")
    return TypeAdapter(list[Model]).validate_python(given, context=info.context)


class Agent(parts.Definition):
    """An agent says what to do with each event: run a model loop, or call a handler function."""

    topics: list[parts.TopicName] = []
    """The Kafka topics whose events the agent handles. It needs some unless it has a `schedule`, or
    another agent delegates to it.
    """
    schedule: str | None = None
    """A cron expression: minute, hour, day of the month, month and weekday. A sixth field at the
    front gives seconds. The agent gets one event, called a tick, at each of these times.
    """
    timezone: str = "UTC"
    """The time zone of the `schedule`, such as `Europe/Oslo`."""
    missed_ticks: Literal["latest", "all", "skip"] = "latest"
    """What happens to ticks that passed while no worker ran or the agent was paused. `latest` runs
    the last one, `all` runs up to the last 1,000 in order, and `skip` drops any that is over a
    minute late.
    """
    overlapping_ticks: Literal["queue", "skip", "run"] = "queue"
    """What happens to a tick while the task of the one before is unfinished. `queue` makes it wait,
    and `skip` drops it. `run` runs them side by side with no key, so the agent cannot have a
    `memory`.
    """
    id: parts.Name | None = None
    """The name of the agent's consumer group, and the start of its task IDs. By default it is the
    agent's name. To rename an agent and keep its group and tasks, set this to the old name.
    """
    version: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The version that each task records. By default it is a hash of the instructions, the first
    model's name and options, the tools' names, descriptions and effects, and the handler's name.
    """
    start: Annotated[str | datetime, PlainValidator(_start)] | None = None
    """Where to begin in a topic for which the agent's group has no offsets: `earliest`, `latest`,
    or a time, which is UTC unless it has an offset. Without it the agent begins at the earliest
    record, but a worker refuses to start if the agent may write and the topic already holds events.
    """
    value_schema: parts.CodecFile | None = None
    """The `.avsc` or `.proto` file by which every record's value is read, for records that name no
    schema in a registry. `FILE.proto#Message` names another message than the file's first.
    """
    key_schema: parts.CodecFile | None = None
    """As `value_schema`, for the records' keys."""
    decoder: parts.Function | None = None
    """A sync function that turns a value's bytes into the event's data, for any other format. It
    also gets `key`, `headers` or `topic` if it has parameters of those names. An exception makes a
    dead letter, but `stepline.Unavailable` makes the record wait.
    """
    debezium: bool = False
    """Reads each record as a Debezium change event, with `op`, `before`, `after` and `source`. This
    changes the keys and IDs of tasks, so set it from the start.
    """
    event_id: list[parts.Pointer] = []
    """The field or fields that identify an event, so that an event which is published twice makes
    one task. A CloudEvent's own ID comes first. Without either, the ID is the header
    `stepline-event-id`, or else the record's position.
    """
    event_schema: parts.ShapeOrFile | None = None
    """The shape that each event must have. An event that does not fit becomes a dead letter. A
    pydantic model is applied in strict mode.
    """
    filter: Annotated[Expression, parts.rule(*parts.EVENT_VARIABLES)] | None = None
    """Only events for which this is true make a task. The others leave no outcome and no record."""
    identity: IdentityRules = Field(default_factory=IdentityRules)
    """The user and tenant for whom each task acts, and the scopes that it has."""
    task_type: Annotated[Expression, parts.rule(*parts.EVENT_VARIABLES)] | None = None
    """Gives each task a label, by which budgets and cost reports tell tasks apart."""
    records: RecordList | None = None
    """Declares a list of records in the event, so that Stepline checks that all of them reach the
    model. Only for the model loop.
    """
    attachments: Annotated[Expression, parts.rule(*parts.EVENT_VARIABLES)] | None = None
    """Gives the event's files as a URL, a `data:` URI, or a list of them. The model gets them as
    images, PDFs or text. Only for the model loop.
    """
    latest_only: bool = False
    """Skips an event if, when its turn comes, a later event of its key has already reached the
    worker.
    """
    max_age_seconds: parts.Seconds | None = None
    """Skips an event if, when its turn comes, its Kafka timestamp is older than this."""
    debounce_seconds: parts.Seconds | None = None
    """A task begins only when no event of its key has come for this long. All the events until then
    form a burst, and belong to that one task.
    """
    debounce_max_seconds: parts.Seconds | None = None
    """A burst ends after this long, even if events keep coming. By default it is ten times
    `debounce_seconds`.
    """
    debounce_max_events: int = Field(default=50, ge=1, le=1000)
    """A burst ends when it has this many events."""
    stop_stale_writes: bool | list[parts.Name] = False
    """Holds a write back if a newer event of the key is waiting, so that the agent can decide
    again. `true` applies to all writes, and a list to those tools. A write that may already have
    been sent is never stopped.
    """
    memory: Memory | None = None
    """Keeps a small JSON object for each key, from one event to the next. Events then need a key.
    """
    instructions: str = ""
    """What the model is told to do with each event. Required unless there is a `handler`."""
    model: Annotated[_Models, PlainValidator(_models, json_schema_input_type=_Models)] = None
    """The language model. Required unless there is a `handler`. With a list, each turn goes to the
    first model that is up.
    """
    tools: list[parts.Name] = []
    """The names of the app's tools that this agent may call."""
    handler: parts.Function | None = None
    """An async function that takes a `Task` and runs in place of the model loop. What it returns is
    the task's output.
    """
    output_schema: parts.ShapeSource | None = None
    """The shape of the task's output. A model's answer must be JSON that fits it."""
    verdict_schema: parts.ShapeSource | None = None
    """Makes the model give exactly one verdict of this shape for each record of a list. The
    verdicts are in the outcome. It needs `records` on the agent or on one of its tools.
    """
    fallback: Fallback | None = None
    """A write to make when a tool's reply could not be confirmed, such as passing the ticket to a
    person.
    """
    publish: OutputDestination | None = None
    """Sends the output of each completed task to a topic of your own."""
    capture: bool = False
    """Also journals each page of records and each request to the model, masked, for
    `stepline tasks diagnose` to compare.
    """
    max_output_retries: int = Field(default=2, ge=0)
    """How often an empty answer, or one that breaks `output_schema`, goes back to the model with
    the reason. The task then fails with `invalid_output`.
    """
    max_tool_calls: int | None = Field(default=None, ge=0)
    """Replaces the app's `agent_session.max_tool_calls` for this agent. Only this key limits the
    calls of another framework's agent.
    """
    max_writing_tasks_per_hour: int | None = Field(default=100, ge=1)
    """Once this many tasks of one key have written within an hour, each further write needs
    approval, since the agent may be answering its own replies. `null` removes the limit.
    """
    budgets: list[Budget] = []
    """Limits on what the agent may spend in a day."""
    max_in_flight: int = Field(default=100, ge=1)
    """How many of the agent's tasks one worker runs at once. Parked tasks do not count."""
    max_event_bytes: int = Field(default=1024 * 1024, ge=1)
    """The largest record, with key, value and headers together. A larger one becomes a dead letter.
    """
    max_key_queue: int = Field(default=10_000, ge=1)
    """How many events may queue in Redis behind one key's task. Beyond this, their partition
    pauses.
    """
    max_parked_in_outage: int = Field(default=5000, ge=1)
    """How many tasks all workers together may park for outages and retries, including the events
    that queue behind them. At this number, new events stay on Kafka.
    """
    hold_key_while_waiting: bool = True
    """Makes later events of a key queue behind a task that is waiting. With `false` they go ahead,
    and the woken task joins the end of the queue. A task that waits for a service or for its key's
    next event always keeps its key.
    """
    deduplicate_seconds: parts.Seconds = 7 * parts.DAY
    """How long a finished task is remembered, so that a second copy of its event makes no new task.
    """
    keep_journal_seconds: parts.Seconds = parts.DAY
    """How long a finished task's journal stays in Redis, at most `deduplicate_seconds`. An older
    one is read from Kafka.
    """

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[AgentKeys]) -> None: ...

    @field_validator("event_id", "topics", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("tools", mode="before")
    @classmethod
    def _names_only(cls, given: Any) -> Any:
        if isinstance(given, list) and any(isinstance(item, Tool) for item in given):
            raise ValueError("list tools by name here, and give the tools themselves to the App")
        return given

    @model_validator(mode="after")
    def _has_something_to_run(self) -> Self:
        if self.handler is None and not (self.model and self.instructions):
            raise ValueError("an agent needs 'instructions' and 'model', or a 'handler'")
        forms = (self.handler, type(self.handler).__call__)
        if self.handler and not any(map(inspect.iscoroutinefunction, forms)):
            raise ValueError("the handler must be declared as `async def name(task)`")
        wanted, stated = self.event_type, self.event_schema
        is_model = isinstance(wanted, type) and not is_typeddict(wanted)
        if stated and is_model and not (isinstance(stated, type) and issubclass(stated, wanted)):
            raise ValueError(f"the handler takes Task[{wanted.__name__}], so remove 'event_schema'")
        if self.memory and not self.hold_key_while_waiting:
            raise ValueError("'memory' needs a key's tasks in order; keep hold_key_while_waiting")
        if self.handler and (self.verdict_schema or self.records):
            raise ValueError("'records' and 'verdict_schema' belong to the model loop")
        if self.handler and self.attachments:
            raise ValueError("'attachments' belongs to the model loop; give task.ask its `files`")
        return self

    @model_validator(mode="after")
    def _budgets_can_be_counted(self) -> Self:
        for budget in self.budgets:
            if budget.task_type is not None and self.task_type is None:
                raise ValueError("a budget names a task type, so the agent needs 'task_type'")
            for model in self.models if budget.money is not None else ():
                if model.prices is None:
                    raise ValueError(f"a budget in money needs 'prices' for {model.name}")
        return self

    @model_validator(mode="after")
    def _its_events_fit_together(self) -> Self:
        for main, others in _KEYS_THAT_NEED.items():
            for key in sorted(others & self.model_fields_set) if not getattr(self, main) else ():
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"'{key}' applies only with '{main}'")
        if self.cron:
            self.cron.check()
        if self.memory and self.overlapping_ticks == "run":
            raise ValueError("'memory' needs ticks in order; remove overlapping_ticks: run")
        if self.debounce_seconds and (self.latest_only or self.records):
            raise ValueError("'debounce_seconds' goes with neither 'latest_only' nor 'records'")
        if self.stop_stale_writes and not self.hold_key_while_waiting:
            raise ValueError("'stop_stale_writes' needs hold_key_while_waiting; keep that on")
        return self

    @model_validator(mode="after")
    def _its_formats_fit_together(self) -> Self:
        if self.decoder and self.value_schema:
            raise ValueError("give either 'decoder' or 'value_schema'")
        if inspect.iscoroutinefunction(self.decoder):
            raise ValueError("the decoder must be a plain function, not an async one")
        if (
            self.publish
            and self.publish.topic in self.topics
            and not (self.publish.when or self.filter)
        ):
            raise ValueError("it would read its own output for ever; add 'when' or a 'filter'")
        return self

    @property
    def cron(self) -> "Schedule | None":
        if self.schedule is None:
            return None
        from stepline.schemas.support.cron import Schedule

        return Schedule(self.schedule, self.timezone)

    def stops_when_stale(self, tool: str) -> bool:
        stops = self.stop_stale_writes
        return stops if isinstance(stops, bool) else tool in stops

    @property
    def event_type(self) -> Any:
        """`Ticket`, for a handler that takes a `Task[Ticket]`."""
        try:
            hints = hints_of(self.handler) if inspect.iscoroutinefunction(self.handler) else {}
        except NameError:  # Its types are imported only for type checkers.
            return None
        tasks = (
            hint
            for name, hint in hints.items()
            if name != "return" and getattr(hint, "__name__", "") == "Task"
        )
        wanted = next((kind for hint in tasks for kind in get_args(hint)), Any)
        return None if wanted is Any else wanted

    @property
    def preferred_models(self) -> list[Model]:
        """A turn goes to the first of these that is up."""
        return self.model if isinstance(self.model, list) else [self.model] if self.model else []

    @property
    def models(self) -> list[Model]:
        return [*self.preferred_models, *(budget.model for budget in self.budgets if budget.model)]
