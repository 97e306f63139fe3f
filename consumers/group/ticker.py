"""Publishes a schedule's ticks as events. The member that reads their topic does this.

A tick's time is its event ID, so a second copy makes no second task. The topic's last record says
how far the schedule has been followed, so that this outlives Redis.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from aiokafka.errors import KafkaError

from stepline.consumers.dispatch.executor import Executor
from stepline.producers.kafka import Outgoing
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import clock, describe, exact_json
from stepline.schemas.support.cron import Schedule
from stepline.schemas.wire import task_ids
from stepline.schemas.wire.events import EVENT_ID_HEADER
from stepline.state.store import UNFINISHED

_HEADER, _KEY = "stepline-schedule", b"schedule"
_MISSED_AFTER_MS = 60_000
_MOST_MISSED = 1000
# Retention would otherwise take the last record of a rare schedule.
_RENEW_MS = 86_400_000
_LONGEST_SLEEP_SECONDS = 30


class Ticker:
    def __init__(
        self, schedule: Schedule, executor: Executor, is_paused: Callable[[], bool]
    ) -> None:
        self._schedule = schedule
        self._program, self._process, self._log = executor.program, executor.process, executor.log
        self._agent, self._topic = self._program.agent, self._program.names.ticks
        self._is_paused = is_paused
        self._state: dict[str, Any] = {}

    async def run(self) -> None:
        while True:
            seconds: float = 1
            try:
                self._state = self._state or await self._last_state()
                if not self._is_paused():
                    await self._tick(now := clock.now_ms())
                    seconds = (next(self._schedule.after(now), now + _RENEW_MS) - now) / 1000
                    seconds -= (clock.now_ms() - now) / 1000
            except (SteplineError, KafkaError, TimeoutError) as error:
                self._log.warning("cannot follow the schedule", reason=describe(error))
            await asyncio.sleep(min(seconds, _LONGEST_SLEEP_SECONDS))

    async def _last_state(self) -> dict[str, Any]:
        reader, terms = self._process.reader, [self._schedule.expression, self._schedule.timezone]
        state = {}
        for tp, offsets in (await reader.bounds([self._topic])).items():
            # An operator may have published a tick by hand, which has no such header.
            async for batch in reader.scan({tp: offsets[-100:]} if tp.partition == 0 else {}):
                for stated in filter(None, (dict(record.headers).get(_HEADER) for record in batch)):
                    state = exact_json.loads(stated)
        if state.get("schedule") == terms:
            return dict(state)
        await self._publish({"schedule": terms, "until": clock.now_ms(), "last": None})
        return self._state

    async def _tick(self, now: int) -> None:
        policy = self._agent.missed_ticks
        due = self._schedule.last_between(self._state["until"], now, _MOST_MISSED)
        chosen = due if policy == "all" else due[-1:]
        if policy == "skip":
            chosen = [tick for tick in chosen if now - tick < _MISSED_AFTER_MS]
        if len(chosen) < len(due):
            self._log.warning("ticks missed", count=len(due) - len(chosen), missed_ticks=policy)
        if chosen and self._agent.overlapping_ticks == "skip" and await self._last_is_unfinished():
            self._log.warning("tick skipped", reason="The task of the last one has not ended.")
            chosen = []
        key = None if self._agent.overlapping_ticks == "run" else _KEY
        for tick in chosen:
            event_id = f"tick:{clock.to_text(tick)}"
            task_id = task_ids.make(self._program.id, key, "", event_id)
            event = exact_json.dumps(self._schedule.event(tick))
            await self._publish({"until": tick, "last": task_id}, key, event, event_id)
        if (due and not chosen) or now - self._state["until"] > _RENEW_MS:
            await self._publish({"until": now})

    async def _last_is_unfinished(self) -> bool:
        last, process = self._state["last"], self._process
        if last and (status := await process.store.status(last)):
            return status in UNFINISHED
        return bool(last and await process.reader.lag(self._program.names.group, [self._topic]))

    async def _publish(
        self,
        changes: dict[str, Any],
        key: bytes | None = _KEY,
        event: bytes | None = None,
        event_id: str = "",
    ) -> None:
        """Without an event the record is a tombstone, which workers pass over."""
        state = self._state | changes
        headers = [(_HEADER, exact_json.dumps(state)), (EVENT_ID_HEADER, event_id.encode())]
        await self._process.sender.send(Outgoing(self._topic, key, event, headers, partition=0))
        self._state = state
