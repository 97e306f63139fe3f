"""Asks a model for its next turn, as a durable step, and checks the way there and back."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from stepline.schemas.definitions import Model
from stepline.schemas.errors import Dropped, PromptTooLarge, StepFailed, Uncertain
from stepline.schemas.support import brief, private
from stepline.schemas.wire import Event
from stepline.schemas.wire.files import UNSUPPORTED
from stepline.state.journal.entries import Entry, ModelTurn, TurnFailure
from stepline.state.runs import Outage, Run, Wait
from stepline.tools.policy.budgets import Spending

from . import integrity, reasoning, tokens
from .exchange import CUT_OFF, TRUNCATED, Exchange, ReadyModel
from .prompts import CheckedPrompt, JournaledTurn, ToolCall, Turn, texts_of
from .provider_errors import OVERFLOW

_IDS_LOGGED = 20
_MOST_PAUSES = 10
_UNFIT = (OVERFLOW, UNSUPPORTED)


@dataclass(slots=True)
class ModelSteps:
    """One task's way to its models: those that it prefers, and then those that budgets name."""

    models: Sequence[ReadyModel]
    preferred: int
    run: Run
    event: Event
    spending: Spending
    capture: bool

    @property
    def definition(self) -> Model:
        return self.models[0].definition

    async def turn(
        self, path: str, round: int, prompt: CheckedPrompt, shrink_on: Collection[str] = ()
    ) -> JournaledTurn:
        """The journaled turn at `path`, which is added to the prompt.

        Raises PromptTooLarge for the causes in `shrink_on`, and StepFailed for others.
        """
        for pauses in range(_MOST_PAUSES + 1):
            step = f"{path}/more{pauses}" if pauses else path
            turn = await self._step(step, round, prompt, shrink_on)
            prompt.messages.append(turn)
            if turn.stop != "paused":
                return turn
        reason = f"The provider paused the model's turn more than {_MOST_PAUSES} times."
        raise StepFailed(reason, cause="model_failed", step=path)

    async def _step(
        self, path: str, round: int, prompt: CheckedPrompt, shrink_on: Collection[str]
    ) -> JournaledTurn:
        run = self.run
        stored = await run.step(
            path, ModelTurn, lambda: self._record(path, round, prompt, shrink_on)
        )
        if stored.cause:
            raise PromptTooLarge
        calls = [ToolCall(call["id"], call["name"], call["arguments"]) for call in stored.calls]
        said = (stored.text, calls, stored.stop, stored.usage or {}, stored.native)
        return JournaledTurn(*said, stored.model, stored.prefix, stored.turns_without_reasoning)

    async def _complete(self, exchange: Exchange, path: str, prompt: CheckedPrompt) -> Turn:
        """From the first model that is up. `exchange.model` is left as the one that answered."""
        cheaper = await self.spending.model_to_use()
        models = [m for m in self.models if m.definition is cheaper] or self.models[
            : self.preferred
        ]
        while True:
            waits: list[Wait] = []
            for number, model in enumerate(models, 1):
                exchange.model = model
                try:
                    turn = await exchange.complete(_path_on(number, path), prompt)
                except Outage as outage:
                    waits.append(outage.wait)
                except (StepFailed, Uncertain) as error:
                    # What only a fallback cannot take must not fail for another model's outage.
                    is_unfit = isinstance(error, Uncertain) or error.cause in _UNFIT
                    if not (waits and is_unfit):
                        raise
                    self.run.log.warning(
                        "fallback failed", step=path, reason=private(brief(str(error)))
                    )
                else:
                    for passed, other in enumerate(models[: number - 1], 1):
                        other.breaker.forget(self.run, _path_on(passed, path))
                    return turn
            exchange.model = models[0]
            await self.run.waiting.outage(path, waits, models[0].breaker.policy.max_outage_seconds)

    async def _record(
        self, path: str, round: int, prompt: CheckedPrompt, shrink_on: Collection[str]
    ) -> Entry:
        run, started = self.run, time.monotonic()
        exchange, turn = Exchange(self.models[0], run, self.event, self.capture), None
        # A provider may charge for a request whose answer never reached the journal.
        exchange.usage["lost_calls"] += run.waiting.follows_crash
        entry: ModelTurn | TurnFailure
        try:
            turn = await self._complete(exchange, path, prompt)
            entry = _to_journal(turn, exchange, prompt)
        except (StepFailed, Uncertain) as error:
            entry = _failure(error, exchange, shrink_on)
        model, usage = exchange.model.definition, dict(+exchange.usage)
        entry.path, entry.usage = path, usage
        entry.duration_ms = int((time.monotonic() - started) * 1000)
        await run.record(entry)
        if calls := usage.get("model_calls"):
            money = model.prices.of(usage) if model.prices else 0
            await self.spending.add(calls=calls, tokens=tokens.total(usage), money=money)
        summary = _summary(prompt, turn, entry) | usage
        run.log.info("model turn", step=path, round=round, model=model.name, **summary)
        return entry


def _path_on(model_number: int, path: str) -> str:
    return path if model_number == 1 else f"{path}/model{model_number}"


def _failure(
    error: StepFailed | Uncertain, exchange: Exchange, shrink_on: Collection[str]
) -> ModelTurn | TurnFailure:
    about: Any = {"model": exchange.model.definition.name, "sent": exchange.sent}
    if isinstance(error, Uncertain):
        return TurnFailure(**about, cause="model_failed", reason=f"The model failed: {error}")
    if isinstance(error, Dropped):
        return TurnFailure(**about, cause=error.cause, reason=str(error), incident=error.details)
    kind = ModelTurn if error.cause in shrink_on else TurnFailure
    return kind(**about, cause=error.cause, reason=str(error))


def _to_journal(turn: Turn, exchange: Exchange, prompt: CheckedPrompt) -> ModelTurn:
    unusual = {
        "stop": turn.stop != "finished" and turn.stop,
        "native": turn.native,
        "prefix": reasoning.prefix_of(exchange.model.definition, prompt),
        "turns_without_reasoning": exchange.turns_without_reasoning,
    }
    return ModelTurn(
        text=turn.text,
        calls=[{"id": c.id, "name": c.name, "arguments": c.arguments} for c in turn.calls],
        model=exchange.model.definition.name,
        sent=exchange.sent,
        **{name: value for name, value in unusual.items() if value},
    )


def _summary(
    prompt: CheckedPrompt, turn: Turn | None, entry: ModelTurn | TurnFailure
) -> dict[str, Any]:
    """Sizes and IDs for the log, and no content."""
    text = turn.text if turn else ""
    cited = [i for shown in prompt.lists for i in integrity.cited(shown.records, text)]
    return {
        "result": entry.cause or "ok",
        "messages": len(prompt.messages),
        "message_chars": [sum(map(len, texts_of(message))) for message in prompt.messages],
        "call_ids": [call.id for call in turn.calls] if turn else [],
        "estimated_tokens": entry.sent.get("most_tokens"),
        "records": entry.sent.get("records", {}),
        "cited": len(cited),
        "cited_ids": cited[:_IDS_LOGGED],
        "truncated": entry.cause in (TRUNCATED, CUT_OFF, "truncated_at_gateway"),
    }
