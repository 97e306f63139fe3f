"""What holds an agent up on this worker. Each reason goes to the log, the status and a metric."""

import math
import time
from enum import StrEnum

from stepline.schemas.support import Logger

_PASSING_SECONDS = 5


class Stall(StrEnum):
    OPERATOR = "operator"
    REDIS_LOST = "redis_lost"
    REDIS_FULL = "redis_full"
    REDIS_EVICTED = "redis_evicted"
    REDIS = "redis"
    KAFKA = "kafka"
    REGISTRY = "registry"
    ENCRYPTION = "encryption"
    MISSING_TOPIC = "missing_topic"
    DAMAGED_BATCH = "damaged_batch"
    OFFSETS_SET_BACK = "offsets_set_back"
    KEY_QUEUE_FULL = "key_queue_full"
    PARKING_FULL = "parking_full"
    STOPPED_TASKS = "stopped_tasks"

    @property
    def service(self) -> str:
        if self in (Stall.REGISTRY, Stall.ENCRYPTION):
            return self.value
        if self in (Stall.KAFKA, Stall.MISSING_TOPIC, Stall.DAMAGED_BATCH):
            return "kafka"
        return "redis" if self in (Stall.REDIS, Stall.REDIS_FULL, Stall.REDIS_EVICTED) else "agent"


class Stalls:
    def __init__(self, log: Logger) -> None:
        self._log = log
        # By kind and what it concerns: the reason, and until when it holds.
        self._held: dict[tuple[Stall, object], tuple[str, float]] = {}

    def note(self, kind: Stall, reason: str, again_in: float = 0) -> None:
        """A stall that is over unless it is noted again by then. Its first reason stands."""
        first, _ = self._held.get((kind, ""), (reason, 0))
        self._hold(kind, "", first, time.monotonic() + again_in + _PASSING_SECONDS)

    def set(self, kind: Stall, reason: str | None, about: object = None) -> None:
        """A stall that lasts until it is set to None."""
        if reason:
            self._hold(kind, about, reason, math.inf)
        elif self._held.pop((kind, about), None):
            self._log.info("resumed", service=kind.service, why=kind.value)

    def _hold(self, kind: Stall, about: object, reason: str, until: float) -> None:
        if self._held.get((kind, about), ("", 0))[0] != reason:
            report = self._log.error if kind is Stall.REDIS_LOST else self._log.warning
            report("paused", service=kind.service, why=kind.value, reason=reason)
        self._held[kind, about] = (reason, until)

    def current(self) -> list[tuple[Stall, str]]:
        now = time.monotonic()
        for kind, about in [name for name, (_, until) in self._held.items() if until < now]:
            self.set(kind, None, about)
        return [(kind, reason) for (kind, _), (reason, _) in self._held.items()]
