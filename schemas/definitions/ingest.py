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
    """An HMAC of the request's body, for a sender that has no key of its own here."""

    secret: Key
    """The shared secret, of 8 or more characters."""
    header: parts.HeaderName
    """The header that holds the signature."""
    algorithm: Literal["sha1", "sha256", "sha512"] = "sha256"
    """The hash function."""
    encoding: Literal["hex", "base64"] = "hex"
    """How the signature is written."""
    prefix: str = ""
    """Text that comes before the signature in the header, such as `sha256=`."""


class Verification(parts.OneOf):
    """How a webhook's sender proves who it is. Give exactly one of these keys. Stripe, Slack,
    Zendesk and Standard Webhooks sign the time too, and their deliveries are refused after five
    minutes.
    """

    github: Key | None = None
    """The webhook's secret, which checks `X-Hub-Signature-256`. The event ID is
    `X-GitHub-Delivery`, and `X-GitHub-Event` is kept as a header.
    """
    stripe: Key | None = None
    """The endpoint's `whsec_` secret, which checks `Stripe-Signature`. The event ID is the event's
    `id`.
    """
    slack: Key | None = None
    """The signing secret, which checks `X-Slack-Signature`. The event ID is `event_id`. Stepline
    answers the URL challenge, turns commands and interactions into JSON, and removes their `token`.
    """
    zendesk: Key | None = None
    """The signing secret, which checks `X-Zendesk-Webhook-Signature`. The event ID is
    `X-Zendesk-Webhook-Invocation-Id`.
    """
    shopify: Key | None = None
    """The app's client secret, which checks `X-Shopify-Hmac-Sha256`. The event ID is the topic and
    `X-Shopify-Event-Id`. `X-Shopify-Topic`, `X-Shopify-Shop-Domain` and `X-Shopify-Triggered-At`
    are kept as headers.
    """
    standard: parts.SigningSecret | None = None
    """The base64 secret of a sender that follows Standard Webhooks. The event ID is `webhook-id`.
    """
    hmac: Hmac | None = None
    """Checks an HMAC of the body that you describe."""
    bearer: Key | None = None
    """A token that the sender puts in the `Authorization` header."""


class Route(parts.Definition):
    """A webhook that `stepline ingest` receives and publishes to a topic. It takes JSON and
    CloudEvents.
    """

    topic: parts.TopicName
    """The topic that each delivery goes to. It must exist."""
    verify: Verification
    """How the sender proves who it is."""
    id: DeliveryRule | None = None
    """Gives the event ID. By default it is the sender's own, or else a hash of the content."""
    key: DeliveryRule | None = None
    """Gives the event's key. By default an event has none, and a CloudEvent has its `partitionkey`.
    """
    user: DeliveryRule | None = None
    """Gives the user for whom the event's tasks act."""
    tenant: DeliveryRule | None = None
    """Gives the tenant for which the event's tasks act."""
    keep_headers: list[parts.HeaderName] = []
    """The request's headers that are published with the event. Others are dropped."""
    max_bytes: int = Field(default=1_000_000, gt=0)
    """The largest body. A larger one is answered with 413."""


def _stream_url(text: str) -> str:
    return hosts.check_url(text, ("http", "https", "ws", "wss"))


class Stream(parts.Definition):
    """A stream that `stepline ingest` holds open and copies to a topic. Of several such processes,
    one holds each stream.
    """

    url: Annotated[str, AfterValidator(_stream_url)] = Field(repr=False)
    """An `http` or `https` URL for server-sent events, or a `ws` or `wss` URL for a WebSocket."""
    topic: parts.TopicName
    """The topic that the events go to. It must exist."""
    headers: parts.Headers = Field({}, repr=False)
    """Headers to send when connecting."""
    query: Annotated[dict[str, parts.Json], AfterValidator(secrets.remember_named)] = Field(
        {}, repr=False
    )
    """Query parameters to send when connecting. `"{cursor}"` stands for the saved cursor."""
    subscribe: Template = Field(None, repr=False)
    """What to send after connecting: a WebSocket message or a list of them, or else the body of a
    POST. `"{cursor}"` stands for the saved cursor.
    """
    heartbeat: parts.Json = None
    """A WebSocket message to send in place of a ping, three times in each `idle_seconds`."""
    ignore: list[str] = []
    """Messages to drop, by their exact text, such as `pong`."""
    split: parts.Pointer | None = None
    """Points to an array in each message whose items are the events. Write `""` if the message is
    that array.
    """
    filter: MessageRule | None = None
    """Only events for which this is true are published."""
    id: MessageRule | None = None
    """Gives the event ID. By default it is made from the sequence or the cursor, and the content.
    """
    key: MessageRule | None = None
    """Gives the event's key."""
    cursor: MessageRule | None = None
    """Gives the place from which to resume after a reconnection. By default it is the ID of the
    server-sent event. It goes back as `"{cursor}"` in `query` or `subscribe`, or else as
    `Last-Event-ID`.
    """
    sequence: MessageRule | None = None
    """Gives a number that rises by one with each event. A jump is logged, and published to
    `TOPIC.gaps`.
    """
    idle_seconds: parts.Seconds = 30
    """Stepline reconnects after this long without a message, a comment or a ping from the source.
    """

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
