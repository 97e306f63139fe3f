"""Asks a model for its next turn, as a durable step, and checks the way there and back."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from stepline.agents.models import client, integrity, tokens
from stepline.agents.models.turns import Prompt, Turn
from stepline.schemas import secrets
from stepline.schemas.errors import StepFailed
from stepline.schemas.events import Event
from stepline.schemas.model_definition import Model
from stepline.state.entries import Entry
from stepline.state.run import Run
from stepline.tools.budgets import Spending
from stepline.tools.faults import NoReply, Uncertain
from stepline.tools.quotas import Limiter
from stepline.tools.retries import Downstream

OVERFLOW, CUT_OFF, TRUNCATED = "context_overflow", "output_cut_off", "truncated_at_server"
_IDS_LOGGED = 20


class TooLarge(Exception):
    """The request or its answer did not fit, and the caller said that it can send less."""


@dataclass(slots=True)
class ReadyModel:
    definition: Model
    complete: client.Complete
    limiter: Limiter
    downstream: Downstream


class ModelSteps:
    """One task's way to its model. The first of `models` is used unless a budget names another."""

    def __init__(
        self,
        models: Sequence[ReadyModel],
        run: Run,
        event: Event,
        spending: Spending,
        capture: bool,
    ) -> None:
        self._models = models
        self._run = run
        self._event = event
        self._spending = spending
        self._capture = capture

    @property
    def definition(self) -> Model:
        return self._models[0].definition

    async def turn(
        self, path: str, round: int, prompt: Prompt, shrink_on: Collection[str] = ()
    ) -> Turn:
        """The journaled turn at `path`. Raises TooLarge for those causes, or else StepFailed."""
        run = self._run
        stored = await run.step(path, "model", lambda: self._record(path, round, prompt, shrink_on))
        if "cause" in stored:
            raise TooLarge
        entry = run.journal.get(path)
        usage = entry.usage if entry and entry.usage else {}
        return Turn(
            stored["text"],
            stored["calls"],
            "finished",
            usage,
            stored.get("native"),
            stored["model"],
        )

    async def _record(
        self, path: str, round: int, prompt: Prompt, shrink_on: Collection[str]
    ) -> Entry:
        run, started = self._run, time.monotonic()
        model, turn = self._models[0], None
        sent: dict[str, Any] = {}
        # A provider may charge for a request whose answer never reached the journal.
        lost = Counter(lost_calls=int(run.follows_crash))
        value: dict[str, Any]
        try:
            cheaper = await self._spending.model_to_use()
            model = next((ready for ready in self._models if ready.definition is cheaper), model)
            turn = await self._send(model, path, prompt, sent, lost)
            _check_usable(model.definition, turn, sent)
            value = turn.to_json()
        except integrity.Dropped as error:
            value = {"cause": error.cause, "reason": str(error), "incident": error.details}
        except StepFailed as error:
            value = {"cause": error.cause, "reason": str(error)}
        except Uncertain as error:
            value = {"cause": "model_failed", "reason": f"The model failed: {error}"}

        # What the caller will send again in parts is no failure, so a retried task keeps it.
        kind = "model" if "cause" not in value or value["cause"] in shrink_on else "failure"
        usage = (
            {name: n for name, n in turn.usage.items() if n} | {"model_calls": 1} if turn else {}
        )
        usage |= +lost
        value |= {"model": model.definition.name, "sent": sent}
        ms = int((time.monotonic() - started) * 1000)
        entry = await run.record(path, kind, value, duration_ms=ms, usage=usage)
        if turn:
            prices = model.definition.prices
            await self._spending.add(
                calls=1, tokens=_total(turn), money=prices.of(usage) if prices else 0
            )
        summary = _summary(prompt, turn, value)
        run.log.info("model turn", step=path, round=round, **summary, **usage)
        return entry

    async def _send(
        self, model: ReadyModel, path: str, prompt: Prompt, sent: dict[str, Any], lost: Counter[str]
    ) -> Turn:
        """Fills `sent` with the request's measures, which are journaled whatever comes of it."""
        definition, run = model.definition, self._run
        body, room = client.encode(definition, prompt), tokens.answer_room(definition)
        most = tokens.bounds(definition, prompt).most
        fewest = tokens.fewest_to_report(definition, prompt)
        sent.update(bytes=len(body), fewest_tokens=fewest, most_tokens=most)
        if self._capture:
            sent["body"] = secrets.mask(body.decode())
        if window := definition.context_tokens:
            sent.update(window=window, answer_room=room)
            if most + room > window:
                raise StepFailed(
                    f"The request may take {most} tokens and its answer {room}, but context_tokens "
                    f"is {window}. Nothing was cut to make it fit. Its largest part is "
                    f"{_largest_part(prompt)}; list fewer fields, declare `records`, or use a "
                    "larger model.",
                    cause=OVERFLOW,
                )
        if counts := integrity.verify(body, prompt):
            sent["records"] = counts

        async def attempt() -> Turn:
            async with model.limiter.admitted(run, self._event, tokens=most + room) as admission:
                try:
                    with admission.sending():
                        turn = await model.complete(prompt, body)
                except NoReply:
                    lost["lost_calls"] += 1
                    raise
                admission.tokens = _total(turn) or admission.tokens
                return turn

        turn = await model.downstream.call(run, path, attempt)
        turn.model = definition.name
        return turn


