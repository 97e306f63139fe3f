"""Carries a handler's operations out as durable steps, and gives each its path in the journal."""

import asyncio
import contextlib
import itertools
import re
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from functools import partial
from typing import Any, cast

from pydantic import ValidationError

from stepline.agents.models.prompts import UserMessage
from stepline.agents.program import Context
from stepline.agents.prompting import answers, attachments, documents
from stepline.agents.prompting.attachments import Source
from stepline.agents.relatives import signals
from stepline.schemas.definitions import ToolExecution
from stepline.schemas.definitions.parts import MAX_SECONDS
from stepline.schemas.definitions.signatures import built_arguments
from stepline.schemas.errors import (
    DefinitionError,
    JsonError,
    Refused,
    StepFailed,
    Uncertain,
    WrongAnswer,
)
from stepline.schemas.support import Shape, brief, exact_json, secrets
from stepline.schemas.support.python_values import holds_models
from stepline.schemas.wire import Event, files
from stepline.state.journal.entries import CallResult, Entry, Joined, Json, StepResult
from stepline.tools.kinds.functions import call_function

from . import defaults

# How pydantic writes a SecretStr.
_HIDDEN = b'"**********"'


@dataclass(slots=True)
class Options:
    service: str | None = None
    # The keys of `tool_execution` that are replaced.
    execution: Json = field(default_factory=dict)

    @classmethod
    def of(cls, service: str | None, **given: Any) -> "Options":
        try:
            checked = ToolExecution.model_validate(
                {k: v for k, v in given.items() if v is not None}
            )
        except ValidationError as error:
            problem = error.errors()[0]
            raise DefinitionError(f"task.options: {problem['loc'][0]}: {problem['msg']}.") from None
        return cls(service, checked.model_dump(exclude_unset=True))


def _seconds(duration: Any, what: str) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not (isinstance(seconds, int | float | Decimal) and seconds <= MAX_SECONDS):
        raise DefinitionError(f"{what} takes seconds or a timedelta, up to ten years.")
    return cast(float, seconds)


def escaped(name: str) -> str:
    return name.replace("%", "%25").replace("/", "%2F").replace("@", "%40")


