"""Gets a tool's credential when it is called. Tokens live only in this process's memory."""

import asyncio
import base64
import contextlib
import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote_plus, urlencode

from stepline.schemas import errors
from stepline.schemas.definitions import ToolExecution
from stepline.schemas.definitions.access import Auth, OAuthClient, TokenExchange
from stepline.schemas.definitions.signatures import CallContext
from stepline.schemas.support import clock, exact_json, secrets
from stepline.tools.kinds.functions import call_function

from .statuses import retry_after
from .transport import Transport, build_request

_MOST_CACHED = 10_000
_UNSTATED_LIFE_SECONDS = 60
_LONGEST_LIFE_SECONDS = 3600
_FRESH_SECONDS = 2
_USERS_OWN_ERRORS = ("invalid_grant", "invalid_request", "invalid_scope", "access_denied")
_OAUTH = "urn:ietf:params:oauth:"


@dataclass(frozen=True, slots=True)
class Credential:
    scheme: str
    token: str = field(repr=False)
    fetched_at: float | None = None
    usable_until: float = 0

    @property
    def may_be_stale(self) -> bool:
        """Whether a new one might succeed where this was refused."""
        return (
            self.fetched_at is not None and clock.now_ms() / 1000 - self.fetched_at > _FRESH_SECONDS
        )


def _basic(user: str, password: str) -> Credential:
    token = base64.b64encode(f"{user}:{password}".encode()).decode()
    secrets.remember(token)
    return Credential("Basic", token)


def checked_token(token: Any, source: str) -> str:
    if not (isinstance(token, str) and token and token.isascii() and token.isprintable()):
        raise errors.Unavailable(f"{source} gave no token that can be sent in a header")
    return token


class Credentials:
    def __init__(self, auth: Auth, execution: ToolExecution, transport: Transport) -> None:
        self.per_user = auth.is_per_user
        self._auth = auth
        self._execution = execution
        self._transport = transport
        self._fetches: dict[object, asyncio.Task[Credential]] = {}
        self._fixed = Credential("Bearer", auth.bearer.get_secret_value()) if auth.bearer else None
        if auth.basic:
            self._fixed = _basic(auth.basic.user, auth.basic.password.get_secret_value())

    async def get(self, context: CallContext) -> Credential:
        """Raises GrantGone if this user may no longer use the tool, or else Unavailable."""
        if self._fixed:
            return self._fixed
        if self._auth.token_exchange and context.user is None:
            reason = f"{context.tool} acts for a user, but the event names none."
            raise errors.StepFailed(reason, cause="no_identity")
        if self._auth.oauth is None:
            return Credential("Bearer", await self._ask_function(self._auth.provider, context))

        holder = self._holder(context)
        fetch = self._fetches.get(holder)
        if fetch is None or (fetch.done() and not _is_usable(fetch)):
            if len(self._fetches) >= _MOST_CACHED:
                del self._fetches[next(iter(self._fetches))]
            fetch = asyncio.create_task(self._fetch(self._auth.oauth, context))
            self._fetches[holder] = fetch
        return await asyncio.shield(fetch)

    def forget(self, context: CallContext, refused: Credential) -> None:
        fetch = self._fetches.get(self._holder(context))
        if fetch and fetch.done() and _is_usable(fetch) and fetch.result() is refused:
            del self._fetches[self._holder(context)]

    def _holder(self, context: CallContext) -> object:
        return (context.user, context.tenant, context.scope) if self.per_user else context.scope

    async def _ask_function(self, function: Any, context: CallContext) -> str:
        try:
            async with asyncio.timeout(self._execution.timeout_seconds):
                token = await call_function(function, (context,), {})
        except errors.Refused as refusal:
            raise errors.GrantGone(secrets.brief(str(refusal))) from None
        except (errors.Uncertain, TimeoutError) as error:
            raise errors.Unavailable(
                f"its credential provider failed: {secrets.describe(error)}"
            ) from None
        return checked_token(token, "its credential provider")

    async def _fetch(self, client: OAuthClient, context: CallContext) -> Credential:
        form = {"grant_type": "client_credentials"}
        if isinstance(client, TokenExchange):
            form = {"grant_type": f"{_OAUTH}grant-type:token-exchange"}
            form |= await self._subject(client, context)
        form |= {"scope": " ".join(context.scope), "audience": client.audience or ""}
        started = clock.now_ms() / 1000
        granted = await self._post(client, {name: text for name, text in form.items() if text})
        life = _UNSTATED_LIFE_SECONDS * 1.0
        with contextlib.suppress(KeyError, TypeError, ValueError):
            life = min(float(granted["expires_in"]), _LONGEST_LIFE_SECONDS)
        token = checked_token(granted.get("access_token"), "the token server")
        return Credential(
            "Bearer", token, clock.now_ms() / 1000, started + life - min(30, life / 2)
        )

    async def _subject(self, exchange: TokenExchange, context: CallContext) -> dict[str, str]:
        if exchange.subject_token:
            token = await self._ask_function(exchange.subject_token, context)
            return {"subject_token": token, "subject_token_type": exchange.subject_token_type}
        now = clock.now_ms() // 1000
        claims = {"iss": exchange.client_id, "sub": context.user, "aud": exchange.token_url}
        times = {"iat": now, "exp": now + 60, "jti": os.urandom(12).hex()}
        token = exchange.assertion(
            claims | times | ({"tenant": context.tenant} if context.tenant else {})
        )
        return {"subject_token": token, "subject_token_type": f"{_OAUTH}token-type:jwt"}

    async def _post(self, client: OAuthClient, form: dict[str, str]) -> dict[str, Any]:
        secret, execution = client.client_secret.get_secret_value(), self._execution
        headers = {"content-type": "application/x-www-form-urlencoded"}
        if client.secret_in_body:
            form |= {"client_id": client.client_id, "client_secret": secret}
        else:
            login = _basic(quote_plus(client.client_id), quote_plus(secret))
            headers["authorization"] = f"Basic {login.token}"
        body = urlencode(form).encode()
        request = build_request(
            "POST", client.token_url, headers, body, execution.header_timeout_seconds
        )
        try:
            reply = await self._transport.send(request, execution.timeout_seconds)
        except (errors.Uncertain, errors.BrokenContract) as error:
            raise errors.Unavailable(f"the token server failed: {error}") from None
        content: dict[str, Any] = {}
        with contextlib.suppress(ValueError, TypeError):
            content = dict(exact_json.loads(reply.body))
        if reply.status == 200:
            return content
        # Only the error's code is repeated, since its description may quote a token.
        code = str(content.get("error", ""))
        code = code if re.fullmatch(r"[a-z_]{1,40}", code) else ""
        if self.per_user and reply.status in (400, 403) and code in _USERS_OWN_ERRORS:
            raise errors.GrantGone(f"the token server answers {code}")
        raise errors.Unavailable(
            f"the token server answers HTTP {reply.status} {code}".strip(),
            retry_after=retry_after(reply.headers.get("retry-after")),
        )


def _is_usable(fetch: asyncio.Task[Credential]) -> bool:
    succeeded = not fetch.cancelled() and fetch.exception() is None
    return succeeded and clock.now_ms() / 1000 < fetch.result().usable_until
