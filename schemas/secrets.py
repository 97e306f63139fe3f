"""Keeps credentials out of error text, which ends up in logs, journals and prompts."""

import os
import re

# Shorter values are placeholders such as "none", and masking them would garble ordinary words.
_SHORTEST = 8
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]*:[^/\s]*@")
_MAX_ERROR_CHARS = 1000

_known: set[str] = set()


def remember(secret: str) -> None:
    # The token of "Bearer TOKEN" may be echoed on its own.
    _known.update(part for part in (secret, *secret.split()[1:]) if len(part) >= _SHORTEST)


def remember_environment() -> None:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name):
            remember(value)


def redact(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, "[secret]")
    return _URL_PASSWORD.sub("[secret]@", text)


def brief(text: str) -> str:
    """Outside text made fit to store as a reason: masked, bounded and encodable."""
    return redact(text)[:_MAX_ERROR_CHARS].encode(errors="replace").decode()


def describe(error: BaseException) -> str:
    return brief(f"{type(error).__name__}: {error}".removesuffix(": "))