class HandlerSteps:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._run = context.run
        self._names: set[str] = set()
        self._rounds = itertools.count(1)

    def _refuse_inside_step(self) -> None:
        if self._run.is_inside_step:
            raise DefinitionError("A step cannot use the task. Move this call into the handler.")

    async def numbered(self, prefix: str) -> str:
        self._refuse_inside_step()
        return f"{prefix}{await self._run.number(prefix, lambda number: f'{prefix}{number}')}"

    def _path_of_step(self, name: str, function: Any) -> str:
        self._refuse_inside_step()
        if not (isinstance(name, str) and callable(function)):
            raise DefinitionError(
                "task.step takes a name, a function and its arguments. Do not call the function."
            )
        if not name or name in self._names:
            raise DefinitionError(
                f"Each step needs a name of its own, but '{name}' is empty or was used before. "
                'In a loop, add the item to it: f"fetch {item_id}".'
            )
        self._names.add(name)
        return escaped(name)

    async def step(
        self,
        options: Options,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Json,
        to_json: Callable[[Any], Any] | None = None,
    ) -> Any:
        """With `to_json`, the name is a function's, and may be used again."""
        if to_json:
            path = await self.numbered(f"{escaped(name)}()@")
        else:
            path = self._path_of_step(name, function)
        run, program, shadow = self._run, self.context.program, self.context.shadow

        async def record() -> Entry:
            started, policy = time.monotonic(), program.app.tool_execution
            policy = policy.model_copy(update=options.execution) if options.execution else policy
            try:
                if shadow:
                    result = shadow.step(path)
                else:
                    breaker = program.breaker(options.service or function)
                    attempt = partial(call_function, function, args, kwargs)
                    result = await breaker.call(run, path, attempt, policy=policy)
                    result = to_json(result) if to_json else result
                if secrets.may_be_in(result, also=b'"$file"'):
                    result = files.masked(secrets.scrub(exact_json.round_trip(result)[1]))
                ms = int((time.monotonic() - started) * 1000)
                entry: Entry = await run.record(StepResult(path=path, value=result, duration_ms=ms))
            except (Uncertain, Refused) as error:
                entry = await run.fail(path, "step_failed", f"'{name}' failed: {brief(str(error))}")
            except StepFailed as error:
                entry = await run.fail(path, error.cause, f"'{name}' failed. {error}")
            except JsonError as error:
                reason = brief(f"'{name}' ran, but its result cannot be stored as JSON: {error}")
                entry = await run.fail(path, "unstorable_result", reason)
            run.log.debug("step", step=path, result="ok" if entry.KIND == "step" else "failed")
            return entry

        result = await run.operate(path, partial(run.step, path, StepResult, record))
        return exact_json.copy(result.value)

    async def call(self, options: Options, tool: str, arguments: Json, **how: Any) -> Any:
        self._refuse_inside_step()
        if options.service:
            raise DefinitionError("Only a step names its service. Give the tool a `downstream`.")
        gateway, given = self.context.gateway, exact_json.plain(arguments)
        if _HIDDEN in exact_json.dumps(given) and re.search(r"Secret\w*\(b?'\*", repr(arguments)):
            raise DefinitionError(
                "A secret would be sent as asterisks. Give the tool `auth` instead."
            )
        content = exact_json.digest(tool, given)

        def path_of(number: int) -> str:
            return f"{tool}@{gateway.key_of(content, number)[:12]}"

        key = gateway.key_of(content, await self._run.number(content, path_of))
        path = f"{tool}@{key[:12]}"
        round = next(self._rounds)
        built = {
            n: (deepcopy(item), given[n]) for n, item in arguments.items() if holds_models(item)
        }

        async def work() -> CallResult:
            before = built_arguments.set(built)
            try:
                return await gateway.call(path, round, tool, given, key, options.execution, **how)
            finally:
                built_arguments.reset(before)

        return exact_json.copy((await self._run.operate(path, work)).data)

    async def ask(self, prompt: str, data: Any, schema: Any, given: Sequence[Source]) -> Any:
        if self.context.agent.model is None:
            name = self.context.program.name
            raise DefinitionError(f"task.ask needs a model. Give the agent '{name}' one.")
        sources, data = attachments.as_sources(given), exact_json.round_trip(data)[1]
        asked = [prompt, data, sources] if sources else [prompt] if data is None else [prompt, data]
        root = await self.numbered(f"ask@{exact_json.digest(*asked)[:12]}.")
        shape = None if schema is None else Shape(schema)
        work = partial(self._converse, root, next(self._rounds), prompt, data, shape, sources)
        return await self._run.operate(root, work, is_root=True)

    async def _converse(
        self,
        root: str,
        round: int,
        prompt: str,
        data: Any,
        shape: Shape | None,
        sources: list[Source],
    ) -> Any:
        context, agent = self.context, self.context.agent
        instructions, message = agent.instructions, documents.escaped(context.screen.masked(prompt))
        shown = await context.attachments.show(data, sources)
        if data is not None or sources:
            instructions += f"\n\n{documents.DATA_RULE}"
            message += f"\n\n{documents.render(documents.of_data(context.screen, {}, shown))}"
        question = UserMessage(message, shown.files)
        conversation = answers.begin(instructions, shape.schema if shape else None, question)
        final = answers.Answers(self._run, shape, agent.max_output_retries)
        for number in itertools.count(1):
            path = f"{root}/turn{number}"
            turn = await context.model.turn(path, round, conversation)
            with contextlib.suppress(WrongAnswer):
                answer = await final.accept(path, turn, conversation)
                answer = shape.parse(answer) if shape else answer
                if shape and not self._run.journal.is_from_format_1:
                    await defaults.fix(self._run, f"{root}/defaults", answer)
                return answer

    async def remember(self, fields: Json) -> Json:
        if (memory := self.context.memory) is None:
            name = self.context.program.name
            raise DefinitionError(f"task.remember needs a memory. Give '{name}' `memory: {{}}`.")
        with contextlib.suppress(JsonError):  # The step says why it cannot be stored.
            fields = exact_json.round_trip(fields)[1]
        path = await self.numbered("remember@")

        return await self._run.operate(path, partial(memory.remember, path, fields))

    async def sleep(self, duration: float | timedelta) -> None:
        seconds = _seconds(duration, "task.sleep")
        run, waiting = self._run, self._run.waiting
        is_main = asyncio.current_task() is run.activity.main
        path = await self.numbered("sleep@" if is_main else f"sleep@{seconds:g}s.")

        async def record() -> Entry:
            if not self.context.shadow:
                await waiting.sleep_until(
                    await waiting.deadline(f"{path}/timer", seconds), "sleeping"
                )
            return await run.record(StepResult(path=path))

        await run.operate(path, partial(run.step, path, StepResult, record))

    async def next_event(self, timeout: float | timedelta | None) -> Event | None:
        seconds = None if timeout is None else _seconds(timeout, "A timeout")
        run, arrivals = self._run, self.context.arrivals
        path = await self.numbered("next_event@")

        async def record() -> Entry:
            try:
                return await arrivals.next_event(path, seconds)
            except StepFailed as error:
                return await run.fail(path, error.cause, str(error))

        async def work() -> list[Event]:
            await run.step(path, Joined, record)
            return await arrivals.take_in(path)

        try:
            events = await run.operate(path, work, is_root=True)
        except asyncio.CancelledError:
            if not run.activity.closed:
                await arrivals.give_back(path)
            raise
        return next(iter(events), None)

    async def wait_for_signal(self, name: str, timeout: float | timedelta | None) -> Any:
        if not (isinstance(name, str) and signals.NAME.fullmatch(name)):
            raise DefinitionError(signals.BAD_NAME)
        seconds = None if timeout is None else _seconds(timeout, "A timeout")
        run, shadow = self._run, self.context.shadow
        path = await self.numbered(f"{signals.PATH}{name}.")

        async def record() -> Entry:
            if not shadow:
                return await self.context.signals.receive(path, name, seconds)
            entry = StepResult(path=path)
            with contextlib.suppress(Refused):
                entry.value = shadow.step(path)
            return await run.record(entry)

        try:
            signal = (await run.operate(path, partial(run.step, path, StepResult, record))).value
        except asyncio.CancelledError:
            if not run.activity.closed:
                await self.context.signals.give_back(path)
            raise
        return exact_json.copy(signal["data"]) if signal else None

    async def delegate(self, agent: str, data: Any) -> Any:
        self._refuse_inside_step()
        if not isinstance(agent, str):
            raise DefinitionError("task.delegate takes the name of one of the app's agents.")
        run, shadow, data = self._run, self.context.shadow, exact_json.plain(data)
        content = exact_json.digest("/delegate", agent, data)

        def path_of(number: int) -> str:
            return f"delegate@{escaped(agent)}.{self.context.gateway.key_of(content, number)[:12]}"

        path = path_of(await run.number(content, path_of))

        async def record() -> Entry:
            try:
                if shadow:
                    output = shadow.step(path)
                else:
                    output = await self.context.children.output_of(path, agent, data, path[-12:])
            except Refused as error:
                return await run.fail(path, "step_failed", f"'{agent}' failed: {error}")
            except StepFailed as error:
                return await run.fail(path, error.cause, str(error))
            return await run.record(StepResult(path=path, value=output))

        try:
            result = await run.operate(path, partial(run.step, path, StepResult, record))
        except asyncio.CancelledError:
            if not run.activity.closed:
                run.waiting.given_up.append(path)
            raise
        return exact_json.copy(result.value)
