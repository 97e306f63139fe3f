"""The requests that one turn takes: measured, checked, held to quotas, and retried."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from stepline.schemas import errors
from stepline.schemas.definitions import Model
from stepline.schemas.support import secrets
from stepline.schemas.wire import Event, files
from stepline.state.journal.entries import Sent
from stepline.state.runs import Run
from stepline.tools.downstream.breaker import CircuitBreaker
from stepline.tools.downstream.quotas import Limiter

from . import file_sizes, integrity, reasoning, tokens
from .prompts import CheckedPrompt, Message, Prompt, Turn, UserMessage, files_in, texts_of
from .provider_errors import OVERFLOW
from .routes import Inspect, Route

CUT_OFF, TRUNCATED = "output_cut_off", "truncated_at_server"
MAX_PROMPT_FILE_BYTES = 20 * 1024 * 1024
_CANARY = "This is a test of the connection. Call no tool, and answer as briefly as you may."
_UNUSABLE = {
    "cut_off": (
        CUT_OFF,
        "hit the limit on output, which thinking counts towards. Raise max_output_tokens",
    ),
    "overflow": (OVERFLOW, "ran into the end of its window. Send less, or use a larger model"),
    "unknown": (CUT_OFF, "ended early, for a reason of the provider's own"),
}


@dataclass(slots=True)
class ReadyModel:
    definition: Model
    route: Route
    limiter: Limiter
    breaker: CircuitBreaker


def canary_for(prompt: Prompt) -> CheckedPrompt:
    """The same instructions, tools and schema, with nothing of any task's."""
    question: list[Message] = [UserMessage(_CANARY)]
    return CheckedPrompt(prompt.instructions, question, prompt.tools, prompt.output_schema)


