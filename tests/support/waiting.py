import asyncio
import inspect
import time


async def until(condition, seconds=45):
    """The first true value of `condition`, which may be async."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        value = await value if inspect.isawaitable(value) else value
        if value:
            return value
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still false: {inspect.getsource(condition).strip()}")
        await asyncio.sleep(0.03)
