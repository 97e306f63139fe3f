"""Whose data a task holds: its user's, or else its event key's. Stored data depends on this."""

import hashlib

# The subject of what has neither a user nor a key. It cannot be erased.
NOBODY = "n"
USER = "u"


def of(user: str | None, key: bytes | None) -> str:
    if user:
        return USER + hashlib.sha256(user.encode()).hexdigest()[:24]
    return "k" + hashlib.sha256(key).hexdigest()[:24] if key else NOBODY
