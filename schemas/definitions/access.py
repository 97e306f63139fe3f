"""Whom a task acts for, how tools get credentials, and what is masked before a model reads it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, field_validator, model_validator

from stepline.schemas.support import Expression, secrets

from .parts import EVENT_VARIABLES, Definition, Function, HttpUrl, Name, OneOf, Secret, rule

Scope = list[Annotated[str, Field(pattern=r"^[!#-\[\]-~]+$")]]


class IdentityRules(Definition):
    """Whom each task acts for. If one of these rules fails, the event becomes a dead letter."""

    user: Annotated[Expression, rule(*EVENT_VARIABLES)] | None = None
    """Gives the user. By default it is the header `stepline-user`, or the CloudEvents attribute
    `user`.
    """
    tenant: Annotated[Expression, rule(*EVENT_VARIABLES)] | None = None
    """Gives the tenant. By default it is the header `stepline-tenant`, or the CloudEvents attribute
    `tenant`.
    """
    scope: Scope = []
    """The OAuth scopes that the agent has. They must include the `scope` of each of its tools."""


def _remembered(value: SecretStr) -> SecretStr:
    secrets.remember(value.get_secret_value())
    return value


AnySecret = Annotated[SecretStr, AfterValidator(_remembered)]


class Basic(Definition):
    """A login with a name and a password."""

    user: str
    """The name to log in with."""
    password: AnySecret
    """Its password."""


class OAuthClient(Definition):
    """An OAuth client. Its tokens are kept in a worker's memory for at most an hour, and are never
    journaled.
    """

    token_url: HttpUrl
    """Where tokens are fetched. Its host must be in `allowed_hosts`."""
    client_id: str
    """The client's ID."""
    client_secret: Secret
    """The client's secret."""
    audience: str | None = None
    """Sent as `audience`, for servers that ask which API a token is for."""
    secret_in_body: bool = False
    """Sends the ID and the secret in the request's body, and not as a Basic login."""


class TokenExchange(OAuthClient):
    """Gets a token for the task's user, as in RFC 8693. Give either `subject_token` or
    `assertion_key` to prove who the user is.
    """

    subject_token: Function | None = None
    """A function that returns the user's own token."""
    subject_token_type: str = "urn:ietf:params:oauth:token-type:access_token"
    """The type of the token that `subject_token` returns."""
    assertion_key: AnySecret | None = None
    """The key with which Stepline signs a JWT that names the user."""
    assertion_algorithm: Literal["HS256", "RS256", "ES256"] = "RS256"
    """How that JWT is signed. `HS256` takes a shared secret, and the others a private key."""

    @model_validator(mode="after")
    def _can_prove_the_user(self) -> Self:
        if (self.subject_token is None) == (self.assertion_key is None):
            raise ValueError(
                "give either 'subject_token', a function that returns the user's token, "
                "or 'assertion_key', with which to sign one"
            )
        if self.assertion_key:
            self.assertion({})
        return self

    def assertion(self, claims: dict[str, Any]) -> str:
        import jwt  # Slow to import, and few apps sign.

        key = self.assertion_key.get_secret_value() if self.assertion_key else ""
        try:
            return jwt.encode(claims, key, self.assertion_algorithm)
        except NotImplementedError:
            raise ValueError(
                "signing with a private key needs `pip install cryptography`"
            ) from None
        except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
            raise ValueError(
                f"assertion_key is no key for {self.assertion_algorithm}; "
                "for a shared secret, set assertion_algorithm: HS256"
            ) from None


class Auth(OneOf):
    """A tool's credential. Give exactly one of these keys."""

    bearer: Secret | None = None
    """A fixed token, sent as `Authorization: Bearer TOKEN`."""
    basic: Basic | None = None
    """A fixed name and password. It is the only kind that a mail server takes."""
    client_credentials: OAuthClient | None = None
    """Fetches an OAuth token for this tool and its scope."""
    token_exchange: TokenExchange | None = None
    """Fetches an OAuth token for the task's user, this tool and its scope."""
    provider: Function | None = None
    """A function that takes the `CallContext` and returns a bearer token. It raises `Refused` if
    the user has not granted access, and the task then waits.
    """

    @property
    def oauth(self) -> OAuthClient | None:
        return self.client_credentials or self.token_exchange

    @property
    def is_per_user(self) -> bool:
        return bool(self.token_exchange or self.provider)


class Screening(Definition):
    """What Stepline masks or flags in events and replies before a model reads them. The journal
    keeps the unmasked data, and known secrets are always masked.
    """

    mask: list[Literal["email", "phone", "card", "iban"]] = []
    """Each value of these kinds is replaced by the kind's name in brackets. The IDs of records are
    left as they are.
    """
    patterns: dict[Name, str] = {}
    """Your own regular expressions to mask, each under the name that replaces its matches."""
    instructions: Literal["flag", "withhold", "ignore"] = "flag"
    """What happens to text that reads like an instruction in English. `flag` adds a warning,
    `withhold` also removes the rest of its line, and `ignore` does neither. This is a heuristic,
    and a determined text gets past it.
    """

    @field_validator("patterns")
    @classmethod
    def _compile(cls, patterns: dict[str, str]) -> dict[str, str]:
        for name, pattern in patterns.items():
            try:
                if re.search(pattern, ""):
                    raise ValueError(f"the pattern '{name}' matches empty text")
            except re.error as error:
                raise ValueError(f"'{name}' is not a regular expression: {error}") from None
        return patterns
