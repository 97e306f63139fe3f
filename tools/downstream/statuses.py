"""What an HTTP status and its Retry-After mean for a call."""

import math
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

from stepline.schemas.errors import CredentialRefused, RefusedByServer, Unavailable, Uncertain
from stepline.schemas.support import clock

MAX_RETRY_AFTER_SECONDS = 3600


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
        seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - clock.now()).total_seconds()
    return None if math.isnan(seconds) else min(max(seconds, 0), MAX_RETRY_AFTER_SECONDS)


def check_status(status: int, headers: Mapping[str, str]) -> None:
    if 200 <= status < 300:
        return
    wait = retry_after(headers.get("retry-after"))
    if status == 401:
        raise CredentialRefused("HTTP 401, it refuses the credentials", retry_after=wait)
    if status == 403 and (wait is not None or headers.get("x-ratelimit-remaining") == "0"):
        # GitHub limits rates so. Without Retry-After, it names the second at which the limit ends.
        reset = headers.get("x-ratelimit-reset", "")
        if wait is None and reset.isdecimal():
            wait = retry_after(str(float(reset) - clock.now_ms() / 1000))
        raise Unavailable("HTTP 403, it is limiting the rate", retry_after=wait)
    if status in (402, 429):
        why = "the account is out of credit" if status == 402 else "it is limiting the rate"
        raise Unavailable(f"HTTP {status}, {why}", retry_after=wait)
    if 400 <= status < 500 and status != 408:
        raise RefusedByServer(status)
    if status < 400:
        # A server may answer a write that it applied with a redirect.
        raise Uncertain(f"HTTP {status}; only a read's GET follows redirects", retry=False)
    raise Uncertain(f"HTTP {status}", outage=status == 503, retry_after=wait)
