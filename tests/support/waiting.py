import asyncio
import inspect
import time


async def until(condition, seconds=45):
    """The first true value of `condition`, which may be async."""
    deadline = time.monotonic() + seconds
    while True:
        asked_at = time.monotonic()
        value = condition()
        value = await value if inspect.isawaitable(value) else value
        if value:
            return value
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still false: {inspect.getsource(condition).strip()}")
        # A costly condition, such as reading a topic, must not starve the work that it waits for.
        await asyncio.sleep(min(0.03 + 3 * (time.monotonic() - asked_at), 0.5))
