"""Tells whether a delivery comes from whoever holds the secret."""

import base64
import hmac
from collections.abc import Mapping

from standardwebhooks import Webhook, WebhookVerificationError

from stepline.schemas.definitions.ingest import Hmac, Verification


def is_authentic(verify: Verification, headers: Mapping[str, str], body: bytes) -> bool:
    if verify.standard:
        return is_standard(verify.standard.get_secret_value(), headers, body)
    if verify.bearer:
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        return scheme.lower() == "bearer" and same(token, verify.bearer.get_secret_value())
    terms = verify.hmac or Hmac.model_construct(
        secret=verify.github, header="X-Hub-Signature-256", prefix="sha256="
    )
    digest = hmac.digest(terms.secret.get_secret_value().encode(), body, terms.algorithm)
    given = headers.get(terms.header, "")
    if terms.encoding == "hex":
        return same(given.lower(), terms.prefix.lower() + digest.hex())
    return same(given, terms.prefix + base64.b64encode(digest).decode())


def is_standard(secret: str, headers: Mapping[str, str], body: bytes) -> bool:
    try:
        Webhook(secret).verify(body, dict(headers), json_parse=False)
    except (WebhookVerificationError, ValueError):
        return False
    return True


def same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.strip().encode(errors="replace"), expected.encode())
