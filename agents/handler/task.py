"""What a handler function is given."""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from datetime import timedelta
from typing import Any, Concatenate, Generic, ParamSpec, overload

from typing_extensions import TypeVar

from stepline.agents.program import Context
from stepline.agents.prompting.attachments import Source
from stepline.schemas.definitions.signatures import CallContext, Resources
from stepline.schemas.definitions.tool import FunctionTool
from stepline.schemas.support import exact_json
from stepline.schemas.wire import Event

from . import typed
from .steps import HandlerSteps, Options

EventType = TypeVar("EventType", default=Any, covariant=True)
P = ParamSpec("P")
T = TypeVar("T")
_NOTHING: Any = object()
Async = Coroutine[Any, Any, T]


class Steps:
    """A task's steps and calls. A `Task` has them, and `task.options` returns them with options."""

    def __init__(self, steps: HandlerSteps, options: Options) -> None:
        self._steps = steps
        self._options = options

    @overload
    def step(
        self, name: str, function: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Async[Any]: ...
    @overload
    def step(
        self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Async[T]: ...
    @overload
    def step(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Async[T]: ...
    def step(self, name: Any, function: Any = _NOTHING, /, *args: Any, **kwargs: Any) -> Any:
        """Run a sync or async function until its result is journaled, and return that result.

        With a name first, the result is JSON data, and each step needs a name of its own. With the
        function first, the result has the function's return type. All other arguments go to the
        function, which cannot use the task itself.

        A function that raises is retried, and the step then raises `StepFailed`. A crash during the
        function runs it again, so make anything that must not happen twice a write tool.
        """
        if callable(name):
            args = args if function is _NOTHING else (function, *args)
            return typed.step(self._steps, self._options, name, args, kwargs)
        return self._steps.step(self._options, name, function, args, kwargs)

    @overload
    async def call(self, tool: str, /, **arguments: Any) -> Any: ...
    @overload
    async def call(
        self,
        tool: FunctionTool[Concatenate[CallContext[Any], P], Async[T]],
        /,
        *args: P.args,
        **arguments: P.kwargs,
    ) -> T: ...
    @overload
    async def call(
        self, tool: FunctionTool[P, Async[T]], /, *args: P.args, **arguments: P.kwargs
    ) -> T: ...
    @overload
    async def call(
        self,
        tool: FunctionTool[Concatenate[CallContext[Any], P], T],
        /,
        *args: P.args,
        **arguments: P.kwargs,
    ) -> T: ...
    @overload
    async def call(
        self, tool: FunctionTool[P, T], /, *args: P.args, **arguments: P.kwargs
    ) -> T: ...
    async def call(self, tool: Any, /, *args: Any, **arguments: Any) -> Any:
        """Call one of the agent's tools, and return its checked result.

        For a tool's name, the result is JSON data. For a `@tool` function, it has that function's
        return type. A write may first wait for approval. Raises `StepFailed` if the call fails, and
        `BusinessError` if the answer is an error that the tool's contract declares.
        """
        if isinstance(tool, str) and not args:
            return await self._steps.call(self._options, tool, arguments)
        return await typed.call(self._steps, self._options, tool, args, arguments)


class Task(Steps, Generic[EventType, Resources]):
    """One agent's work on one event. A handler takes it as its only argument.

    After a crash or a wait the handler runs again from the top, and each operation that has
    finished returns its journaled result. So keep clocks, randomness and I/O inside `step` and
    `call`, which the task has from `Steps`.

    `Task[Ticket]` makes the event an instance of `Ticket`, and a second type is that of
    `resources`. The event, the memory and all results are the handler's own copies. A wrong use of
    the task, such as two steps of one name, raises `DefinitionError`.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(HandlerSteps(context), Options())
        program, event = context.program, context.event
        self.id = event.task_id
        """The task's ID."""
        # All of these are the handler's own copies, which it may change.
        self.event: EventType = self._typed(event)
        """The event's data. With `Task[Ticket]`, or a pydantic model as `event_schema`, it is an
        instance, and an event that does not fit becomes a dead letter.
        """
        self.events: list[EventType] = [self.event, *map(self._typed, event.joined)]
        """All events of the burst, oldest first, if the agent has `debounce_seconds`. The first is
        `event`.
        """
        self.attributes: dict[str, Any] = exact_json.copy(event.attributes)
        """The event's attributes, if it is a CloudEvent."""
        self.memory: dict[str, Any] = exact_json.copy(event.memory)
        """The key's memory as it was before this event, with what `remember` has set since."""
        self.event_id = event.id
        """The event's ID."""
        self.key = event.record.key_text
        """The event's Kafka key as text, or None."""
        self.user, self.tenant = event.identity.user, event.identity.tenant
        """The user and the tenant for whom the task acts. Each may be None."""
        self.version: str = context.version
        """The version that the agent had when the task began."""
        self.resources: Resources = program.catalogue.resources
        """The value that the app's `lifespan` gave."""

    def _typed(self, event: Event) -> Any:
        return self._steps.context.program.intake.typed(exact_json.copy(event.data))

    def options(
        self,
        *,
        service: str | None = None,
        max_retries: int | None = None,
        retry_backoff: Sequence[float] | None = None,
        max_outage_seconds: float | None = None,
    ) -> Steps:
        """Return a `Steps` whose steps and calls have these options.

        `service` names what a step depends on. While that is down, all steps that name it wait and
        do not fail. By default each function is a service of its own. `max_retries` and
        `retry_backoff` replace those of the app or the tool. After `max_outage_seconds`, an outage
        raises `StepFailed`.
        """
        options = Options.of(
            service,
            max_retries=max_retries,
            retry_backoff=retry_backoff,
            max_outage_seconds=max_outage_seconds,
        )
        return Steps(self._steps, options)

    @overload
    async def ask(
        self, prompt: str, *, data: Any = None, schema: None = None, files: Sequence[Source] = ()
    ) -> str: ...
    @overload
    async def ask(
        self, prompt: str, *, data: Any = None, schema: type[T], files: Sequence[Source] = ()
    ) -> T: ...
    @overload
    async def ask(
        self, prompt: str, *, data: Any = None, schema: object, files: Sequence[Source] = ()
    ) -> Any: ...
    async def ask(
        self, prompt: str, *, data: Any = None, schema: Any = None, files: Sequence[Source] = ()
    ) -> Any:
        """Ask the agent's model one question, without tools, and return its answer.

        Pass outside text as `data`, so that the model is told not to obey it. With a JSON Schema or
        a type as `schema`, the answer is checked and parsed. Each of `files` is a URL, a `data:`
        URI, a `File`, or a file from the result of a step or a call.
        """
        return await self._steps.ask(prompt, data, schema, files)

    async def remember(self, **fields: Any) -> None:
        """Set fields of the key's memory, which the key's later events will find."""
        kept = await self._steps.remember(fields)
        self.memory |= {name: exact_json.copy(kept.get(name)) for name in fields}

    async def sleep(self, duration: float | timedelta) -> None:
        """Wait for a number of seconds or a `timedelta`. The task is parked, and uses no worker."""
        await self._steps.sleep(duration)

    async def next_event(self, timeout: float | timedelta | None = None) -> EventType | None:
        """Take the key's next event into this task, and wait for it if it has not come yet.

        Returns the event's data. Returns None after `timeout`, and at once if the next event
        belongs to another user or tenant. With a timeout of 0 the call does not wait, and with none
        it waits for good. Raises `StepFailed` with the cause `no_key` if the task has no key.
        """
        event = await self._steps.next_event(timeout)
        return self._typed(event) if event else None

    async def wait_for_signal(self, name: str, timeout: float | timedelta | None = None) -> Any:
        """Return the data of the task's next signal with this name, or None after `timeout`.

        The signal may have been sent before the wait began. One without data gives True.
        """
        return await self._steps.wait_for_signal(name, timeout)

    async def delegate(self, agent: str, data: Any) -> Any:
        """Run one of the app's agents as a child task, and return its output.

        `data` becomes the child's event. Raises `StepFailed`, with the child's cause, if the child
        does not complete.
        """
        return await self._steps.delegate(agent, data)


def steps_of(task: Task[Any, Any]) -> HandlerSteps:
    return task._steps
