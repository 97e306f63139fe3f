"""Holds each attempt to the quotas and the Retry-After of its downstream, across all workers."""

import asyncio
import contextlib
import os
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from stepline.schemas.definitions.limits import Quota
from stepline.schemas.errors import Held, Unavailable, Uncertain
from stepline.schemas.support import exact_json
from stepline.schemas.wire import Event, task_ids
from stepline.state.redis.meters import Meters, Window
from stepline.state.runs import LONGEST_PAUSE_SECONDS, Run, Wait

# A tenant's or user's calls give up their slots this soon, so that others get theirs.
_PATIENCE_SECONDS = 2
_POLL_SECONDS = 0.25
# A server counts a call when it arrives, which is before its reply and almost surely within this.
_ARRIVAL_SECONDS = 0.5
_ARRIVAL_PARTS = 10


@dataclass(slots=True)
class Permit:
    """One attempt's claim on a downstream. Set `tokens` once the true count is known."""

    tokens: int
    windows: dict[Window, bool]  # Each with whether it counts tokens.
    user: str
    line: str
    patience: float
    id: str = ""
    on_arrival: Callable[[], object] | None = None

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        """Surrounds the request. Timing it from here allows for any delay since it was let in."""
        timer = self.on_arrival and asyncio.create_task(_after_arrival(self.on_arrival))
        try:
            yield
        finally:
            if timer:
                timer.cancel()

    @contextlib.contextmanager
    def settled_if_cancelled(self) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            if self.on_arrival:
                self.on_arrival()
            raise

    @property
    def spacing_ms(self) -> float:
        return max((w.length_ms * min(w.cost / w.limit, 1) for w in self.windows), default=0)


async def _after_arrival(then: Callable[[], object]) -> None:
    # In parts, so that time in which this process stands still, and sends nothing, hardly counts.
    for _ in range(_ARRIVAL_PARTS):
        await asyncio.sleep(_ARRIVAL_SECONDS / _ARRIVAL_PARTS)
    then()


class Limiter:
    def __init__(self, downstream: str, quotas: Sequence[Quota]) -> None:
        self._downstream = downstream
        self._quotas = [quota for quota in quotas if quota.downstream == downstream]
        # Only the first of a line asks Redis. Each tenant has its own, so that they take turns.
        self._lines: dict[str, deque[asyncio.Event]] = {}
        self.counts: Counter[str] = Counter()

    @contextlib.asynccontextmanager
    async def admitted(
        self, run: Run, event: Event, *, tokens: int = 0, holder: object = None
    ) -> AsyncIterator[Permit]:
        """Wait for room, run one attempt, and tell the others of any Retry-After that it meets.

        `holder` names whose credential is sent, unless all share one. Raises Held.
        """
        permit, meters = self._permit(event, tokens, holder), run.journal.store.meters
        if meters is None:
            yield permit
            return
        if estimates := {window: window.cost for window in permit.windows}:
            permit.on_arrival = partial(meters.settle, self._downstream, permit.id, estimates)
        is_free = not permit.windows and meters.is_free(self._downstream, permit.user)
        if not is_free and (held_ms := await self._wait_for_room(run, meters, permit)):
            reason = f"{self._downstream} is unavailable: it sent Retry-After"
            raise Held(reason, retry_after=held_ms / 1000)
        try:
            with permit.settled_if_cancelled():
                yield permit
        except Exception as fault:
            await self._settle(meters, permit)
            if isinstance(fault, Unavailable | Uncertain) and fault.retry_after:
                await meters.hold(self._downstream, permit.user, fault.retry_after)
            raise
        await self._settle(meters, permit)

    def _permit(self, event: Event, tokens: int, holder: object) -> Permit:
        identity = event.identity
        if not (self._quotas or holder):
            return Permit(tokens, {}, "", "", LONGEST_PAUSE_SECONDS)
        holders = {
            None: None,
            "agent": task_ids.split(event.task_id)[0],
            "tenant": identity.tenant,
            "user": [identity.tenant, identity.user],
        }
        windows = {
            Window(
                exact_json.digest(quota, holders[quota.per])[:16],
                quota.calls or quota.tokens or 0,
                int(quota.seconds * 1000),
                1 if quota.calls else tokens,
            ): bool(quota.tokens)
            for quota in self._quotas
            if quota.calls or tokens
        }
        user = exact_json.digest(holder)[:16] if holder else ""
        line = exact_json.digest(identity.tenant, [window.name for window in windows])[:16]
        has_rivals = identity.tenant or identity.user
        patience = _PATIENCE_SECONDS if has_rivals else LONGEST_PAUSE_SECONDS
        return Permit(tokens, windows, user, line, patience, os.urandom(8).hex())

    async def _ask(self, meters: Meters, permit: Permit) -> tuple[int, bool]:
        windows = list(permit.windows)
        with permit.settled_if_cancelled():
            return await meters.admit(self._downstream, permit.id, windows, permit.user)

    async def _wait_for_room(self, run: Run, meters: Meters, permit: Permit) -> int:
        """0 once admitted, or else the length of a hold. Parks the task if room is far off."""
        wait_ms, held = 1, False
        if permit.line not in self._lines:
            wait_ms, held = await self._ask(meters, permit)
        reason = f"waiting for room in the quota of {self._downstream}"
        self.counts["deferred"] += bool(wait_ms)
        ahead = len(self._lines.get(permit.line, ()))
        if wait_ms and not held and ahead * permit.spacing_ms < permit.patience * 1000:
            wait_ms, held = await self._stand_in_line(run, meters, permit, reason)
        if wait_ms and not held:
            soonest = max(wait_ms, int(permit.patience * 500))
            after_ms = await meters.defer(self._downstream, permit.line, soonest, permit.spacing_ms)
            await run.waiting.park(Wait(reason, run.journal.now_ms() + after_ms))
        return wait_ms

    async def _stand_in_line(
        self, run: Run, meters: Meters, permit: Permit, reason: str
    ) -> tuple[int, bool]:
        line, turn = self._lines.setdefault(permit.line, deque()), asyncio.Event()
        line.append(turn)
        deadline = time.monotonic() + 2 * permit.patience
        try:
            if line[0] is not turn:
                await run.waiting.pause(2 * permit.patience, reason, turn)
            while line[0] is turn:
                wait_ms, held = await self._ask(meters, permit)
                if held or not wait_ms or time.monotonic() + wait_ms / 1000 > deadline:
                    return wait_ms, held
                await run.waiting.pause(min(wait_ms / 1000, _POLL_SECONDS), reason)
            return 1, False
        finally:
            line.remove(turn)
            if line:
                line[0].set()
            else:
                del self._lines[permit.line]

    async def _settle(self, meters: Meters, permit: Permit) -> None:
        costs = {w: permit.tokens if tokens else 1 for w, tokens in permit.windows.items()}
        if costs:
            self.counts.update(calls=1, tokens=permit.tokens)
            await meters.settle(self._downstream, permit.id, costs)
