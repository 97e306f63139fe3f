"""Keeps credentials out of errors and replies, which end up in logs, journals and prompts."""

import contextlib
import os
import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import orjson

MASK = "[secret]"
# Shorter values are placeholders such as "none", and masking them would garble ordinary words.
_SHORTEST = 8
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_CREDENTIAL_NAME = re.compile(
    r"authorization|cookie|(key|token|secret|password|signature|auth)$", re.IGNORECASE
)
_KEY_OF_DATA = re.compile(
    r"(business|cache|dedup\w*|event|foreign|group|idempotency|issue|lookup|message|object|order"
    r"|partition|primary|project|range|record|routing|row|shard\w*|sort\w*|unique).?key$",
    re.IGNORECASE,
)
# Stepline itself reads these.
_OUR_VARIABLE = re.compile(
    r"STEPLINE_|(OPENAI|ANTHROPIC|AZURE_OPENAI|GEMINI|GOOGLE)_API_KEY$|AWS_(SECRET|SESSION|BEARER)"
)
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]*:[^/\s]*@")
_MAX_ERROR_CHARS = 1000
_NOT_THE_USERS = (
    "<",
    __file__.removesuffix(os.path.join("schemas", "support", "secrets.py")),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)

# Credentials that Stepline was given, which are masked everywhere.
_known: list[str] = []
# Values that only their name makes suspect. They are masked in error text, and never in data.
_suspected: list[str] = []
# Users' tokens are too many to remember, so each counts while its call is under way.
_in_use: ContextVar[tuple[str, ...]] = ContextVar("secrets_in_use", default=())


def remember(secret: str, among: list[str] = _known) -> None:
    # The token of "Bearer TOKEN" may be echoed on its own.
    scheme, _, token = secret.partition(" ")
    parts = {secret, token} if scheme.isalpha() else {secret}
    found = {part for part in parts if len(part) >= _SHORTEST}
    among[:] = sorted({*among, *found}, key=len, reverse=True)


def remember_by_name(name: str, value: str) -> None:
    """For a value that Stepline is given to send."""
    if _CREDENTIAL_NAME.search(name) and not _KEY_OF_DATA.search(name):
        remember(value)
    elif _SECRET_NAME.search(name):
        remember(value, _suspected)


def remember_named(values: Any) -> Any:
    """Remember the headers, parameters or variables whose names say that they are credentials."""
    for name, value in values.items() if isinstance(values, dict) else ():
        if isinstance(value, str) and "{" not in value:
            remember_by_name(str(name), value)
        remember_named(value)
    return values


@contextlib.contextmanager
def in_use(secret: str | None) -> Iterator[None]:
    """Mask this secret too, in the block and in any exception that leaves it."""
    if len(secret or "") < _SHORTEST:
        yield
        return
    before = _in_use.set((*_in_use.get(), str(secret)))
    try:
        yield
    except Exception as error:
        error.args = tuple(scrub(list(error.args)))
        raise
    finally:
        _in_use.reset(before)


def remember_variable(name: str, value: str) -> None:
    if _SECRET_NAME.search(name):
        remember(value, _known if _OUR_VARIABLE.match(name) else _suspected)


def remember_environment() -> None:
    for name, value in os.environ.items():
        remember_variable(name, value)


def are_known() -> bool:
    return bool(_known or _in_use.get())


def mask(text: str) -> str:
    for secret in (*_in_use.get(), *_known):
        text = text.replace(secret, MASK)
    return text


def mask_bytes(data: bytes) -> bytes:
    return mask(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def scrub(value: Any) -> Any:
    """JSON data with every secret masked."""
    return _scrubbed(value) if may_be_in(value) else value


def may_be_in(value: Any, also: bytes = b"\0") -> bool:
    """Much quicker than a walk. Where there are secrets, JSON that holds `also` counts too."""
    if not are_known():
        return False
    try:
        raw = orjson.dumps(value, option=orjson.OPT_PASSTHROUGH_DATACLASS)
        for secret in (*_in_use.get(), *_known):
            if orjson.dumps(secret)[1:-1] in raw:
                return True
    except TypeError:
        return True
    return also in raw


def _scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {_scrubbed(key): _scrubbed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_scrubbed(item) for item in value]
    return mask(value) if isinstance(value, str) else value


def redact(text: str) -> str:
    """For error text and logs."""
    for secret in sorted((*_in_use.get(), *_known, *_suspected), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _URL_PASSWORD.sub("[secret]@", text)


def brief(text: str) -> str:
    """Outside text made fit to store as a reason: masked, bounded and encodable."""
    return redact(text)[:_MAX_ERROR_CHARS].encode(errors="replace").decode()


def describe(error: BaseException) -> str:
    return brief(f"{type(error).__name__}: {error}".removesuffix(": "))


def is_users_file(path: str) -> bool:
    return not path.startswith(_NOT_THE_USERS)


def describe_in_code(error: BaseException) -> str:
    """Also names the innermost line that is the user's own, not a library's or ours."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_users_file(frame.filename)]
    place = f" (at {os.path.basename(own[-1].filename)}:{own[-1].lineno})" if own else ""
    return describe(error) + place