def _total(turn: Turn) -> int:
    return turn.usage.get("input_tokens", 0) + turn.usage.get("output_tokens", 0)


def _largest_part(prompt: Prompt) -> str:
    sizes = {"the instructions": len(prompt.instructions)}
    sizes["the tool definitions"] = 3 * sum(offer.most_tokens for offer in prompt.tools)
    for number, message in enumerate(prompt.messages, 1):
        name = "the event" if number == 1 else f"message {number}"
        name += ", a tool's result" if isinstance(message, list) else ""
        sizes[name] = sum(map(len, tokens.texts_of(message)))
    return max(sizes, key=sizes.__getitem__)


def _check_usable(model: Model, turn: Turn, sent: dict[str, Any]) -> None:
    fewest, reported = sent["fewest_tokens"], turn.usage.get("input_tokens", 0)
    if model.detect_truncation and tokens.was_truncated(fewest, reported):
        raise StepFailed(
            f"At least {fewest} tokens were sent, but the server read {reported}: it or a gateway "
            "truncated the prompt, so its answer was not used. See `stepline tasks diagnose`.",
            cause=TRUNCATED,
        )
    if turn.stop == "cut_off":
        reason = "The model's reply was cut short, so none of it was used. Raise max_output_tokens."
        raise StepFailed(reason, cause=CUT_OFF)
    if turn.stop == "refused":
        reason = f"The model refused to answer. {secrets.brief(turn.text)}".strip()
        raise StepFailed(reason, cause="model_refused")


def _summary(prompt: Prompt, turn: Turn | None, value: dict[str, Any]) -> dict[str, Any]:
    """Sizes and IDs for the log, and no content."""
    cited = [
        i
        for shown in prompt.lists
        for i in integrity.cited(shown.records, turn.text if turn else "")
    ]
    return {
        "result": value.get("cause", "ok"),
        "messages": len(prompt.messages),
        "message_chars": [sum(map(len, tokens.texts_of(message))) for message in prompt.messages],
        "call_ids": [call["id"] for call in turn.calls] if turn else [],
        "estimated_tokens": value["sent"].get("most_tokens"),
        "records": value["sent"].get("records", {}),
        "cited": len(cited),
        "cited_ids": cited[:_IDS_LOGGED],
        "truncated": value.get("cause") in (TRUNCATED, CUT_OFF, "truncated_at_gateway"),
    }
