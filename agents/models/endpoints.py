"""Where each vendor's models are, and one authorised request to them, with no retry."""

import os
import re
from urllib.parse import quote

import httpx

from stepline.schemas.definitions import Model
from stepline.schemas.errors import BrokenContract, DefinitionError, Uncertain
from stepline.schemas.support import secrets
from stepline.tools.downstream.transport import Reply, Transport, build_request

from . import logins

_CONNECT_SECONDS = 10
_HOMES = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com",
}


def _setting(model: Model, key: str, *variables: str) -> str:
    value = getattr(model, key) or next(filter(None, map(os.environ.get, variables)), None)
    if not value:
        raise DefinitionError(f"{model.name} needs '{key}'. Set it, or {variables[0]}.")
    return str(value).strip()


def _region(model: Model) -> str:
    if model.vendor == "bedrock":
        return _setting(model, "region", "AWS_REGION", "AWS_DEFAULT_REGION")
    return model.region or os.environ.get("GOOGLE_CLOUD_LOCATION") or "global"


def _home(model: Model) -> str:
    if model.base_url or model.vendor == "azure":
        return _setting(model, "base_url", "AZURE_OPENAI_ENDPOINT")
    if model.vendor in _HOMES:
        return _HOMES[model.vendor]
    region = _region(model)
    if model.vendor == "bedrock":
        return f"https://bedrock-runtime.{region}.amazonaws.com"
    if region in ("us", "eu"):
        return f"https://aiplatform.{region}.rep.googleapis.com"
    return f"https://{'' if region == 'global' else f'{region}-'}aiplatform.googleapis.com"


def _paths(model: Model, root: str) -> tuple[str, str | None]:
    """The path for a turn, and the one that lists models if the vendor has such a list."""
    name = quote(model.model_id, safe="@")
    match model.vendor:
        case "anthropic":
            root = root.removesuffix("/v1")
            return f"{root}/v1/messages", f"{root}/v1/models"
        case "gemini":
            root = root if root.endswith(("/v1", "/v1beta")) else f"{root}/v1beta"
            return f"{root}/models/{name.removeprefix('models%2F')}:generateContent", None
        case "bedrock":
            return f"{root}/model/{name}/converse", None
        case "vertex":
            project = _setting(model, "project", "GOOGLE_CLOUD_PROJECT")
            place = f"projects/{project}/locations/{_region(model)}/publishers"
            root = root.removesuffix("/v1")
            if model.is_claude:
                return f"{root}/v1/{place}/anthropic/models/{name}:rawPredict", None
            return f"{root}/v1beta1/{place}/google/models/{name}:generateContent", None
    action = "responses" if model.wire_format == "responses" else "chat/completions"
    if model.vendor == "azure":  # It is asked for deployments, which its list does not name.
        return f"{root or '/openai/v1'}/{action}", None
    return f"{root}/{action}", f"{root}/models"


class Endpoint:
    def __init__(self, model: Model, transport: Transport) -> None:
        self._model = model
        self._transport = transport
        self._home = home = httpx.URL(_home(model))
        root = home.raw_path.decode().partition("?")[0].rstrip("/")
        root = re.sub(
            r"/(chat/completions|responses|v1/messages)$", "", root
        )  # As portals show it.
        path, self._list_path = _paths(model, root)
        self._url = home.copy_with(path=path)
        self._login = logins.for_model(model, home.host, lambda: _region(model))
        versions = {"anthropic-version": "2023-06-01"} if model.vendor == "anthropic" else {}
        self._headers = versions | model.headers

    async def post(self, body: bytes) -> Reply:
        return await self._send("POST", self._url, body)

    async def list_models(self) -> Reply | None:
        if self._list_path is None:
            return None
        url = self._home.copy_with(path=self._list_path)
        paged = self._model.vendor == "anthropic"
        return await self._send("GET", url.copy_add_param("limit", 1000) if paged else url, None)

    async def _send(self, method: str, url: httpx.URL, body: bytes | None) -> Reply:
        login, secret = await self._login(method, str(url), body)
        request = build_request(method, url, login | self._headers, body, _CONNECT_SECONDS)
        with secrets.in_use(secret):
            try:
                reply = await self._transport.send(request, self._model.timeout_seconds)
            except BrokenContract as error:
                raise Uncertain(str(error)) from None
            if secret:  # An error may quote it.
                reply.body = secrets.mask_bytes(reply.body)
        return reply
