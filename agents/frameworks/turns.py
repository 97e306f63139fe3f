"""A step in which another framework calls a model, with our quotas, budgets and retries."""

import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from stepline.agents.models import tokens
from stepline.agents.program import Context
from stepline.schemas import errors
from stepline.schemas.definitions import Model
from stepline.schemas.support import brief, exact_json, secrets
from stepline.state.journal.entries import Entry, Failure, Json, ModelTurn, StepResult, TurnFailure
from stepline.tools.downstream.breaker import CircuitBreaker

from . import faults

_CHARS_PER_TOKEN = 3


class Meter:
    """Counts the model requests of one step. Call `begin` before each, and `end` after it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._permits = contextlib.AsyncExitStack()
        self._permit: Any = None
        self._usage = Counter[str]()
        self._about: Json = {}
        self._said: Json = {}
        self._listed: Model | None = None

    async def begin(self, model: str, chars: int) -> None:
        """Wait for room in the model's quota.

        `model` is `VENDOR:NAME`, and `chars` is roughly the prompt's length.
        """
        context, estimate = self._context, chars // _CHARS_PER_TOKEN
        listed = (m for m in context.agent.models if _bare(m.name) == _bare(model))
        self._listed = own = next(listed, None)
        if not (own and own.prices) and any(b.money is not None for b in context.agent.budgets):
            reason = (
                f"A budget in money needs prices. List {model} with them as the agent's `model`."
            )
            raise errors.StepFailed(reason, cause="no_prices")
        sent = {"fewest_tokens": 0, "most_tokens": estimate}
        self._about = {"model": own.name if own else model, "sent": sent}
        limiter = context.program.catalogue.limiter(own.downstream_name if own else model)
        admitted = limiter.admitted(context.run, context.event, tokens=estimate)
        self._permit = await self._permits.enter_async_context(admitted)
        self._permits.enter_context(self._permit.sending())

    def end(self, text: str, calls: Iterable[tuple[str, str, Any]], **usage: int | None) -> None:
        """Record what the model said and used.

        Each of `calls` is an ID, a tool's name and its arguments. `usage` takes counts such as
        `input_tokens` and `output_tokens`.
        """
        counts = {name: count for name, count in usage.items() if count}
        self._usage.update(counts, model_calls=1)
        self._permit.tokens = tokens.total(counts) or self._permit.tokens
        listed = [{"id": i, "name": tool, "arguments": _as_text(given)} for i, tool, given in calls]
        self._said = {"text": text, "calls": listed}

    async def _attempt(self, work: "Work") -> Any:
        async with self._permits:
            try:
                return await work(self)
            except Exception as error:
                fault = faults.of_request(error)
                self._usage["lost_calls"] += bool(self._about) and isinstance(fault, errors.NoReply)
                raise fault from None


Work = Callable[[Meter], Awaitable[Any]]


async def record(context: Context, path: str, breaker: CircuitBreaker, work: Work) -> Entry:
    """The work of the step at `path`. It is a model's turn if it makes a request."""
    run, meter, started = context.run, Meter(context), time.monotonic()
    follows_crash, spending = run.waiting.follows_crash, context.gateway.spending
    entry: Entry
    try:
        await spending.model_to_use()  # Which asks a person, if a budget says so.
        value = await breaker.call(run, path, lambda: meter._attempt(work))
        value, said = secrets.scrub(exact_json.round_trip([value, meter._said])[1])
        about = meter._about
        entry = ModelTurn(**about, **said, native=value) if about else StepResult(value=value)
    except (errors.StepFailed, errors.Uncertain, errors.JsonError) as error:
        usual = "model_failed" if meter._about else "step_failed"
        cause = error.cause if isinstance(error, errors.StepFailed) else usual
        kind = TurnFailure if meter._about else Failure
        entry = kind(**meter._about, cause=cause, reason=brief(str(error)))
    meter._usage["lost_calls"] += follows_crash and bool(meter._about)
    entry.path, entry.usage = path, (usage := dict(+meter._usage))
    entry.duration_ms = int((time.monotonic() - started) * 1000)
    await run.record(entry)
    if calls := usage.get("model_calls"):
        prices = meter._listed and meter._listed.prices
        money = prices.of(usage) if prices else 0
        await spending.add(calls=calls, tokens=tokens.total(usage), money=money)
        run.log.info("model turn", step=path, model=meter._about["model"], **usage)
    return entry


def _bare(model: str) -> str:
    """Frameworks have their own names for vendors."""
    return model.partition(":")[2] or model


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else exact_json.dumps(arguments).decode()
