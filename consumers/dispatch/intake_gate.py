"""Leaves new events on Kafka while Redis is short of room, or holds enough of an outage."""

from stepline.consumers.room import Room
from stepline.schemas.definitions import Agent
from stepline.schemas.wire import Record

from .scheduler import Scheduler
from .stalls import Stall, Stalls

_KEY_CHARS = 64


class IntakeGate:
    def __init__(self, agent: Agent, room: Room, scheduler: Scheduler, stalls: Stalls) -> None:
        self._agent = agent
        self._room = room
        self._scheduler = scheduler
        self._stalls = stalls
        # On all workers as Redis last counted them, and what this one has added since.
        self._counted = self.added = 0
        self.is_open = True

    @property
    def parked(self) -> int:
        return self._counted + self.added

    @property
    def max_key_queue(self) -> int:
        if not (self.is_open and self._room.takes_tasks):
            return -1
        return self._agent.max_key_queue if self._room.takes_queues else 0

    def note_parked(self) -> None:
        self.added += 1
        self.refresh()

    def note_count(self, count: int, added_before: int) -> None:
        self._counted, self.added = count, self.added - added_before
        self.refresh()

    def note_refused(self, record: Record) -> None:
        if not self._room.takes_queues:
            self._stalls.note(Stall.REDIS_FULL, self._room.shortage)
        elif self.is_open:
            self._stalls.note(
                Stall.KEY_QUEUE_FULL,
                f"The key {(record.key_text or '')[:_KEY_CHARS]!r} has {self._agent.max_key_queue} "
                f"events queued (max_key_queue), so {record.topic}:{record.partition} is held at "
                "its next one. `stepline tasks list --search KEY` shows what they wait for.",
            )

    def refresh(self) -> None:
        most, room = self._agent.max_parked_in_outage, self._room
        is_full = self.parked >= most
        reason = (
            f"{most} tasks are parked because of an outage (max_parked_in_outage). New events "
            "stay on Kafka until some of those go on. If the service is up, raise the bound, so "
            "that a good event can show it."
        )
        self._stalls.set(Stall.PARKING_FULL, reason if is_full else None)
        self._stalls.set(Stall.REDIS_FULL, None if room.takes_tasks else room.shortage)
        self.is_open = room.takes_tasks and not is_full
        self._scheduler.set_taking_records(self.is_open)
