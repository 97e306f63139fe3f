"""Asks a model for its next turn, as a durable step."""

import os
import time
from collections.abc import Awaitable, Callable
from typing import Any

import httpx

from stepline.agents.models import anthropic_messages, openai_chat, tokens
from stepline.agents.models.replies import read_reply
from stepline.agents.models.turns import Dialect, Prompt, Turn
from stepline.schemas import exact_json, secrets
from stepline.schemas.app_definition import Model, ToolExecution
from stepline.schemas.errors import DefinitionError, StepFailed
from stepline.state.entries import Entry
from stepline.state.run import Run
from stepline.tools.faults import BrokenContract, Uncertain, retry_after
from stepline.tools.retries import Downstream
from stepline.tools.transport import Transport, build_request

Complete = Callable[[Prompt], Awaitable[Turn]]

DIALECTS: dict[str, Dialect] = {"openai": openai_chat, "anthropic": anthropic_messages}
_CONNECT_SECONDS = 10


class HttpModel:
    """One request to a provider, with no retry."""

    def __init__(self, model: Model, transport: Transport) -> None:
        self._model = model
        self._transport = transport
        self._dialect = dialect = DIALECTS[model.name.partition(":")[0]]
        self._url = httpx.URL(dialect.endpoint((model.base_url or dialect.DEFAULT_URL).rstrip("/")))
        self._headers = dialect.headers(self._api_key())

    def _api_key(self) -> str | None:
        if self._model.api_key:
            return self._model.api_key.get_secret_value()
        # The provider's key from the environment is never sent to another server.
        if self._model.base_url:
            return None
        variable = self._dialect.KEY_VARIABLE
        if not (key := os.environ.get(variable, "").strip()):
            raise DefinitionError(f"{self._model.name} needs a key. Set {variable} or api_key.")
        secrets.remember(key)
        return key

    async def __call__(self, prompt: Prompt) -> Turn:
        body = self._dialect.request(self._model, prompt) | self._model.options
        content = exact_json.dumps({name: item for name, item in body.items() if item is not None})
        request = build_request("POST", self._url, self._headers, content, _CONNECT_SECONDS)
        try:
            reply = await self._transport.send(request, self._model.timeout_seconds)
        except BrokenContract as error:
            raise Uncertain(str(error)) from None
        wait = retry_after(reply.headers.get("retry-after"))
        return read_reply(self._dialect, reply.status, reply.body, wait)


class ModelSteps:
    def __init__(self, model: Model, complete: Complete, execution: ToolExecution) -> None:
        self._model = model
        self._complete = complete
        policy = execution.model_copy(update={"max_retries": model.max_retries})
        self._downstream = Downstream(f"model {model.name}", policy, needs_witness=True)

    async def turn(self, run: Run, path: str, round: int, prompt: Prompt) -> Turn:
        """The journaled turn at `path`. Raises StepFailed if no usable one can be had."""
        stored = await run.step(path, "model", lambda: self._record(run, path, round, prompt))
        return Turn(
            stored["text"], stored["calls"], native=stored.get("native"), model=stored["model"]
        )

    async def _record(self, run: Run, path: str, round: int, prompt: Prompt) -> Entry:
        started, fewest = time.monotonic(), tokens.fewest_tokens(prompt)
        usage: dict[str, int] = {}
        value: dict[str, Any]
        try:
            self._check_fit(fewest)
            turn = await self._downstream.call(run, path, lambda: self._complete(prompt))
            usage = {name: count for name, count in turn.usage.items() if count} | {
                "model_calls": 1
            }
            self._check_usable(turn, fewest)
            turn.model = self._model.name
            kind, value = "model", turn.to_json()
        except StepFailed as error:
            kind, value = "failure", {"cause": error.cause, "reason": str(error)}
        except Uncertain as error:
            kind, value = (
                "failure",
                {"cause": "model_failed", "reason": f"The model failed: {error}"},
            )
        ms = int((time.monotonic() - started) * 1000)
        entry = await run.record(path, kind, value, duration_ms=ms, usage=usage)
        run.log.info("model turn", step=path, round=round, result=value.get("cause", "ok"), **usage)
        return entry

    def _check_fit(self, fewest: int) -> None:
        window = self._model.context_tokens
        if window and fewest > window:
            raise StepFailed(
                f"The prompt has at least {fewest} tokens, but context_tokens is {window}. "
                "Nothing was cut to make it fit; list fewer fields, or use a larger model.",
                cause="context_overflow",
            )

    def _check_usable(self, turn: Turn, fewest: int) -> None:
        reported = turn.usage.get("input_tokens", 0)
        if self._model.detect_truncation and tokens.was_truncated(fewest, reported):
            raise StepFailed(
                f"At least {fewest} tokens were sent, but the server read {reported}: it truncated "
                "the prompt, so its answer was not used. Raise the server's context size.",
                cause="truncated_at_server",
            )
        if turn.stop == "cut_off":
            raise StepFailed(
                "The model's reply was cut short, so none of it was used. Raise max_output_tokens.",
                cause="output_cut_off",
            )
        if turn.stop == "refused":
            reason = f"The model refused to answer. {secrets.brief(turn.text)}".strip()
            raise StepFailed(reason, cause="model_refused")
