"""Keeps credentials out of error text, which ends up in logs, journals and prompts."""

import os
import re
import sysconfig
import traceback

# Shorter values are placeholders such as "none", and masking them would garble ordinary words.
_SHORTEST = 8
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]*:[^/\s]*@")
_MAX_ERROR_CHARS = 1000
_NOT_THE_USERS = (
    "<",
    os.path.dirname(os.path.dirname(__file__)),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)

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


def describe_in_code(error: BaseException) -> str:
    """Also names the innermost line that is the user's own, not a library's or ours."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    place = f" (at {os.path.basename(own[-1].filename)}:{own[-1].lineno})" if own else ""
    return describe(error) + place
