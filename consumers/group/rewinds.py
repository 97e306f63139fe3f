"""Notices that a group's offsets were set back, so that nothing is done a second time."""

from collections.abc import Mapping
from typing import Any

from stepline.schemas.support import clock
from stepline.schemas.wire import Record
from stepline.state.redis.control import Control


def flag(kind: str, topic: str, partition: int) -> str:
    return f"{kind}:{topic}:{partition}"


class Rewinds:
    def __init__(self, control: Control) -> None:
        self._control = control
        # By partition: the highest offset that had been committed when it was assigned, and when.
        self._marks: dict[tuple[str, int], list[int]] = {}
        self.flags: dict[str, Any] = {}

    async def load(self, positions: Mapping[tuple[str, int], int]) -> None:
        self.flags = await self._control.flags()
        marks = {tp: self.flags.get(flag("read", *tp), [0, 0]) for tp in positions}
        self._marks = {tp: mark for tp, mark in marks.items() if mark[0] > positions[tp]}

    async def note(self, committed: Mapping[tuple[str, int], int]) -> None:
        now = clock.now_ms()
        ahead = {tp: at for tp, at in committed.items() if at > self._marks.get(tp, [0])[0]}
        await self._control.set_flags(
            {flag("read", *tp): [at, now] for tp, at in ahead.items()}, ring=False
        )

    def was_read(self, record: Record) -> bool:
        offset, at = self._marks.get((record.topic, record.partition), (0, 0))
        # A recreated topic has newer records at the old offsets.
        return record.offset < offset and record.timestamp <= at

    def forget(self, partition: tuple[str, int]) -> None:
        self._marks.pop(partition, None)

    def is_covered(self, record: Record) -> bool:
        """Whether a replay has dealt with the record."""
        start, stop = self.flags.get(flag("covered", record.topic, record.partition), (0, 0))
        return bool(start <= record.offset < stop)
