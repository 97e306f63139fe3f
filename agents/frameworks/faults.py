"""Reads the exceptions of providers' own libraries, however a framework has wrapped them."""

from collections.abc import Iterator
from typing import Any

from stepline.agents.models import provider_errors
from stepline.schemas import errors
from stepline.schemas.support import log, stack
from stepline.schemas.support.secrets import describe_in_code

_OURS = (errors.Unavailable, errors.StepFailed, errors.OwnershipLost)
# By name, since each library has classes of its own.
_NOT_REACHED = ("ConnectionRefusedError", "ConnectError", "ConnectTimeout", "gaierror")
_NO_REPLY = ("TimeoutError", "ConnectionError", "TransportError", "APIConnectionError")
_MOST_CAUSES = 20


def _causes(error: BaseException) -> Iterator[BaseException]:
    pending = [error]
    for _ in range(_MOST_CAUSES):
        if not pending:
            return
        yield (found := pending.pop(0))
        pending += found.exceptions if isinstance(found, BaseExceptionGroup) else ()
        pending += filter(None, [found.__cause__])


def _any_is(error: BaseException, names: tuple[str, ...]) -> bool:
    return any(kind.__name__ in names for e in _causes(error) for kind in type(e).__mro__)


def is_unreachable(error: Exception) -> bool:
    return _any_is(error, _NOT_REACHED)


def of_request(error: Exception) -> Exception:
    """What the circuit breaker is to make of it."""
    for cause in _causes(error):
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
    if is_unreachable(error):
        return errors.Unavailable(describe_in_code(error))
    if _any_is(error, _NO_REPLY):
        return errors.NoReply(describe_in_code(error))
    log.warning("exception", stack=stack(error))
    return errors.Uncertain(describe_in_code(error), own=True)
