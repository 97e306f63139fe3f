"""How webhooks and streams are declared."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from stepline.schemas.definitions.parts import (
    Definition,
    HeaderName,
    Headers,
    Json,
    Pointer,
    Seconds,
    Secret,
    SigningSecret,
    TopicName,
    rule,
)
from stepline.schemas.support import hosts, secrets, templates
from stepline.schemas.support.expressions import Expression

DeliveryRule = Annotated[Expression, rule("event", "headers")]
MessageRule = Annotated[Expression, rule("event", "message", "name")]
Template = Annotated[Json, AfterValidator(secrets.remember_named)]
Key = Annotated[Secret, Field(min_length=8)]


class Hmac(Definition):
    secret: Key
    header: HeaderName
    algorithm: Literal["sha1", "sha256", "sha512"] = "sha256"
    encoding: Literal["hex", "base64"] = "hex"
    prefix: str = ""


class Verification(Definition):
    github: Key | None = None
    standard: SigningSecret | None = None
    hmac: Hmac | None = None
    bearer: Key | None = None

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError(f"give exactly one of: {', '.join(type(self).model_fields)}")
        return self


class Route(Definition):
    topic: TopicName
    verify: Verification
    id: DeliveryRule | None = None
    key: DeliveryRule | None = None
    user: DeliveryRule | None = None
    tenant: DeliveryRule | None = None
    keep_headers: list[HeaderName] = []
    max_bytes: int = Field(default=1_000_000, gt=0)


def _stream_url(text: str) -> str:
    return hosts.check_url(text, ("http", "https", "ws", "wss"))


class Stream(Definition):
    url: Annotated[str, AfterValidator(_stream_url)] = Field(repr=False)
    topic: TopicName
    headers: Headers = Field({}, repr=False)
    query: Annotated[dict[str, Json], AfterValidator(secrets.remember_named)] = Field(
        {}, repr=False
    )
    subscribe: Template = Field(None, repr=False)
    heartbeat: Json = None
    ignore: list[str] = []
    split: Pointer | None = None
    filter: MessageRule | None = None
    id: MessageRule | None = None
    key: MessageRule | None = None
    cursor: MessageRule | None = None
    sequence: MessageRule | None = None
    idle_seconds: Seconds = 30

    @property
    def is_websocket(self) -> bool:
        return self.url.startswith("ws")

    @property
    def sends_cursor(self) -> bool:
        return "cursor" in templates.names_in([self.query, self.subscribe])

    @model_validator(mode="after")
    def _can_resume(self) -> Self:
        for name in templates.names_in([self.query, self.subscribe]) - {"cursor"}:
            raise ValueError(f"the only placeholder is {{cursor}}, not {{{name}}}")
        if self.is_websocket and self.sends_cursor != (self.cursor is not None):
            raise ValueError("the rule 'cursor' and \"{cursor}\" in query or subscribe go together")
        if self.heartbeat is not None and not self.is_websocket:
            raise ValueError("only a WebSocket can send a 'heartbeat'")
        return self
