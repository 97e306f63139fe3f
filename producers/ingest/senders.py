"""What a sender's delivery holds besides its JSON: its ID, its type, and the answer it expects."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from stepline.schemas.definitions.ingest import Verification
from stepline.schemas.support import exact_json

Headers = Mapping[str, str]


@dataclass(frozen=True)
class Habits:
    """The defaults are for a sender that we do not know."""

    status: int = 202
    answer: str = "Stored."
    # How long Kafka may take, so that the sender hears from us before it gives up.
    seconds: float = 5
    kept_headers: tuple[str, ...] = ()
    id_header: str = "webhook-id"
    id_field: str | None = None

    def json_of(self, body: bytes) -> bytes:
        return body

    def event_id(self, headers: Headers, event: Any) -> Any:
        in_body = event.get(self.id_field) if isinstance(event, dict) else None
        return in_body or headers.get(self.id_header)

    def challenge(self, event: Any) -> str | None:
        """The answer to a delivery that only tests the URL."""
        return None


class _Slack(Habits):
    def json_of(self, body: bytes) -> bytes:
        # The content type is not signed, so the body itself must say which it is.
        if not body.lstrip().startswith(b"{"):
            # Commands come as forms, and interactions as a form with one field of JSON.
            form = dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
            event = exact_json.loads(form["payload"]) if "payload" in form else form
        else:
            event = exact_json.loads(body)
        if isinstance(event, dict):
            event.pop("token", None)  # The app's old verification token is a secret.
        return exact_json.dumps(event)

    def challenge(self, event: Any) -> str | None:
        if isinstance(event, dict) and event.get("type") == "url_verification":
            return str(event.get("challenge"))
        return "" if isinstance(event, dict) and "ssl_check" in event else None


class _Stripe(Habits):
    def json_of(self, body: bytes) -> bytes:
        if isinstance(event := exact_json.loads(body), dict):
            event.pop("pending_webhooks", None)  # It counts deliveries, so a repeat would differ.
        return exact_json.dumps(event)


class _Shopify(Habits):
    def event_id(self, headers: Headers, event: Any) -> Any:
        # One event can cause deliveries of several topics.
        if stated := headers.get("x-shopify-event-id"):
            return f"{headers.get('x-shopify-topic', '')}:{stated}"
        return super().event_id(headers, event)


_SENDERS = {
    "github": Habits(kept_headers=("x-github-event",), id_header="x-github-delivery"),
    "stripe": _Stripe(200, id_field="id"),
    # It would show the answer to whoever typed a command.
    "slack": _Slack(200, answer="", seconds=2.5, id_field="event_id"),
    "zendesk": Habits(200, id_header="x-zendesk-webhook-invocation-id"),
    "shopify": _Shopify(
        200,
        seconds=4,
        kept_headers=("x-shopify-topic", "x-shopify-shop-domain", "x-shopify-triggered-at"),
        id_header="x-shopify-webhook-id",
    ),
}


def of(verify: Verification) -> Habits:
    return next((sender for name, sender in _SENDERS.items() if getattr(verify, name)), Habits())
