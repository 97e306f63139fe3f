"""The master keys, which wrap the data keys."""

import base64
import hashlib
import os
import pkgutil
import sys
from typing import Protocol, runtime_checkable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from stepline.schemas import settings
from stepline.schemas.errors import Locked, SteplineError
from stepline.schemas.support import describe, secrets

VARIABLE = "STEPLINE_ENCRYPTION_KEY"
_KEY_BYTES = 32
_NONCE_BYTES = 12


@runtime_checkable
class MasterKey(Protocol):
    """What an object must have to let a key management service hold the master key.

    Name the object in `STEPLINE_ENCRYPTION_KEY`, as `module:attribute`.
    """

    async def wrap(self, data_key: bytes, context: str) -> bytes:
        """Encrypt a data key. `context` names that key, and is no secret."""

    async def unwrap(self, wrapped: bytes, context: str) -> bytes:
        """Undo `wrap`. Any exception makes the work wait, and the call is then made again."""


class _GivenKey:
    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(key)

    async def wrap(self, data_key: bytes, context: str) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, data_key, context.encode())

    async def unwrap(self, wrapped: bytes, context: str) -> bytes:
        nonce, rest = wrapped[:_NONCE_BYTES], wrapped[_NONCE_BYTES:]
        return self._cipher.decrypt(nonce, rest, context.encode())


class MasterKeys:
    """Those of this process. The first wraps, and each is tried for unwrapping."""

    def __init__(self) -> None:
        setting = settings.variable(VARIABLE)
        # A secret that failed to load must not turn encryption off.
        self._given = [] if setting is None else [part.strip() for part in setting.split(",")]
        self._keys = list(map(_key_from, self._given))

    def __bool__(self) -> bool:
        return bool(self._keys)

    @property
    def first(self) -> str | None:
        """Tells processes that wrap with different keys apart, and does not give the key away."""
        return hashlib.sha256(self._given[0].encode()).hexdigest()[:8] if self else None

    async def wrap(self, data_key: bytes, label: str) -> str:
        try:
            return base64.b64encode(await self._required()[0].wrap(data_key, label)).decode()
        except Locked:
            raise
        except Exception as error:
            raise Locked(f"The master key cannot wrap a data key: {describe(error)}") from None

    async def unwrap(self, wrapped: str, label: str) -> bytes:
        problem = (
            f"The master key in {VARIABLE} does not open the data keys. Set it to the key that "
            "the other workers have, or had."
        )
        for key in self._required():
            try:
                return await key.unwrap(base64.b64decode(wrapped), label)
            except InvalidTag:
                continue
            except Exception as error:
                problem = f"The master key cannot unwrap a data key: {describe(error)}"
        raise Locked(problem)

    def _required(self) -> list[MasterKey]:
        if not self._keys:
            raise Locked(
                f"The data here is encrypted, and this process has no key. Set {VARIABLE}."
            )
        return self._keys


def _key_from(text: str) -> MasterKey:
    if ":" in text:
        return _imported(text)
    secrets.remember(text)
    try:
        key = base64.b64decode(
            text.rstrip("=") + "=", altchars=b"-_" if {*text} & {*"-_"} else None, validate=True
        )
    except ValueError:
        key = b""
    if len(key) != _KEY_BYTES:
        raise SteplineError(
            f"{VARIABLE}, or the file that {VARIABLE}_FILE names, must hold {_KEY_BYTES} bytes in "
            f"base64, as `openssl rand -base64 {_KEY_BYTES}` prints them, or module:attribute. "
            "Commas separate several keys."
        )
    return _GivenKey(key)


def _imported(reference: str) -> MasterKey:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        key = pkgutil.resolve_name(reference)
    except Exception as error:
        raise SteplineError(f"Cannot import what {VARIABLE} names: {describe(error)}") from None
    if isinstance(key, type) or not isinstance(key, MasterKey):
        raise SteplineError(f"{VARIABLE} must name an object with the methods wrap and unwrap.")
    return key
