"""Says which extra to install when a feature's library is missing."""

import importlib

from stepline.schemas.errors import DefinitionError


def require(module: str, extra: str, user: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError:
        raise DefinitionError(f"{user} needs Stepline's extra `{extra}`. Install it.") from None
