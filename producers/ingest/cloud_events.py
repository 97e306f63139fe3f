"""Carries CloudEvents from HTTP to Kafka in the mode in which they came."""

from collections.abc import Mapping
from urllib.parse import unquote

from stepline.schemas.errors import JsonError
from stepline.schemas.support import exact_json

_STRUCTURED, _BATCH = "application/cloudevents+json", "application/cloudevents-batch+json"
# A signature covers only the body, so these headers could be changed in a captured delivery.
_IDENTITY = ("ce-user", "ce-tenant")


def in_delivery(
    headers: Mapping[str, str], body: bytes, *, trusts_headers: bool
) -> list[tuple[bytes, dict[str, str]]]:
    """The value and Kafka headers of each event. What is no CloudEvent gets no headers."""
    content_type = headers.get("content-type", "").lower()
    if content_type.startswith(_BATCH):
        if not isinstance(batch := exact_json.loads(body), list):
            raise JsonError("a batch of CloudEvents is a list")
        return [(exact_json.dumps(event), {"content-type": _STRUCTURED}) for event in batch]
    if content_type.startswith("application/cloudevents"):
        return [(body, {"content-type": _STRUCTURED})]
    if "ce-specversion" not in headers:
        return [(body, {})]
    attributes = {
        f"ce_{name[3:]}": unquote(text.removeprefix('"').removesuffix('"'))
        for name, text in headers.items()
        if name.startswith("ce-") and (trusts_headers or name not in _IDENTITY)
    }
    return [
        (body or b"null", attributes | ({"content-type": content_type} if content_type else {}))
    ]
