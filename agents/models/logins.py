"""How a request to a model proves who sends it: a key, a fresh token, or a cloud's own login."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from stepline.schemas.definitions import Model
from stepline.schemas.errors import DefinitionError, Refused, Unavailable, Uncertain
from stepline.schemas.support import extras, secrets
from stepline.tools.downstream.credentials import checked_token
from stepline.tools.kinds.functions import call_function

# From a request's method, URL and body: its headers, and any secret that is not known for good.
Login = Callable[[str, str, bytes | None], Awaitable[tuple[dict[str, str], str | None]]]

KEY_VARIABLES = {
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY",),
    "azure": ("AZURE_OPENAI_API_KEY",),
    "gemini": ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    "bedrock": ("AWS_BEARER_TOKEN_BEDROCK",),
    "vertex": (),
}
_KEY_HEADERS = {"anthropic": "x-api-key", "azure": "api-key"}
_KEY_HEADERS |= dict.fromkeys(("gemini", "vertex"), "x-goog-api-key")
_CLOUD_HOSTS = {
    "azure": (".azure.com", ".azure.us", ".azure.cn"),
    "bedrock": (".amazonaws.com", ".amazonaws.com.cn", ".api.aws"),
    "vertex": (".googleapis.com",),
}
_TOKEN_SECONDS = 30


def for_model(model: Model, host: str, region: Callable[[], str]) -> Login:
    if callable(model.token):
        return _bearer(model.token, "its `token` function")
    header = _KEY_HEADERS.get(model.vendor, "authorization")
    if key := _key(model, host):
        return _fixed({header: f"Bearer {key}" if header == "authorization" else key})
    if {header, "authorization"} & set(map(str.lower, model.headers)):
        return _fixed({})
    if model.base_url and not _is_vendors_own(model, host):
        return _fixed({})
    if model.vendor == "bedrock":
        return _signed_for_aws(region())
    if model.vendor == "vertex":
        extras.require("google.auth", "google", model.name)
        return _bearer(_GoogleToken(), "Google's default login")
    variable = KEY_VARIABLES[model.vendor][0]
    raise DefinitionError(f"{model.name} needs a key. Set {variable} or api_key.")


def _is_vendors_own(model: Model, host: str) -> bool:
    return host.endswith(_CLOUD_HOSTS.get(model.vendor, ()))


def _key(model: Model, host: str) -> str | None:
    if model.api_key:
        return model.api_key.get_secret_value()
    # A vendor's key from the environment is never sent to another server.
    if model.base_url and not _is_vendors_own(model, host):
        return None
    keys = (os.environ.get(variable, "").strip() for variable in KEY_VARIABLES[model.vendor])
    key = next(filter(None, keys), "")
    secrets.remember(key)
    return key


def _fixed(headers: dict[str, str]) -> Login:
    async def login(*_: object) -> tuple[dict[str, str], None]:
        return headers, None

    return login


async def _obtain(function: Callable[..., Any], source: str, *arguments: Any) -> Any:
    try:
        async with asyncio.timeout(_TOKEN_SECONDS):
            return await call_function(function, arguments, {})
    except (Uncertain, Refused, TimeoutError) as error:
        raise Unavailable(f"{source} failed: {secrets.brief(str(error)) or 'timed out'}") from None


def _bearer(function: Callable[..., Any], source: str) -> Login:
    async def login(*_: object) -> tuple[dict[str, str], str]:
        token = checked_token(await _obtain(function, source), source)
        return {"authorization": f"Bearer {token}"}, token

    return login


class _GoogleToken:
    def __init__(self) -> None:
        self._credentials: Any = None
        self._refreshing = threading.Lock()

    def __call__(self) -> str:
        import google.auth
        from google.auth.transport.requests import Request

        with self._refreshing:
            if self._credentials is None:
                scopes = ["https://www.googleapis.com/auth/cloud-platform"]
                self._credentials = google.auth.default(scopes)[0]
            if not self._credentials.valid:
                self._credentials.refresh(Request())
            return str(self._credentials.token)


def _signed_for_aws(region: str) -> Login:
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.session import get_session

    session = cache(get_session)

    def sign(method: str, url: str, body: bytes | None) -> tuple[dict[str, str], str | None]:
        credentials = session().get_credentials()
        if credentials is None:
            raise Unavailable("no AWS credentials were found; set AWS_PROFILE, a role or api_key")
        current, request = credentials.get_frozen_credentials(), AWSRequest(method, url, data=body)
        SigV4Auth(current, "bedrock", region).add_auth(request)
        return dict(request.headers.items()), current.token

    return lambda *request: _obtain(sign, "the AWS login", *request)
