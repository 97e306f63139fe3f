"""Whom a task acts for, how tools get credentials, and what is masked before a model reads it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, field_validator, model_validator

from stepline.schemas.support import Expression, secrets

from .parts import EVENT_VARIABLES, Definition, Function, HttpUrl, Name, OneOf, Secret, rule

Scope = list[Annotated[str, Field(pattern=r"^[!#-\[\]-~]+$")]]


class IdentityRules(Definition):
    user: Annotated[Expression, rule(*EVENT_VARIABLES)] | None = None
    tenant: Annotated[Expression, rule(*EVENT_VARIABLES)] | None = None
    scope: Scope = []


def _remembered(value: SecretStr) -> SecretStr:
    secrets.remember(value.get_secret_value())
    return value


AnySecret = Annotated[SecretStr, AfterValidator(_remembered)]


class Basic(Definition):
    user: str
    password: AnySecret


class OAuthClient(Definition):
    token_url: HttpUrl
    client_id: str
    client_secret: Secret
    audience: str | None = None
    secret_in_body: bool = False


class TokenExchange(OAuthClient):
    subject_token: Function | None = None
    subject_token_type: str = "urn:ietf:params:oauth:token-type:access_token"
    assertion_key: AnySecret | None = None
    assertion_algorithm: Literal["HS256", "RS256", "ES256"] = "RS256"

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
    bearer: Secret | None = None
    basic: Basic | None = None
    client_credentials: OAuthClient | None = None
    token_exchange: TokenExchange | None = None
    provider: Function | None = None

    @property
    def oauth(self) -> OAuthClient | None:
        return self.client_credentials or self.token_exchange

    @property
    def is_per_user(self) -> bool:
        return bool(self.token_exchange or self.provider)


class Screening(Definition):
    mask: list[Literal["email", "phone", "card", "iban"]] = []
    patterns: dict[Name, str] = {}
    instructions: Literal["flag", "withhold", "ignore"] = "flag"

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
