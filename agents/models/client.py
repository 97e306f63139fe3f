"""One request to a provider, with no retry."""

import os
from collections.abc import Awaitable, Callable

import httpx

from stepline.agents.models import anthropic_messages, openai_chat
from stepline.agents.models.replies import read_reply
from stepline.agents.models.turns import Dialect, Prompt, Turn
from stepline.schemas import exact_json, secrets
from stepline.schemas.errors import DefinitionError
from stepline.schemas.model_definition import Model
from stepline.tools.faults import BrokenContract, Uncertain, retry_after
from stepline.tools.transport import Transport, build_request

# Takes a prompt, and the request body that stands for it.
Complete = Callable[[Prompt, bytes], Awaitable[Turn]]

DIALECTS: dict[str, Dialect] = {"openai": openai_chat, "anthropic": anthropic_messages}
_CONNECT_SECONDS = 10


def encode(model: Model, prompt: Prompt) -> bytes:
    body = DIALECTS[model.name.partition(":")[0]].request(model, prompt) | model.options
    return exact_json.dumps({name: item for name, item in body.items() if item is not None})


class HttpModel:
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

    async def __call__(self, prompt: Prompt, body: bytes) -> Turn:
        request = build_request("POST", self._url, self._headers, body, _CONNECT_SECONDS)
        try:
            reply = await self._transport.send(request, self._model.timeout_seconds)
        except BrokenContract as error:
            raise Uncertain(str(error)) from None
        wait = retry_after(reply.headers.get("retry-after"))
        return read_reply(self._dialect, reply.status, reply.body, wait)
