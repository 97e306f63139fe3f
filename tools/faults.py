"""The ways in which a call can go wrong, beside the public Unavailable and Refused."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from stepline.schemas.errors import Refused, Unavailable

MAX_RETRY_AFTER_SECONDS = 3600
_IDS_NAMED = 20


class Uncertain(Exception):
    """The request may have had its effect, and the fault may be the server's or its own."""

    def __init__(
        self,
        message: str,
        *,
        retry: bool = True,
        outage: bool = False,
        own: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.retry = retry
        # At most one of these is known: the server is down, or this request is at fault.
        self.outage = outage
        self.own = own
        self.retry_after = retry_after


class NoReply(Uncertain):
    """The request left, and the connection then broke or timed out."""


class RefusedByServer(Refused):
    def __init__(self, status: int) -> None:
        super().__init__(f"The server refused the call with HTTP {status}.")
        self.status = status


class Declined(RefusedByServer):
    """A business error that the contract declares. It is a valid answer."""

    def __init__(self, name: str, data: dict[str, Any], status: int) -> None:
        super().__init__(status)
        self.args = (f"The answer is: {name}.",)
        self.name = name
        self.data = data


class CredentialRefused(Unavailable):
    pass


class Barred(Unavailable):
    """Usually the key or the address is wrong, but a filter may turn one request away like this."""


class GrantGone(Exception):
    """One user may no longer use a tool."""


class Violation(NamedTuple):
    """It names places and types, and never a value."""

    path: str
    expected: str
    actual: str


class BrokenContract(Exception):
    """A reply came, but it cannot be trusted."""

    def __init__(self, *violations: Violation) -> None:
        self.violations = list(dict.fromkeys(violations))
        super().__init__(
            "; ".join(
                f"{v.path or 'the reply'}: expected {v.expected}, got {v.actual}"
                for v in self.violations
            )
        )


class ReplyTooLarge(BrokenContract):
    def __init__(self, max_bytes: int) -> None:
        super().__init__(Violation("", f"at most {max_bytes} bytes", "more"))


class RecordsLost(BrokenContract):
    """`details` has the `hop`, the count `at_source`, and the `ids` concerned."""

    def __init__(self, *violations: Violation, **details: Any) -> None:
        super().__init__(*violations)
        self.details = details
        expected = "" if details.get("expected") is None else f" of {details['expected']}"
        ids = f"; IDs: {name_some(details['ids'])}" if details["ids"] else ""
        self.args = (
            f"hop {details['hop']}, {details['at_source']}{expected} records{ids}; {self}",
        )


def name_some(ids: list[str]) -> str:
    more = f" and {len(ids) - _IDS_NAMED} more" if len(ids) > _IDS_NAMED else ""
    return ", ".join(ids[:_IDS_NAMED]) + more


class TryAgain(Exception):
    """The attempt had no effect and says nothing about the service. Make the next one now."""


class TooLateToSend(Exception):
    """The send-by time of a write's intent has passed, so nothing was sent."""


def retry_after(header: str | None) -> float | None:
    """The seconds that a Retry-After header asks for, within the cap."""
    if not header:
        return None
    try:
        seconds = float(header)
    except ValueError:
        try:
            moment = parsedate_to_datetime(header)
        except (ValueError, OverflowError):
            return None
        seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return None if math.isnan(seconds) else min(max(seconds, 0), MAX_RETRY_AFTER_SECONDS)


def check_status(status: int, headers: Mapping[str, str]) -> None:
    if 200 <= status < 300:
        return
    wait = retry_after(headers.get("retry-after"))
    if status == 401:
        raise CredentialRefused("HTTP 401, it refuses the credentials", retry_after=wait)
    if status in (402, 429):
        why = "the account is out of credit" if status == 402 else "it is limiting the rate"
        raise Unavailable(f"HTTP {status}, {why}", retry_after=wait)
    if 400 <= status < 500 and status != 408:
        raise RefusedByServer(status)
    if status < 400:
        # A server may answer a write that it applied with a redirect.
        raise Uncertain(f"HTTP {status}; only a read's GET follows redirects", retry=False)
    raise Uncertain(f"HTTP {status}", outage=status == 503, retry_after=wait)
