"""The ways in which a call can go wrong, beside the public Unavailable and Refused."""

import math
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from stepline.schemas.errors import Refused

MAX_RETRY_AFTER_SECONDS = 3600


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


class RefusedByServer(Refused):
    def __init__(self, status: int) -> None:
        super().__init__(f"The server refused the call with HTTP {status}.")
        self.status = status


class BrokenContract(Exception):
    """A reply came, but it cannot be trusted."""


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
        except ValueError:
            return None
        seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return None if math.isnan(seconds) else min(max(seconds, 0), MAX_RETRY_AFTER_SECONDS)
