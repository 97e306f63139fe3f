"""How many replicas must have a batch before its replies count.

A replica that is promoted stops confirming. So if every batch waits for all of them, nothing that
was acknowledged is missing on the new primary, and the rest is sent there again.
"""

import re
import time
from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ConnectionError, ResponseError

from stepline.schemas.support import describe, log

from .sentinels import Switching

WAIT_MS = 500
_LOOK_EVERY_SECONDS = 1
_AFTER_A_SHORTFALL_SECONDS = 5
# A replica that has only just gone may be the one that is promoted.
_MISSED_FOR_SECONDS = 30
_IN_STEP = re.compile(rb"state=online,offset=\d+,lag=[01]\b")
_REFUSAL = re.compile(r"unknown|permission|NOPERM|support|not allowed|disabled", re.IGNORECASE)
_HISTORY = re.compile(rb"master_replid:(\w+)")


class Replicas:
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._counts: dict[object, int] = {}
        self._next_look = 0.0
        self._history = b""
        self._seen_at = float("-inf")
        self._may_wait = True

    @property
    def fewest_for_a_write(self) -> int:
        return int(self._may_wait and time.monotonic() - self._seen_at < _MISSED_FOR_SECONDS)

    async def in_step(self, connection: AbstractConnection) -> int:
        address = _address(connection)
        if self._may_wait and (address not in self._counts or time.monotonic() > self._next_look):
            self._next_look = time.monotonic() + _LOOK_EVERY_SECONDS
            await connection.send_command("INFO", "replication")
            info: Any = await connection.read_response()
            history = next(iter(_HISTORY.findall(info)), b"")
            await self._settle_for(connection, len(_IN_STEP.findall(info)))
            if history != self._history:
                self._history, self._seen_at = history, float("-inf")
            if b"state=online" in info:
                self._seen_at = time.monotonic()
        return self._counts[address] if self._may_wait else 0

    async def confirmed(self, connection: AbstractConnection, wanted: int, reply: Any) -> int:
        """What WAIT's reply amounts to. Raises if the batch must be sent to another primary."""
        if isinstance(reply, ResponseError):
            if "replica" in str(reply) or "UNBLOCKED" in str(reply):
                raise ConnectionError("the primary has become a replica")
            if not _REFUSAL.search(str(reply)):
                raise ConnectionError(f"WAIT failed: {describe(reply)}")
            self._may_wait = False
            reason = f"Redis refuses WAIT, so a failover can lose steps: {describe(reply)}"
            log.warning("redis may lose journals", reason=reason)
            return 0
        if reply < wanted:
            await self._settle_for(connection, reply)
            self._next_look = time.monotonic() + _AFTER_A_SHORTFALL_SECONDS
        return int(reply)

    async def _settle_for(self, connection: AbstractConnection, count: int) -> None:
        address = _address(connection)
        # A sentinel may hear late that the missing replica has been promoted.
        may_switch = self._counts.get(address) != count or count < self.fewest_for_a_write
        must_ask = may_switch and hasattr(self._pool, "get_master_address")
        if must_ask and await self._pool.get_master_address() != address:
            raise Switching("the sentinels have chosen a new primary")
        self._counts[address] = count


def _address(connection: AbstractConnection) -> object:
    return getattr(connection, "host", None), getattr(connection, "port", None)
