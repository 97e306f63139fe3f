"""Asks a model for its next turn, as a durable step, and checks the way there and back."""

import dataclasses
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from stepline.agents.models import integrity, reasoning, tokens
from stepline.agents.models.exchange import CUT_OFF, TRUNCATED, Exchange, ReadyModel
from stepline.agents.models.prompts import CheckedPrompt, JournaledTurn, ToolCall, Turn, texts_of
from stepline.schemas.definitions.model import Model
from stepline.schemas.errors import Dropped, PromptTooLarge, StepFailed, Uncertain
from stepline.schemas.wire.events import Event
from stepline.state.journal.entries import Entry
from stepline.state.runs.run import Run
from stepline.tools.policy.budgets import Spending

_IDS_LOGGED = 20
_MOST_PAUSES = 10


@dataclass(slots=True)
class ModelSteps:
    """One task's way to its model. The first of `models` is used unless a budget names another."""

    models: Sequence[ReadyModel]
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
        stored = await run.step(path, "model", lambda: self._record(path, round, prompt, shrink_on))
        if "cause" in stored:
            raise PromptTooLarge
        entry = run.journal.get(path)
        return JournaledTurn(
            stored["text"],
            [ToolCall(**call) for call in stored["calls"]],
            stored.get("stop", "finished"),
            entry.usage if entry and entry.usage else {},
            stored.get("native"),
            stored["model"],
            stored.get("prefix", ""),
            stored.get("turns_without_reasoning", 0),
        )

    async def _record(
        self, path: str, round: int, prompt: CheckedPrompt, shrink_on: Collection[str]
    ) -> Entry:
        run, started = self.run, time.monotonic()
        exchange, turn = Exchange(self.models[0], run, self.event, self.capture), None
        # A provider may charge for a request whose answer never reached the journal.
        exchange.usage["lost_calls"] += run.follows_crash
        value: dict[str, Any]
        try:
            cheaper = await self.spending.model_to_use()
            exchange.model = next(
                (m for m in self.models if m.definition is cheaper), exchange.model
            )
            turn = await exchange.complete(path, prompt)
            value = _to_journal(turn, exchange, prompt)
        except Dropped as error:
            value = {"cause": error.cause, "reason": str(error), "incident": error.details}
        except StepFailed as error:
            value = {"cause": error.cause, "reason": str(error)}
        except Uncertain as error:
            value = {"cause": "model_failed", "reason": f"The model failed: {error}"}

        # What the caller will send again in parts is no failure, so a retried task keeps it.
        kind = "model" if "cause" not in value or value["cause"] in shrink_on else "failure"
        model, usage = exchange.model.definition, dict(+exchange.usage)
        value |= {"model": model.name, "sent": exchange.sent}
        ms = int((time.monotonic() - started) * 1000)
        entry = await run.record(path, kind, value, duration_ms=ms, usage=usage)
        if calls := usage.get("model_calls"):
            money = model.prices.of(usage) if model.prices else 0
            await self.spending.add(calls=calls, tokens=tokens.total(usage), money=money)
        run.log.info("model turn", step=path, round=round, **_summary(prompt, turn, value), **usage)
        return entry


def _to_journal(turn: Turn, exchange: Exchange, prompt: CheckedPrompt) -> dict[str, Any]:
    unusual = {
        "stop": turn.stop != "finished" and turn.stop,
        "native": turn.native,
        "prefix": reasoning.prefix_of(exchange.model.definition, prompt),
        "turns_without_reasoning": exchange.turns_without_reasoning,
    }
    usual = {"text": turn.text, "calls": list(map(dataclasses.asdict, turn.calls))}
    return usual | {name: value for name, value in unusual.items() if value}


def _summary(prompt: CheckedPrompt, turn: Turn | None, value: dict[str, Any]) -> dict[str, Any]:
    """Sizes and IDs for the log, and no content."""
    text = turn.text if turn else ""
    cited = [i for shown in prompt.lists for i in integrity.cited(shown.records, text)]
    return {
        "result": value.get("cause", "ok"),
        "messages": len(prompt.messages),
        "message_chars": [sum(map(len, texts_of(message))) for message in prompt.messages],
        "call_ids": [call.id for call in turn.calls] if turn else [],
        "estimated_tokens": value["sent"].get("most_tokens"),
        "records": value["sent"].get("records", {}),
        "cited": len(cited),
        "cited_ids": cited[:_IDS_LOGGED],
        "truncated": value.get("cause") in (TRUNCATED, CUT_OFF, "truncated_at_gateway"),
    }
