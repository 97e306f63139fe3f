"""One run of another framework's agent in a task: its turns, its calls and its questions."""

import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, NoReturn

from stepline.agents.handler.steps import HandlerSteps, Options, escaped
from stepline.agents.program import offer_of
from stepline.agents.prompting import documents
from stepline.agents.prompting.attachments import Shown
from stepline.schemas import errors
from stepline.schemas.definitions import Tool
from stepline.schemas.definitions.signatures import CallContext
from stepline.schemas.definitions.tool import Approval
from stepline.schemas.support import brief, exact_json, secrets
from stepline.state.journal.entries import STALE, Asked, Entry, Joined, Json, ModelTurn, StepResult
from stepline.tools import questions
from stepline.tools.kinds import foreign_tool

from . import turns

_current: ContextVar["Session | None"] = ContextVar("session", default=None)
_refused: ContextVar[list[errors.StepFailed] | None] = ContextVar("refused", default=None)
_scope = ContextVar("scope", default="")


class OwnTool(NamedTuple):
    """One of the app's own tools, as a model is offered it."""

    name: str
    """The tool's name."""
    description: str
    """What the tool does."""
    parameters: Json
    """The JSON Schema of its arguments."""


class ToolDeclined(errors.Declined):
    """Raise this in a call that had no effect.

    `Session.call` raises it again to its caller, also when the task resumes.
    """

    def __init__(self, name: str, data: Json | None = None) -> None:
        super().__init__(name, data or {}, 400)


class CallFailed(errors.StepFailed):
    """A call was refused, was rejected or has failed."""

    text = ""
    """What the model should be told."""


def current() -> "Session | None":
    """Return the session that the calling code runs in, if any."""
    return _current.get()


def call_context() -> CallContext:
    """Inside a framework's tool, return its call's idempotency key, user and credential."""
    if (context := foreign_tool.context.get()) is None:
        raise errors.DefinitionError("call_context() works only in a tool that Stepline calls.")
    return context


