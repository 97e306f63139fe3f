"""Finds the primary by asking every sentinel, since only one knows of a failover at first."""

import asyncio
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel

Address = tuple[str, int]


class Switching(MasterNotFoundError):
    """The primary is changing. It takes a second or two."""


class Sentinels(Sentinel):
    async def discover_master(self, service_name: str) -> Address:
        asked = (_view(sentinel, service_name) for sentinel in self.sentinels)
        answers = await asyncio.gather(*asked, return_exceptions=True)
        views = [answer for answer in answers if isinstance(answer, dict)]
        if not views:
            raise MasterNotFoundError(f"no sentinel knows '{service_name}': {answers[0]!r}")
        newest = max(view["config-epoch"] for view in views)
        views = [view for view in views if view["config-epoch"] == newest]
        if changing := [view for view in views if "failover_in_progress" in str(view["flags"])]:
            # Until a replica is promoted, the sentinel goes on naming the old primary.
            views = [view for view in changing if view["named"] != (view["ip"], view["port"])]
            found = [view["named"] for view in views]
        else:
            found = [(view["ip"], view["port"]) for view in views if not view["is_sdown"]]
        if not found:
            raise Switching("the sentinels are choosing a new primary")
        return str(found[0][0]), int(found[0][1])


async def _view(sentinel: Redis, name: str) -> dict[str, Any]:
    ask: Any = sentinel.execute_command
    named = await ask("SENTINEL GET-MASTER-ADDR-BY-NAME", name)
    view = dict((await ask("SENTINEL MASTERS"))[name])
    return view | {
        "named": (named[0].decode() if isinstance(named[0], bytes) else named[0], named[1])
    }
