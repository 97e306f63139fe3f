"""Reads the exceptions of providers' own libraries, however a framework has wrapped them."""

from typing import Any

from stepline.agents.models import provider_errors
from stepline.schemas import errors
from stepline.schemas.support import log, stack
from stepline.schemas.support.secrets import describe_in_code
from stepline.tools.kinds import causes

_OURS = (errors.Unavailable, errors.StepFailed, errors.OwnershipLost)
# By name, since each library has classes of its own.
_NO_REPLY = ("TimeoutError", "ConnectionError", "TransportError", "APIConnectionError")


def of_request(error: Exception) -> Exception:
    """What the circuit breaker is to make of it."""
    for cause in causes.of(error):
        if isinstance(cause, _OURS):
            return cause
        response: Any = getattr(cause, "response", None)
        status = getattr(cause, "status_code", None) or getattr(response, "status_code", None)
        if isinstance(status, int) and status >= 400:
            body = getattr(cause, "body", None)
            stated = provider_errors.error_in(body) or body
            headers = getattr(cause, "headers", None) or getattr(response, "headers", None) or {}
            return provider_errors.classify(
                status,
                stated if isinstance(stated, dict) else {"message": str(stated or "")},
                {name.lower(): text for name, text in headers.items()},
            )
    if causes.is_unreachable(error):
        return errors.Unavailable(describe_in_code(error))
    if causes.any_is(error, _NO_REPLY):
        return errors.NoReply(describe_in_code(error))
    log.warning("exception", stack=stack(error))
    return errors.Uncertain(describe_in_code(error), own=True)