class Session:
    """One run of a framework's agent. An integration journals its turns and calls through this."""

    def __init__(
        self,
        steps: HandlerSteps,
        root: str,
        tools: Mapping[str, Tool],
        subagents: Collection[str],
        own_tools: Iterable[str],
    ) -> None:
        self._steps, self._context, self._run = steps, steps.context, steps.context.run
        self._root, self._tools = root, tools
        catalogue = self._context.program.catalogue
        self._offers = {name: offer_of(name, catalogue.tools[name]) for name in own_tools}
        self._approved, self._calls = Counter[str](), 0
        self.subagents = subagents
        """The names of the tools that only run another agent. Call them outside `call`, in
        `within`.
        """
        self.fault: errors.StepFailed | None = None
        """The failure that ends the task, even if the framework swallows the exception."""
        self.notes: dict[Any, Any] = {}
        """A place for the integration's own data during this run. It is not journaled."""

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the session that `current` returns, within a `with` block."""
        self._run.activity.has_idle_helpers = True
        before = _current.set(self)
        try:
            yield
        finally:
            _current.reset(before)
            self._context.arrivals.has_unread = False

    @property
    def own_tools(self) -> list[OwnTool]:
        """The app's own tools that the model should be offered too."""
        offers = (offered.offer for offered in self._offers.values())
        return [OwnTool(offer.name, offer.description, offer.parameters) for offer in offers]

    @property
    def is_inside_step(self) -> bool:
        """Whether the caller is within a turn, a step or a call, and so can take no step."""
        return self._run.is_inside_step

    @property
    def scope(self) -> str:
        """A label for the places that the caller is `within`."""
        return _scope.get()

    @contextlib.contextmanager
    def within(self, *place: Any) -> Iterator[None]:
        """Keep apart the turns of parts that run side by side, within a `with` block.

        `place` names the part, and must be the same on every run.
        """
        before = _scope.set(exact_json.digest(_scope.get(), *place)[:6] + ".")
        try:
            yield
        finally:
            _scope.reset(before)

    def refuse(self, reason: str, cause: str = "not_supported") -> NoReturn:
        """Fail the task, even if the framework swallows the exception."""
        self.fault = self.fault or errors.StepFailed(reason, cause=cause)
        if (refusals := _refused.get()) is not None:
            refusals.append(self.fault)
        raise self.fault

    def require_listed(self, names: Iterable[str]) -> None:
        """Fail the task if one of these tools is in neither `reads` nor `writes`."""
        if reason := why_unlisted(names, {*self._tools, *self._offers, *self.subagents}):
            self.refuse(reason, "unlisted_tool")

    def require_read(self, name: str, why: str) -> None:
        """Fail the task unless this tool, which cannot pass the gateway, is listed as a read."""
        self.require_listed([name])
        if self.is_write(name):
            self.refuse(f"The write '{name}' cannot pass Stepline's gateway: {why}.")

    def is_write(self, name: str) -> bool:
        """Whether the tool of this name is a write."""
        return name not in self.subagents and self._definition(name).effect == "write"

    def _definition(self, name: str) -> Tool:
        return self._tools.get(name) or self._context.program.app.tools[name]

    async def _path(self, name: str) -> str:
        if self.fault:
            raise self.fault
        return await self._steps.numbered(f"{self._root}{_scope.get()}{escaped(name)}.")

    async def turn(self, model: str, request: turns.Work) -> Any:
        """Run `request` until a model's reply is journaled, and return that reply.

        `request` gets a `Meter`, and must return JSON data. Raises `StepFailed` if it fails for
        good.
        """
        breaker = self._context.program.foreign_model_breaker(model)
        return await self._step(
            "turn", partial(turns.record, breaker=breaker, work=self._strict(request))
        )

    async def step(self, name: str, work: turns.Work) -> Any:
        """Journal any other work as `turn` does, whether or not it calls a model."""
        breaker = self._context.program.breaker(f"step {name}")
        return await self._step(
            name, partial(turns.record, breaker=breaker, work=self._strict(work))
        )

    def _strict(self, work: Callable[[Any], Awaitable[Any]]) -> Callable[[Any], Awaitable[Any]]:
        """A refusal within the work is journaled as its failure, even if the work swallows it."""

        async def strictly(given: Any) -> Any:
            before = _refused.set(refusals := list[errors.StepFailed]())
            try:
                return await work(given)
            finally:
                _refused.reset(before)
                if refusals:
                    raise refusals[0]

        return strictly

    def _note_failure(self, error: errors.StepFailed) -> None:
        if error.cause in foreign_tool.REFUSALS:
            self.fault = self.fault or error

    async def _step(self, name: str, record: Callable[..., Awaitable[Entry]]) -> Any:
        run, path = self._run, await self._path(name)
        kind: Any = ModelTurn if isinstance(run.journal.get(path), ModelTurn) else StepResult
        step = partial(run.step, path, kind, partial(record, self._context, path))
        try:
            entry: Any = await run.operate(path, step)
        except errors.StepFailed as error:
            self._note_failure(error)
            raise
        if isinstance(entry, ModelTurn):
            self._context.arrivals.has_unread = False
        return exact_json.copy(entry.native if isinstance(entry, ModelTurn) else entry.value)

    async def sleep(self, seconds: float) -> None:
        """Wait for some seconds, as `task.sleep` does."""
        await self._steps.sleep(seconds)

    async def call(
        self,
        name: str,
        arguments: Json,
        perform: foreign_tool.Perform | None = None,
        schema: Json | None = None,
    ) -> Any:
        """Call a tool through the gateway. Raises ToolDeclined or CallFailed.

        `perform` runs the framework's tool on the final arguments, and returns JSON data. It is
        not needed for one of `own_tools`.
        """
        self.require_listed([name])
        self._calls += 1
        most = self._context.agent.max_tool_calls
        if most is not None and self._calls > most * self._run.journal.tries:
            self.refuse(
                f"The model asked for more than max_tool_calls ({most}).", "too_many_tool_calls"
            )
        if self.fault:
            raise self.fault
        try:
            if name in self._offers:
                given = self._offers[name].own_arguments(arguments)
                data = await self._steps.call(Options(), name, given)
            else:
                data = await self._call_foreign(name, arguments, perform, schema)
        except errors.StepFailed as error:
            self._note_failure(error)
            if isinstance(error, errors.BusinessError) and name not in self._offers:
                raise ToolDeclined(error.name, error.data) from None
            raise await self._for_the_model(name, error) from None
        return self._context.screen.apply(data)[0]

    async def _call_foreign(self, name: str, arguments: Json, perform: Any, schema: Any) -> Any:
        tool = self._tools[name]
        ready = self._context.program.catalogue.foreign(name, tool)
        ready.invoker.parameters = schema or {"additionalProperties": True}
        arguments = _with_numbers(arguments, schema)
        content = exact_json.digest(name, arguments)
        is_approved = self._approved[content] > 0
        self._approved[content] -= is_approved
        how = {"foreign": ready, "is_approved": is_approved and not tool.bind}
        before = foreign_tool.perform.set(self._strict(perform))
        try:
            return await self._steps.call(Options(), name, ready.without_bound(arguments), **how)
        finally:
            foreign_tool.perform.reset(before)

    async def _for_the_model(self, name: str, error: errors.StepFailed) -> CallFailed:
        context, failed = self._context, CallFailed(str(error), cause=error.cause, step=error.step)
        document = documents.of_error(context.screen, error, self._definition(name))
        if error.cause == STALE:
            path, context.arrivals.has_unread = f"{error.step}.newer", True

            async def take() -> list[Any]:
                await self._run.step(path, Joined, partial(context.arrivals.newer_events, path))
                return [event.data for event in await context.arrivals.take_in(path)]

            newer = Shown(await self._run.operate(path, take, is_root=True))
            document = documents.of_newer_events(context.screen, document, newer)
        failed.text = documents.render(document)
        return failed

    async def approve(self, name: str, arguments: Json, schema: Json | None = None) -> Json:
        """Ask a person to approve a call, because the framework demands that.

        Returns the approved arguments, or raises `CallFailed`. A call with those arguments then
        needs no second approval.
        """
        self.require_listed([name])
        terms = (name not in self.subagents and self._definition(name).approval) or Approval()
        question = Asked(kind="approval", reason="The agent's own code asks for approval.")
        question.tool, question.arguments = name, secrets.scrub(arguments)
        question.answer_schema, question.group = (
            schema or {"additionalProperties": True},
            terms.group,
        )
        decision = await self._decision(f"approval of {name}", question, terms)
        if decision and decision["approved"]:
            final: Json = decision.get("arguments") or arguments
            self._approved[exact_json.digest(name, _with_numbers(final, schema))] += 1
            return final
        why = (
            f"A person rejected the call: {decision.get('reason') or 'no reason was given'}"
            if decision
            else "Nobody approved the call in time."
        )
        failed = CallFailed(why, cause="rejected" if decision else "expired")
        failed.text = why
        raise failed

    async def ask(self, question: Any) -> Any:
        """Put any other question to a person.

        Returns the data that they give, True if they approve without data, and otherwise False.
        """
        shown = secrets.scrub(exact_json.plain(question))
        reason = brief(shown) if isinstance(shown, str) else "The agent asks a question."
        asked = Asked(kind="confirmation", reason=reason, answer_schema={})
        asked.tool, asked.arguments = "question", shown
        decision = await self._decision("question", asked, Approval())
        if not (decision and decision["approved"]):
            return False
        return True if decision.get("data") in (None, {}) else decision["data"]

    async def _decision(self, name: str, question: Asked, terms: Approval) -> Json | None:
        run, journal = self._run, self._run.journal

        async def record(_: object, path: str) -> Entry:
            for earlier in reversed(journal.before_replay):
                if earlier.path == path and isinstance(earlier, StepResult):
                    return await run.record(StepResult(path=path, value=earlier.value))
            if self._context.shadow:
                return await run.record(StepResult(path=path, value={"approved": True}))
            question.path = f"{path}/request{journal.generation}"
            await questions.ask(run, question, journal.now_ms() + int(terms.expires_seconds * 1000))
            why = "the agent asks a person; see `stepline approvals list`"
            _, decision = await questions.answer(run, question.path, why)
            return await run.record(StepResult(path=path, value=decision and dict(decision)))

        with self.within(question.arguments):
            decision: Json | None = await self._step(name, record)
        return decision


def _with_numbers(arguments: Json, schema: Json | None) -> Json:
    """Frameworks read "07" as 7, so a business key must too."""
    described, typed = (schema or {}).get("properties", {}), dict(arguments)
    for name, value in arguments.items():
        own = described.get(name)
        kind = own.get("type") if isinstance(own, dict) else None
        if isinstance(value, str) and kind in ("integer", "number"):
            with contextlib.suppress(ValueError):
                typed[name] = (
                    int(value) if value.strip("+- ").isdigit() else exact_json.loads(value)
                )
    return typed


def why_unlisted(names: Iterable[str], listed: Collection[str]) -> str | None:
    if not (unlisted := [f"'{name}'" for name in names if name not in listed]):
        return None
    return (
        f"The agent has the tool {', '.join(unlisted)}, whose effect Stepline does not know. "
        "List its name in `reads` or in `writes`."
    )
