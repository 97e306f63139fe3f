"""When a schedule ticks. Times are in milliseconds."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError


@dataclass(frozen=True)
class Schedule:
    expression: str
    timezone: str

    def check(self) -> None:
        try:
            self.after(0)
        except CronSimError as error:
            raise ValueError(
                f"'schedule' takes minute, hour, day, month and weekday, as in '0 8 * * *': {error}"
            ) from None
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError("'timezone' takes a name such as Europe/Oslo or UTC") from None

    def _local(self, at: int) -> datetime:
        return datetime.fromtimestamp(at // 1000, ZoneInfo(self.timezone))

    def after(self, at: int) -> Iterator[int]:
        ticks = (int(tick.timestamp()) * 1000 for tick in CronSim(self.expression, self._local(at)))
        # In the hour that comes twice, the next time on the clock may be over already.
        return (tick for tick in ticks if tick > at)

    def last_between(self, start: int, end: int, count: int) -> list[int]:
        """The last ticks after `start` and up to `end`, without going through a long gap."""
        reach = 60_000
        while True:
            since = max(start, end - reach)
            found = deque(takewhile(lambda tick: tick <= end, self.after(since)), count)
            if since == start or len(found) == count:
                return list(found)
            reach *= 8

    def event(self, tick: int) -> dict[str, str]:
        return {"scheduled_at": self._local(tick).isoformat()}
