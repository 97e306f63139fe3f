"""An agent's membership of its consumer group."""

import asyncio
import time
from collections.abc import Collection
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import GroupAuthorizationFailedError, InvalidSessionTimeoutError

from stepline.consumers.dispatch.executor import Executor
from stepline.consumers.dispatch.stalls import Stall
from stepline.consumers.dispatch.supervisor import Supervisor
from stepline.producers.kafka import client_options, unsupported
from stepline.schemas import settings
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import describe

from .assignment import POLL_MS, Assignment

_REBALANCE_MS = 15_000
_REQUEST_MS = 40_000
# A paused worker must stay in the group, and a wedged one stops sending heartbeats anyway.
_NO_POLL_LIMIT_MS = 2**31 - 1
# New partitions are noticed this often.
_METADATA_MS = 30_000
_STOP_SECONDS = 3


class _Listener(ConsumerRebalanceListener):  # type: ignore[misc]
    """Passes one consumer's rebalances on, until the member has left that consumer behind."""

    def __init__(self, member: "Member") -> None:
        self.member: Member | None = member

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        if self.member:
            self.member.begin_assignment(assigned)

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        if self.member:
            await self.member.end_assignment()


class Member:
    def __init__(self, executor: Executor, supervisor: Supervisor) -> None:
        self._executor = executor
        self._supervisor = supervisor
        self._group, self._topics = executor.program.names.group, executor.program.sources
        self._session_ms = executor.lease_ms
        self._consumer: AIOKafkaConsumer = None
        self._current: tuple[Assignment, asyncio.Task[None]] | None = None
        self._changed = asyncio.Event()
        self._left_at = time.monotonic()
        self._may_join = asyncio.Event()
        self._may_join.set()
        self._stopping: set[asyncio.Future[Any]] = set()

    @property
    def is_in_group(self) -> bool:
        return self._current is not None

    @property
    def silent_seconds(self) -> float:
        """How long it has been out of the group, or in it and not polling for no reason."""
        since = self._current[0].polled_at if self._current else self._left_at
        return time.monotonic() - since if since and self._may_join.is_set() else 0

    def stay_out(self, stays_out: bool) -> None:
        """A worker on the wrong Redis would only hold its partitions up."""
        if stays_out == self._may_join.is_set():
            (self._may_join.clear if stays_out else self._may_join.set)()
            self._left_at = time.monotonic()
            self._changed.set()

    async def run(self) -> None:
        """Stay in the group until cancelled. After any fault, start over from the last commit."""
        while True:
            await self._may_join.wait()
            self._consumer, listener = self._new_consumer(), _Listener(self)
            self._consumer.subscribe(self._topics, listener=listener)
            try:
                await self._consumer.start()
                await self._until_fault()
            except (InvalidSessionTimeoutError, GroupAuthorizationFailedError) as error:
                raise SteplineError(
                    f"Kafka will not let this worker join the group {self._group} "
                    f"({type(error).__name__}). Check its ACLs and worker.session_timeout_seconds."
                ) from None
            except Exception as error:
                cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                self._executor.stalls.note(Stall.KAFKA, describe(cause))
            finally:
                listener.member = self._executor.peers.reads_since = None
                await self._leave()
            await asyncio.sleep(1)

    def _new_consumer(self) -> AIOKafkaConsumer:
        tunable = {"request_timeout_ms": _REQUEST_MS, "metadata_max_age_ms": _METADATA_MS}
        return AIOKafkaConsumer(
            **client_options(settings.kafka_servers(), "consumer", **tunable),
            group_id=self._group,
            enable_auto_commit=False,
            auto_offset_reset="none",
            isolation_level="read_committed",
            session_timeout_ms=self._session_ms,
            heartbeat_interval_ms=min(1000, self._session_ms // 4),
            rebalance_timeout_ms=_REBALANCE_MS,
            max_poll_interval_ms=_NO_POLL_LIMIT_MS,
            fetch_max_wait_ms=POLL_MS,
        )

    async def _until_fault(self) -> None:
        while self._may_join.is_set():
            self._changed.clear()
            if self._current and self._current[1].done():
                self._current[1].result()
            # Without an assignment nothing polls, so an error of the coordinator would go unseen.
            try:
                async with asyncio.timeout(None if self._current else _REQUEST_MS / 1000):
                    await self._changed.wait()
            except TimeoutError:
                raise SteplineError("the group gave this worker no assignment in time") from None

    def begin_assignment(self, assigned: Collection[TopicPartition]) -> None:
        self._supervisor.member_id = unsupported.member_id(self._consumer)
        assignment = Assignment(self._consumer, assigned, self._executor, self._supervisor)
        task = asyncio.create_task(assignment.run())
        task.add_done_callback(lambda _: self._changed.set())
        self._current = (assignment, task)
        self._changed.set()

    async def end_assignment(self) -> None:
        if self._current:
            (assignment, task), self._current = self._current, None
            self._left_at = time.monotonic()
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            await assignment.revoke()

    async def _leave(self) -> None:
        await self.end_assignment()
        # Cancelling a slow stop would leak its connections, so it goes on behind the scenes.
        stopping = asyncio.gather(self._consumer.stop(), return_exceptions=True)
        self._stopping.add(stopping)
        stopping.add_done_callback(self._stopping.discard)
        await asyncio.wait([stopping], timeout=_STOP_SECONDS)
