"""Opens what an app's tools and handlers share for as long as a worker runs, such as a pool."""

import inspect
from collections.abc import Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from typing import Any

from stepline.schemas.errors import DefinitionError, SteplineError
from stepline.schemas.support.secrets import describe_in_code


async def enter(lifespan: Callable[[], Any], stack: AsyncExitStack) -> Any:
    if inspect.isasyncgenfunction(lifespan):
        lifespan = asynccontextmanager(lifespan)
    elif inspect.isgeneratorfunction(lifespan):
        lifespan = contextmanager(lifespan)
    try:
        manager = lifespan()
        manager = await manager if inspect.iscoroutine(manager) else manager
        if isinstance(manager, AbstractAsyncContextManager):
            return await stack.enter_async_context(manager)
        if isinstance(manager, AbstractContextManager):
            return stack.enter_context(manager)
    except Exception as error:
        raise SteplineError(f"The app's lifespan failed: {describe_in_code(error)}") from error
    raise DefinitionError("The app's lifespan must yield its value, or return a context manager.")
