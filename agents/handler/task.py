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
    """A task's steps and calls, with the options that `task.options` gave them."""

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
        """Run a function until its result is journaled.

        With a name, the result is JSON data. Without, it has the function's return type. A crash
        during the function runs it again, so make a write a tool, and use `call`.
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

        For a tool's name that is JSON data. For a `@tool` function it has that one's return type.
        """
        if isinstance(tool, str) and not args:
            return await self._steps.call(self._options, tool, arguments)
        return await typed.call(self._steps, self._options, tool, args, arguments)


class Task(Steps, Generic[EventType, Resources]):
    """One event and the durable operations on it.

    After a crash or a wait the handler runs again from the top, and each operation that has
    finished returns its journaled result. So keep clocks, randomness and I/O inside them.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(HandlerSteps(context), Options())
        program, event = context.program, context.event
        self.id = event.task_id
        # All of these are the handler's own copies, which it may change.
        self.event: EventType = self._typed(event)
        # The whole burst, if the agent has `debounce_seconds`. It begins with `event`.
        self.events: list[EventType] = [self.event, *map(self._typed, event.joined)]
        self.attributes: dict[str, Any] = exact_json.copy(event.attributes)
        self.memory: dict[str, Any] = exact_json.copy(event.memory)
        self.event_id = event.id
        self.key = event.record.key_text
        self.user, self.tenant = event.identity.user, event.identity.tenant
        self.version: str = context.version
        self.resources: Resources = program.catalogue.resources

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
        """For a `step` or a `call`. Steps that name one service wait together while it is down."""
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
        """Ask the agent's model. Pass outside text as `data`, so that it is marked as such.

        With a JSON Schema or a type, the answer is checked and parsed. Each of `files` is a URL,
        a `data:` URI, a File, or a file from the result of a step or a call.
        """
        return await self._steps.ask(prompt, data, schema, files)

    async def remember(self, **fields: Any) -> None:
        """Set fields of the key's memory, for its later events to find."""
        kept = await self._steps.remember(fields)
        self.memory |= {name: exact_json.copy(kept.get(name)) for name in fields}

    async def sleep(self, duration: float | timedelta) -> None:
        """Wait for some seconds, or weeks. The task is parked and holds nothing meanwhile."""
        await self._steps.sleep(duration)

    async def next_event(self, timeout: float | timedelta | None = None) -> EventType | None:
        """Take the key's next event into this task, and wait for it if it has not come yet.

        Returns None after the timeout, and at once if the next event is another user's.
        """
        event = await self._steps.next_event(timeout)
        return self._typed(event) if event else None

    async def wait_for_signal(self, name: str, timeout: float | timedelta | None = None) -> Any:
        """The data of the next signal with this name, or None after the timeout."""
        return await self._steps.wait_for_signal(name, timeout)

    async def delegate(self, agent: str, data: Any) -> Any:
        """Run one of the app's agents on this data, as a child task, and return its output.

        Raises StepFailed if the child does not complete.
        """
        return await self._steps.delegate(agent, data)


def steps_of(task: Task[Any, Any]) -> HandlerSteps:
    return task._steps
