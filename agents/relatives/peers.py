"""How a task reaches other tasks. A worker does that through Redis and Kafka."""

from typing import Any

from stepline.schemas.wire import Event
from stepline.schemas.wire.messages import Skip
from stepline.state.store import Claim, NewTask, StoredTask


class Peers:
    """Those of a task that is alone, as in a shadow run."""

    @property
    def caught_up_at(self) -> int:
        """Until then, an event that came in time may still be unread. So no wait for one ends."""
        return 0

    async def newcomers(self, event: Event, most: int, passed: list[str]) -> dict[str, bytes]:
        """By task ID and in order, the first entries of the key's tasks that have not begun."""
        return {}

    async def reserve(self, claim: Claim, earlier: list[str], new: list[str]) -> bool:
        """Keep tasks from being cancelled while they join. False if a new one has been."""
        return True

    async def end_joined(self, joined: list[tuple[Event, Skip]]) -> None:
        """Safe to repeat. Raises Unavailable."""

    def admitted(self, event: Event) -> None:
        """Its task is not skipped, so it takes no followers."""

    async def followers(self, event: Event, most: int) -> list[Event]:
        """The key's next events in order, as far as each is sure to get a new task."""
        return []

    async def end_passed(self, event: Event, passed: list[dict[str, Any]]) -> None:
        """Safe to repeat. Raises Unavailable."""

    async def look_at(self, task_id: str) -> StoredTask | None:
        """A finished task has its whole journal, if that is still kept. Raises Unavailable."""
        return None

    async def start(
        self, task_id: str, new: NewTask, entries: list[bytes], generation: int
    ) -> None:
        """Does nothing if that generation has begun."""

    async def signal(self, task_id: str, name: str, payload: bytes) -> None: ...

    async def is_orphan(self, event: Event) -> bool:
        """Whether this is a child whose parent has ended."""
        return False
