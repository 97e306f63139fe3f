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
    """The one write that is made when a reply could not be confirmed. No model words it."""

    tool: parts.Name
    arguments: dict[str, Annotated[Expression, parts.rule(*parts.TASK_VARIABLES, "message")]] = {}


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
    """What to do with each event of some topics: a model loop, or a handler function."""

    topics: list[parts.TopicName] = []
    schedule: str | None = None
    timezone: str = "UTC"
    missed_ticks: Literal["latest", "all", "skip"] = "latest"
    overlapping_ticks: Literal["queue", "skip", "run"] = "queue"
    id: parts.Name | None = None
    version: str | None = Field(default=None, coerce_numbers_to_str=True)
    start: Annotated[str | datetime, PlainValidator(_start)] | None = None
    value_schema: parts.CodecFile | None = None
    key_schema: parts.CodecFile | None = None
    decoder: parts.Function | None = None
    debezium: bool = False
    event_id: list[parts.Pointer] = []
    event_schema: parts.ShapeOrFile | None = None
    filter: Annotated[Expression, parts.rule(*parts.EVENT_VARIABLES)] | None = None
    identity: IdentityRules = Field(default_factory=IdentityRules)
    task_type: Annotated[Expression, parts.rule(*parts.EVENT_VARIABLES)] | None = None
    records: RecordList | None = None
    attachments: Annotated[Expression, parts.rule(*parts.EVENT_VARIABLES)] | None = None
    latest_only: bool = False
    max_age_seconds: parts.Seconds | None = None
    debounce_seconds: parts.Seconds | None = None
    debounce_max_seconds: parts.Seconds | None = None
    debounce_max_events: int = Field(default=50, ge=1, le=1000)
    stop_stale_writes: bool | list[parts.Name] = False
    memory: Memory | None = None
    instructions: str = ""
    model: Annotated[_Models, PlainValidator(_models, json_schema_input_type=_Models)] = None
    tools: list[parts.Name] = []
    handler: parts.Function | None = None
    output_schema: parts.ShapeSource | None = None
    verdict_schema: parts.ShapeSource | None = None
    fallback: Fallback | None = None
    publish: OutputDestination | None = None
    capture: bool = False
    max_output_retries: int = Field(default=2, ge=0)
    max_tool_calls: int | None = Field(default=None, ge=0)
    max_writing_tasks_per_hour: int | None = Field(default=100, ge=1)
    budgets: list[Budget] = []
    max_in_flight: int = Field(default=100, ge=1)
    max_event_bytes: int = Field(default=1024 * 1024, ge=1)
    max_key_queue: int = Field(default=10_000, ge=1)
    max_parked_in_outage: int = Field(default=5000, ge=1)
    hold_key_while_waiting: bool = True
    deduplicate_seconds: parts.Seconds = 7 * parts.DAY
    keep_journal_seconds: parts.Seconds = parts.DAY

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
