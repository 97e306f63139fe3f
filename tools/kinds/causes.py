"""Looks through the layers in which libraries wrap an exception."""

from collections.abc import Iterator

# By name, since each library has classes of its own.
_NOT_REACHED = ("ConnectionRefusedError", "ConnectError", "ConnectTimeout", "gaierror")
_MOST_CAUSES = 20


def of(error: BaseException) -> Iterator[BaseException]:
    pending = [error]
    for _ in range(_MOST_CAUSES):
        if not pending:
            return
        yield (found := pending.pop(0))
        pending += found.exceptions if isinstance(found, BaseExceptionGroup) else ()
        # requests and urllib name no cause, and their errors are OSErrors.
        implied = found.__context__ if isinstance(found, OSError) else None
        pending += filter(None, [found.__cause__ or implied])


def any_is(error: BaseException, names: tuple[str, ...]) -> bool:
    return any(kind.__name__ in names for e in of(error) for kind in type(e).__mro__)


def is_unreachable(error: BaseException) -> bool:
    return any_is(error, _NOT_REACHED)
