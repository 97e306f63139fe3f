"""What a handler function is given."""

import asyncio
import contextlib
import copy
import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from stepline.agents.models.prompts import UserMessage
from stepline.agents.program import Context
from stepline.agents.prompting import answers, attachments, documents
from stepline.agents.prompting.attachments import Source
from stepline.schemas.definitions.parts import MAX_SECONDS
from stepline.schemas.errors import DefinitionError, JsonError, Refused, Uncertain, WrongAnswer
from stepline.schemas.support import Shape, brief, exact_json, secrets
from stepline.state.journal.entries import Entry, StepResult
from stepline.tools.kinds.functions import call_function

_inside_step: ContextVar[bool] = ContextVar("inside_step", default=False)


class Task:
    """One event and the durable operations on it.

    After a crash or a wait the handler runs again from the top, and each operation that has
    finished returns its journaled result. So keep clocks, randomness and I/O inside them.
    """

    def __init__(self, context: Context) -> None:
        program, run, event = context.program, context.run, context.event
        self.id = event.task_id
        self.event: Any = program.intake.typed(event.data)
        self.event_id = event.id
        self.key = event.record.key_text
        self.attributes = event.attributes
        self.user, self.tenant = event.identity.user, event.identity.tenant
        self.version = context.version
        self.memory: dict[str, Any] = copy.deepcopy(event.memory) if event.memory else {}
        self._context = context
        self._program = program
        self._run = run
        self._main = asyncio.current_task()
        self._gateway = context.gateway
        self._uses: Counter[str] = Counter()
        self._rounds = itertools.count(1)
        self._remembering = asyncio.Lock()

    def _use(self, name: str) -> int:
        if _inside_step.get():
            raise DefinitionError("A step cannot use the task. Move this call into the handler.")
        self._uses[name] += 1
        return self._uses[name]

    async def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a function until its result is journaled, and return that result as JSON data.

        A crash during the function runs it again. Make a write a tool, and use `call`.
        """
        path = name.replace("%", "%25").replace("/", "%2F").replace("@", "%40")
        if not name or self._use(path) > 1:
            raise DefinitionError(
                f"Each step needs a name of its own, but '{name}' is empty or was used before. "
                'In a loop, add the item to it: f"fetch {item_id}".'
            )

        async def attempt() -> Any:
            inside = _inside_step.set(True)
            try:
                return secrets.scrub(await call_function(function, args, kwargs))
            finally:
                _inside_step.reset(inside)

        breaker = self._program.breaker(getattr(function, "__qualname__", "function"))

        async def record() -> Entry:
            run, started = self._run, time.monotonic()
            try:
                shadow = self._gateway.shadow
                result = shadow.step(path) if shadow else await breaker.call(run, path, attempt)
                ms = int((time.monotonic() - started) * 1000)
                entry: Entry = await run.record(StepResult(path=path, value=result, duration_ms=ms))
            except (Uncertain, Refused) as error:
                entry = await run.fail(path, "step_failed", f"'{name}' failed: {brief(str(error))}")
            except JsonError as error:
                reason = f"'{name}' ran, but its result cannot be stored as JSON: {error}"
                entry = await run.fail(path, "unstorable_result", reason)
            run.log.debug("step", step=path, result="ok" if entry.KIND == "step" else "failed")
            return entry

        return (await self._run.step(path, StepResult, record)).value

    async def call(self, tool: str, /, **arguments: Any) -> Any:
        """Call one of the agent's tools, and return its checked result as JSON data."""
        self._use("@call")
        given = exact_json.loads(exact_json.dumps(arguments))
        key = self._gateway.identify(tool, given)
        # The arguments are in the path, so parallel branches may reach their calls in any order.
        path = f"{tool}@{key[:12]}"
        return (await self._gateway.call(path, next(self._rounds), tool, given, key)).data

    async def ask(
        self, prompt: str, *, data: Any = None, schema: Any = None, files: Sequence[Source] = ()
    ) -> Any:
        """Ask the agent's model. Pass outside text as `data`, so that it is marked as such.

        With a JSON Schema or a type, the answer is checked and parsed. Each of `files` is a URL,
        a `data:` URI, a File, or a file from the result of a step or a call.
        """
        agent, screen = self._context.agent, self._context.screen
        if agent.model is None:
            name = self._program.name
            raise DefinitionError(f"task.ask needs a model. Give the agent '{name}' one.")
        sources = attachments.as_sources(files)
        asked = [prompt, data, sources] if sources else [prompt] if data is None else [prompt, data]
        name = f"ask@{exact_json.digest(*asked)[:12]}"
        root, round = f"{name}.{self._use(name)}", next(self._rounds)
        shape = None if schema is None else Shape(schema)
        instructions, message = agent.instructions, documents.escaped(screen.masked(prompt))
        shown = await self._context.attachments.show(exact_json.round_trip(data)[1], sources)
        if data is not None or sources:
            document = documents.of_data(screen, {}, shown)
            instructions += f"\n\n{documents.DATA_RULE}"
            message += f"\n\n{documents.render(document)}"
        question = UserMessage(message, shown.files)
        conversation = answers.begin(instructions, shape.schema if shape else None, question)
        final = answers.Answers(self._run, shape, agent.max_output_retries)
        for number in itertools.count(1):
            path = f"{root}/turn{number}"
            turn = await self._context.model.turn(path, round, conversation)
            with contextlib.suppress(WrongAnswer):
                answer = await final.accept(path, turn, conversation)
                return shape.parse(answer) if shape else answer

    async def remember(self, **fields: Any) -> None:
        """Set fields of the key's memory, for its later events to find."""
        if self._context.memory is None:
            name = self._program.name
            raise DefinitionError(f"task.remember needs a memory. Give '{name}' `memory: {{}}`.")
        path = f"remember@{self._use('remember@')}"
        async with self._remembering:
            await self._context.memory.remember(path, fields)
        self.memory |= {name: copy.deepcopy(self._context.memory.data.get(name)) for name in fields}

    async def sleep(self, duration: float | timedelta) -> None:
        """Wait for some seconds, or weeks. The task is parked and holds nothing meanwhile."""
        seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
        if not seconds <= MAX_SECONDS:
            raise DefinitionError("task.sleep takes seconds or a timedelta, up to ten years.")
        # Parallel branches reach their sleeps in any order, so there the length tells them apart.
        name = "sleep@" if asyncio.current_task() is self._main else f"sleep@{seconds:g}s."
        run, path = self._run, f"{name}{self._use(name)}"

        async def record() -> Entry:
            if not self._gateway.shadow:
                await run.waiting.sleep_until(
                    await run.waiting.deadline(f"{path}/timer", seconds), "sleeping"
                )
            return await run.record(StepResult(path=path))

        await run.step(path, StepResult, record)
