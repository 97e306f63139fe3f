"""Tells whether a delivery comes from whoever holds the secret."""

import base64
import hmac
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic import SecretStr
from standardwebhooks import Webhook, WebhookVerificationError

from stepline.schemas.definitions.ingest import Hmac, Verification

_MAX_AGE_SECONDS = 300
_GITHUB: dict[str, Any] = {"header": "X-Hub-Signature-256", "prefix": "sha256="}
_SHOPIFY: dict[str, Any] = {"header": "X-Shopify-Hmac-Sha256", "encoding": "base64"}

Sign = Callable[[str, bytes], bytes]


def is_authentic(verify: Verification, headers: Mapping[str, str], body: bytes) -> bool:
    if verify.standard:
        return is_standard(verify.standard.get_secret_value(), headers, body)
    if verify.bearer:
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        return scheme.lower() == "bearer" and same(token, verify.bearer.get_secret_value())
    for name, is_signed in _WITH_A_TIME.items():
        if secret := getattr(verify, name):
            try:
                return is_signed(partial(_digest, secret), headers, body)
            except (ValueError, OverflowError):
                return False
    secret = verify.github or verify.shopify
    terms = verify.hmac or Hmac.model_construct(
        secret=secret, **_GITHUB if verify.github else _SHOPIFY
    )
    digest = hmac.digest(terms.secret.get_secret_value().encode(), body, terms.algorithm)
    given = headers.get(terms.header, "")
    if terms.encoding == "hex":
        return same(given.lower(), terms.prefix.lower() + digest.hex())
    return same(given, terms.prefix + base64.b64encode(digest).decode())


def _digest(secret: SecretStr, prefix: str, body: bytes) -> bytes:
    return hmac.digest(secret.get_secret_value().encode(), prefix.encode() + body, "sha256")


def _is_recent(seconds: float) -> bool:
    return abs(time.time() - seconds) <= _MAX_AGE_SECONDS


def _by_stripe(sign: Sign, headers: Mapping[str, str], body: bytes) -> bool:
    items = [item.strip().partition("=") for item in headers.get("Stripe-Signature", "").split(",")]
    at = next((text for name, _, text in items if name == "t"), "")
    expected = sign(f"{at}.", body).hex()
    # While a secret is rolled, there is one signature for each.
    return _is_recent(int(at)) and any(same(v, expected) for name, _, v in items if name == "v1")


def _by_slack(sign: Sign, headers: Mapping[str, str], body: bytes) -> bool:
    at = headers.get("X-Slack-Request-Timestamp", "")
    expected = "v0=" + sign(f"v0:{at}:", body).hex()
    return _is_recent(int(at)) and same(headers.get("X-Slack-Signature", ""), expected)


def _by_zendesk(sign: Sign, headers: Mapping[str, str], body: bytes) -> bool:
    at = headers.get("X-Zendesk-Webhook-Signature-Timestamp", "")
    moment, expected = datetime.fromisoformat(at), base64.b64encode(sign(at, body)).decode()
    is_recent = _is_recent(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    return is_recent and same(headers.get("X-Zendesk-Webhook-Signature", ""), expected)


_WITH_A_TIME = {"stripe": _by_stripe, "slack": _by_slack, "zendesk": _by_zendesk}


def is_standard(secret: str, headers: Mapping[str, str], body: bytes) -> bool:
    try:
        Webhook(secret).verify(body, dict(headers), json_parse=False)
    except (WebhookVerificationError, ValueError):
        return False
    return True


def same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.strip().encode(errors="replace"), expected.encode())
