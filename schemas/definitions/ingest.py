"""How webhooks and streams are declared."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from stepline.schemas.support import Expression, hosts, secrets, templates

from . import parts

DeliveryRule = Annotated[Expression, parts.rule("event", "headers")]
MessageRule = Annotated[Expression, parts.rule("event", "message", "name")]
Template = Annotated[parts.Json, AfterValidator(secrets.remember_named)]
Key = Annotated[parts.Secret, Field(min_length=8)]


class Hmac(parts.Definition):
    secret: Key
    header: parts.HeaderName
    algorithm: Literal["sha1", "sha256", "sha512"] = "sha256"
    encoding: Literal["hex", "base64"] = "hex"
    prefix: str = ""


class Verification(parts.OneOf):
    github: Key | None = None
    stripe: Key | None = None
    slack: Key | None = None
    zendesk: Key | None = None
    shopify: Key | None = None
    standard: parts.SigningSecret | None = None
    hmac: Hmac | None = None
    bearer: Key | None = None


class Route(parts.Definition):
    topic: parts.TopicName
    verify: Verification
    id: DeliveryRule | None = None
    key: DeliveryRule | None = None
    user: DeliveryRule | None = None
    tenant: DeliveryRule | None = None
    keep_headers: list[parts.HeaderName] = []
    max_bytes: int = Field(default=1_000_000, gt=0)


def _stream_url(text: str) -> str:
    return hosts.check_url(text, ("http", "https", "ws", "wss"))


class Stream(parts.Definition):
    url: Annotated[str, AfterValidator(_stream_url)] = Field(repr=False)
    topic: parts.TopicName
    headers: parts.Headers = Field({}, repr=False)
    query: Annotated[dict[str, parts.Json], AfterValidator(secrets.remember_named)] = Field(
        {}, repr=False
    )
    subscribe: Template = Field(None, repr=False)
    heartbeat: parts.Json = None
    ignore: list[str] = []
    split: parts.Pointer | None = None
    filter: MessageRule | None = None
    id: MessageRule | None = None
    key: MessageRule | None = None
    cursor: MessageRule | None = None
    sequence: MessageRule | None = None
    idle_seconds: parts.Seconds = 30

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
