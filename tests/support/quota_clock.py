"""A clock for the quota scripts that moves only when a test moves it.

The scripts are the real ones, on real Redis, but for their one call of TIME. As a program, this is
`stepline` on that clock.
"""

import os

from stepline.operators.cli import main
from stepline.state.redis.batching import Script
from tests.support.waiting import until

_TIME = "redis.call('TIME')"
# In the year 2100, so that Redis, which expires keys by its own clock, empties no window.
_START_MS = 4_102_444_800_000
_real_script = Script.of


def _key():
    return f"clock:{os.environ['STEPLINE_NAMESPACE']}"


def clocked_script(*names):
    """Stands in for `Script.of`."""
    script = _real_script(*names)
    if "windows" not in names:
        return script
    assert script.source.count(_TIME) == 1
    counting = f"redis.call('HINCRBY', '{_key()}', 'asked', 1)\n" if "admit" in names else ""
    reading = f"redis.call('HMGET', '{_key()}', 'seconds', 'microseconds')"
    return Script(
        script.source.replace("local clock = " + _TIME, counting + "local clock = " + reading)
    )


class QuotaClock:
    def __init__(self, redis):
        self._redis = redis

    async def set(self, ms):
        seconds, rest = divmod(_START_MS + ms, 1000)
        await self._redis.hset(_key(), mapping={"seconds": seconds, "microseconds": rest * 1000})

    async def asked_again(self, times):
        """Wait until room has been asked for so many more times."""
        before = await self._redis.hincrby(_key(), "asked", 0)

        async def has_been():
            return int(await self._redis.hget(_key(), "asked")) >= before + times

        await until(has_been)


if __name__ == "__main__":
    Script.of = staticmethod(clocked_script)
    main()