@dataclass(slots=True)
class Exchange:
    model: ReadyModel
    run: Run
    event: Event
    capture: bool
    # The request's measures and what it cost, which are journaled whatever comes of it.
    sent: Sent = field(default_factory=Sent)
    usage: Counter[str] = field(default_factory=Counter)
    turns_without_reasoning: int = 0

    async def complete(self, path: str, prompt: CheckedPrompt) -> Turn:
        """A turn that can be used. Raises StepFailed, Uncertain or Outage."""
        definition, breaker = self.model.definition, self.model.breaker
        self._measure(prompt)
        self.turns_without_reasoning = reasoning.turns_to_strip(definition, prompt)
        attempt, canary = partial(self._attempt, prompt), partial(self._canary, prompt)
        turn = await breaker.call_if_up(self.run, path, attempt, breaker.policy, canary=canary)
        _check_usable(definition, turn, self.sent["fewest_tokens"])
        return turn

    def _measure(self, prompt: CheckedPrompt) -> None:
        definition = self.model.definition
        (floor, most), room = tokens.bounds(definition, prompt), tokens.answer_room(definition)
        fewest = tokens.fewest_to_report(definition, prompt, floor)
        self.sent = Sent(bytes=0, fewest_tokens=fewest, most_tokens=most)
        if sum(len(file.data) for file in files_in(prompt)) > MAX_PROMPT_FILE_BYTES:
            reason = (
                f"The files of one prompt may take {MAX_PROMPT_FILE_BYTES // 2**20} MiB in all."
            )
            raise errors.StepFailed(reason, cause=files.TOO_LARGE)
        if window := definition.context_tokens:
            self.sent |= Sent(window=window, answer_room=room)
            if most + room > window:
                raise errors.StepFailed(
                    f"The request may take {most} tokens and its answer {room}, but context_tokens "
                    f"is {window}. Nothing was cut to make it fit. Its largest part is "
                    f"{_largest_part(prompt)}; list fewer fields, declare `records`, or use a "
                    "larger model.",
                    cause=OVERFLOW,
                )

    async def _attempt(self, whole: CheckedPrompt) -> Turn:
        prompt = reasoning.as_sent(self.model.definition, whole, self.turns_without_reasoning)
        try:
            turn = await self._request(
                prompt, self.sent["most_tokens"], lambda body: self._inspect(body, prompt)
            )
        except errors.Rejected as rejection:
            # What the digest cannot know: a new key or account, or a turn of an older release.
            has_reasoning = any(isinstance(m, Turn) and m.native for m in prompt.messages)
            if not (has_reasoning and reasoning.is_refused_in(rejection.complaint)):
                raise
            self.turns_without_reasoning = len(reasoning.turns_in(whole))
            raise errors.TryAgain from None
        if turn.stop == "malformed":
            raise errors.Uncertain(
                "it wrote a call or an answer that its provider threw away", own=True
            )
        return turn

    async def _request(self, prompt: Prompt, most_tokens: int, inspect: Inspect) -> Turn:
        model = self.model
        estimate = most_tokens + tokens.answer_room(model.definition)
        async with model.limiter.admitted(self.run, self.event, tokens=estimate) as permit:
            try:
                with permit.sending():
                    turn = await model.route(prompt, inspect)
            except errors.NoReply:
                self.usage["lost_calls"] += 1
                raise
            except errors.RateLimited as limited:
                self._refuse_if_beyond(limited)
                raise
            permit.tokens = tokens.total(turn.usage) or permit.tokens
        self.usage.update(turn.usage, model_calls=1)
        return turn

    def _refuse_if_beyond(self, limited: errors.RateLimited) -> None:
        if limited.token_limit and self.sent["fewest_tokens"] > limited.token_limit:
            raise errors.StepFailed(
                f"The request takes at least {self.sent['fewest_tokens']} tokens, and the "
                f"account's rate limit is {limited.token_limit}, so it can never pass: {limited}",
                cause=OVERFLOW,
            ) from None

    def _inspect(self, body: bytes, prompt: CheckedPrompt) -> None:
        self.sent["bytes"] = len(body)
        if self.capture:
            text = body.decode()
            for file in files_in(prompt):  # They would be stored again with every turn.
                for form in integrity.forms_of(file):
                    text = text.replace(form, "(a file)")
            self.sent["body"] = secrets.mask(text)
        if counts := integrity.verify(body, prompt):
            self.sent["records"] = counts

    async def _canary(self, prompt: Prompt) -> bool:
        canary = canary_for(prompt)
        try:
            await self._request(canary, tokens.bounds(self.model.definition, canary).most, len)
        except (errors.StepFailed, errors.Unavailable, errors.Uncertain, errors.TryAgain):
            return False
        return True


def _largest_part(prompt: CheckedPrompt) -> str:
    sizes = {"the instructions": len(prompt.instructions)}
    sizes["the tool definitions"] = 3 * tokens.most_for_tools(prompt.tools)
    sizes["its files"] = 3 * sum(map(file_sizes.most_tokens, files_in(prompt)))
    for number, message in enumerate(prompt.messages, 1):
        name = "the event" if number == 1 else f"message {number}"
        name += ", a tool's result" if isinstance(message, list) else ""
        sizes[name] = sum(map(len, texts_of(message)))
    return max(sizes, key=sizes.__getitem__)


def _check_usable(model: Model, turn: Turn, fewest: int) -> None:
    reported = turn.usage.get("input_tokens", 0)
    if model.detect_truncation and tokens.was_truncated(fewest, reported):
        raise errors.StepFailed(
            f"At least {fewest} tokens were sent, but the server read {reported}: it or a gateway "
            "truncated the prompt, so its answer was not used. See `stepline tasks diagnose`.",
            cause=TRUNCATED,
        )
    if turn.stop == "refused":
        reason = f"The model refused to answer. {secrets.brief(turn.text)}".strip()
        raise errors.StepFailed(reason, cause="model_refused")
    if turn.stop not in ("finished", "paused", "empty"):
        cause, why = _UNUSABLE.get(turn.stop, _UNUSABLE["unknown"])
        raise errors.StepFailed(
            f"None of the model's reply was used, because it {why}.", cause=cause
        )
