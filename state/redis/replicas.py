"""How many replicas must have a batch before its replies count.

A replica that is promoted stops confirming. So if every batch waits for all of them, nothing that
was acknowledged is missing on the new primary, and the rest is sent there again.

A replica can also join and be promoted before anyone has counted it, and the old primary then goes
on taking writes. So under Sentinel each batch ends with a roll call, which shows any change.
"""

import re
import time
from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ConnectionError, ResponseError

from stepline.schemas.support import describe, log

from .sentinels import Switching

WAIT_MS = 500
ROLL_CALL = ("INFO", "replication", "stats")
_LOOK_EVERY_SECONDS = 1
_AFTER_A_SHORTFALL_SECONDS = 5
# A replica that has only just gone may be the one that is promoted.
_MISSED_FOR_SECONDS = 30
_IN_STEP = re.compile(rb"state=online,offset=\d+,lag=[01]\b")
_REFUSAL = re.compile(r"unknown|permission|NOPERM|support|not allowed|disabled", re.IGNORECASE)
_HISTORY = re.compile(rb"master_replid:(\w+)")
# The counts of syncs still tell of a replica that has come and gone.
_ROLL = re.compile(rb"(?:master_replid:|sync_full:|sync_partial_ok:|state=)\w+")


class Replicas:
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._has_sentinels = hasattr(pool, "get_master_address")
        self._counts: dict[object, int] = {}
        self._rolls: dict[object, list[bytes]] = {}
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
            await connection.send_command(*(ROLL_CALL if self._has_sentinels else ROLL_CALL[:2]))
            await self._take_in(connection, await connection.read_response())
        return self._counts[address] if self._may_wait else 0

    async def _take_in(self, connection: AbstractConnection, info: Any) -> None:
        address, roll = _address(connection), _ROLL.findall(info)
        is_news = roll != self._rolls.get(address, roll)
        await self._settle_for(connection, len(_IN_STEP.findall(info)), is_news=is_news)
        self._rolls[address] = roll
        if (history := next(iter(_HISTORY.findall(info)), b"")) != self._history:
            self._history, self._seen_at = history, float("-inf")
        elif is_news and b"state=" not in info:  # One has gone, perhaps before it was ever seen.
            self._seen_at = time.monotonic()
        if b"state=online" in info:
            self._seen_at = time.monotonic()

    def known_roll(self, connection: AbstractConnection) -> list[bytes] | None:
        """What `in_step` went by. None if batches need no roll call."""
        return self._rolls.get(_address(connection)) if self._has_sentinels else None

    async def check_roll(
        self, connection: AbstractConnection, known: list[bytes], info: bytes | Exception
    ) -> None:
        """After a batch. Waits for newcomers too, and raises if there is another primary."""
        if isinstance(info, Exception):
            raise info
        if _ROLL.findall(info) != known:
            await self._take_in(connection, info)
            if self._may_wait and (wanted := self._counts[_address(connection)]):
                await connection.send_command("WAIT", wanted, WAIT_MS)
                await self.confirmed(connection, wanted, await connection.read_response())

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

    async def _settle_for(
        self, connection: AbstractConnection, count: int, *, is_news: bool = False
    ) -> None:
        address = _address(connection)
        # A sentinel may hear late that the missing replica has been promoted.
        may_switch = (
            is_news or self._counts.get(address) != count or count < self.fewest_for_a_write
        )
        if may_switch and self._has_sentinels and await self._pool.get_master_address() != address:
            raise Switching("the sentinels have chosen a new primary")
        self._counts[address] = count


def _address(connection: AbstractConnection) -> object:
    return getattr(connection, "host", None), getattr(connection, "port", None)
