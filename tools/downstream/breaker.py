"""The one retry layer. It tells an outage from a bad request, and parks calls in an outage."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from stepline.schemas import errors
from stepline.schemas.definitions import ToolExecution
from stepline.schemas.support import brief, log, private
from stepline.state.journal.entries import FailedAttempt
from stepline.state.runs import Outage, Run, Wait

from .health import PROBE_SECONDS, Caller, Health
from .line import Line

T = TypeVar("T")
# Sends a request that cannot be at fault itself, and says whether it passed.
Canary = Callable[[], Awaitable[bool]]
_Key = tuple[str, str]

# A parked call looks again by itself after this long, and later the more calls wait.
_RECHECK_SECONDS = 20
_RECHECKS_PER_SECOND = 50
_MOST_CALLERS = 50_000
_LOG_EVERY_SECONDS = 30


class CircuitBreaker:
    """One model, tool or step function, as this worker sees it."""

    def __init__(
        self, name: str, policy: ToolExecution, *, has_limiter: bool = False, is_model: bool = False
    ) -> None:
        self._name = name
        self.policy = policy
        # A limiter knows whose credential a Retry-After is meant for, and holds their calls.
        self._has_limiter = has_limiter
        # A model's turn gives up only when another call's success shows that the model is up.
        self._is_model = is_model
        self._health = Health()
        self._line = Line(self._health)
        self._callers: dict[_Key, Caller] = {}
        self._held_until: dict[str, float] = {}
        self._next_canary = 0.0
        self._logged_at: float | None = None

    async def call(
        self,
        run: Run,
        path: str,
        attempt: Callable[[], Awaitable[T]],
        *,
        repeatable: bool = True,
        policy: ToolExecution | None = None,
    ) -> T:
        """Outlast outages, and retry other faults a bounded number of times.

        Raises Uncertain when the retries are spent, or at once if not `repeatable`.
        """
        policy = policy or self.policy
        while True:
            try:
                return await self.call_if_up(run, path, attempt, policy, repeatable=repeatable)
            except Outage as outage:
                waits = [outage.wait]
            await run.waiting.outage(path, waits, policy.max_outage_seconds)

    async def call_if_up(
        self,
        run: Run,
        path: str,
        attempt: Callable[[], Awaitable[T]],
        policy: ToolExecution,
        *,
        repeatable: bool = True,
        canary: Canary | None = None,
    ) -> T:
        """As `call`, but raises Outage in place of waiting."""
        attempts = run.journal.has_begun(path) and run.journal.count(f"{path}/attempt")
        if attempts and (last := run.journal.find(f"{path}/attempt{attempts}", FailedAttempt)):
            await run.waiting.back_off(last)
        key, health = (run.journal.claim.task_id, path), self._health
        if caller := self._callers.pop(key, None):
            self._line.leave(key, caller)
        caller = caller or Caller(run.tenant)
        while True:
            self._admit(run, key, caller)
            number, began = health.begin(caller, run.slots), time.monotonic()
            try:
                try:
                    result = await attempt()
                finally:
                    health.end(caller, number)
            except errors.TryAgain:
                await run.activity.checkpoint()
                caller.is_called = True
            except errors.Held as held:
                raise self._outage(run, key, caller, str(held), held.retry_after) from None
            except errors.BrokenContract as fault:
                health.note_violation(brief(str(fault)))
                self._log_if_down(caller)
                raise
            except errors.Refused:
                self._succeeded(caller, number, began)
                raise
            except (errors.Unavailable, errors.Uncertain) as fault:
                if isinstance(fault, errors.Uncertain) and not repeatable:
                    self._after_last_attempt(key, caller, number, fault)
                    raise
                await self._after_fault(run, key, caller, number, fault, policy, canary)
            else:
                self._succeeded(caller, number, began)
                return result

    def forget(self, run: Run, path: str) -> None:
        """The call that met an outage will not come back, since another service has taken it."""
        self._callers.pop((run.journal.claim.task_id, path), None)

    def _admit(self, run: Run, key: _Key, caller: Caller) -> None:
        health, tenant = self._health, caller.tenant
        if self._held_until and (left := self._held_until.get(tenant, 0) - time.monotonic()) > 0:
            raise self._outage(run, key, caller, self._unavailable("it asked to wait"), left)
        if not health.admits(caller, run.slots, others_wait=bool(self._line.length)):
            # That is another task's fault, and may quote its data.
            why = private(health.why_down(tenant)) if health.is_down(tenant) else caller.last_fault
            raise self._outage(run, key, caller, self._unavailable(why), None)
        caller.is_called = False

    def _unavailable(self, why: str) -> str:
        return f"{self._name} is unavailable: {why}"

    def _succeeded(self, caller: Caller, number: int, began: float) -> None:
        if self._logged_at and (caller.has_waited or self._health.is_down(caller.tenant)):
            self._logged_at = None
            log.info("resumed", service=self._name)
        self._health.note_success(caller, number, time.monotonic() - began)

    def _log_if_down(self, caller: Caller) -> None:
        if self._health.is_down(caller.tenant):
            self._log(self._health.why_down(caller.tenant))

    def _log(self, reason: str) -> None:
        if not self._logged_at or time.monotonic() - self._logged_at > _LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            log.warning("paused", service=self._name, reason=private(reason))

    def _remember(self, key: _Key, caller: Caller) -> None:
        self._callers[key] = caller
        if len(self._callers) > _MOST_CALLERS:
            del self._callers[next(iter(self._callers))]

    def _outage(
        self, run: Run, key: _Key, caller: Caller, reason: str, after: float | None
    ) -> Outage:
        """With `after`, the call waits that long. Otherwise it waits for its turn in the line."""
        self._log(reason.removeprefix(self._unavailable("")))
        if (
            caller.tenant
            and self._health.refuses(caller.tenant)
            and not self._health.is_down_for_all
        ):
            reason += f" (for {brief(caller.tenant)})"
        self._health.note_waiting(caller, is_first=not self._line.length)
        self._remember(key, caller)
        seconds = after or _RECHECK_SECONDS + self._line.length / _RECHECKS_PER_SECOND
        wait = Wait(reason, run.journal.now_ms() + int(seconds * 1000), is_outage=True)
        # If other branches keep its task running, the call joins no line, and looks for itself.
        caller.is_called = True
        wait.once_parked = None if after else partial(self._line.join, key, caller, seconds)
        return Outage(wait)

    async def _after_fault(
        self,
        run: Run,
        key: _Key,
        caller: Caller,
        number: int,
        fault: errors.Unavailable | errors.Uncertain,
        policy: ToolExecution,
        canary: Canary | None,
    ) -> None:
        """Returns when the next attempt may be made."""
        health, why = self._health, brief(str(fault))
        had_failed, caller.last_fault = caller.has_failed, why
        if isinstance(fault, errors.Barred):
            if health.blames(caller, number) and had_failed:
                raise errors.Uncertain(
                    f"it takes other requests, but not this one: {why}"
                ) from None
            must_wait = not await self._passes(run, canary)
            if must_wait:
                health.note_refusal(caller, why, is_costly=False)
        elif isinstance(fault, errors.Unavailable) or fault.outage:
            health.note_refusal(caller, why, is_costly=False)
            must_wait = True
        else:
            must_wait = await self._after_doubtful_fault(
                run, key, caller, number, fault, policy, canary
            )
        caller.has_failed, caller.is_suspect = True, must_wait
        if must_wait:
            if fault.retry_after and not self._has_limiter:
                self._hold(caller.tenant, fault.retry_after)
            raise self._outage(run, key, caller, self._unavailable(why), fault.retry_after)

    async def _after_doubtful_fault(
        self,
        run: Run,
        key: _Key,
        caller: Caller,
        number: int,
        fault: errors.Uncertain,
        policy: ToolExecution,
        canary: Canary | None,
    ) -> bool:
        """A timeout or a 500 may be the service's fault, or the call's. True if it is to wait."""
        health, path = self._health, key[1]
        is_own = health.blames(caller, number) or fault.own
        if not is_own:
            health.note_fault(caller, key, caller.last_fault, is_costly=False)
        attempts = run.journal.count(f"{path}/attempt") + 1
        is_spent = not fault.retry or attempts > policy.max_retries
        is_down = health.is_down(caller.tenant)
        if not is_own and (is_down or (is_spent and fault.retry and self._is_model)):
            return isinstance(fault, errors.NoReply) or not await self._passes(run, canary)
        if is_spent:
            raise fault
        reason = f"{self._name} failed and will be tried again: {caller.last_fault}"
        delay = int((fault.retry_after or 0) * 1000) or policy.backoff_ms(attempts)
        at, retry_at = f"{path}/attempt{attempts}", run.journal.now_ms() + delay
        noted = await run.record(FailedAttempt(path=at, reason=reason, retry_at=retry_at))
        run.log.warning("retrying", step=path, attempt=attempts, reason=private(reason))
        caller.has_failed, caller.is_suspect = True, False
        self._remember(key, caller)
        await run.waiting.back_off(noted)
        self._callers.pop(key, None)
        return False

    def _after_last_attempt(
        self, key: _Key, caller: Caller, number: int, fault: errors.Uncertain
    ) -> None:
        """A write that cannot be repeated is now in doubt, as each probe of its kind would be."""
        health, why = self._health, brief(str(fault))
        if fault.outage:
            health.note_refusal(caller, why, is_costly=True)
        elif not (health.blames(caller, number) or fault.own):
            health.note_fault(caller, key, why, is_costly=True)
        self._log_if_down(caller)

    def _hold(self, tenant: str, seconds: float) -> None:
        now = time.monotonic()
        self._held_until = {t: until for t, until in self._held_until.items() if until > now}
        self._held_until[tenant] = max(self._held_until.get(tenant, 0), now + seconds)

    async def _passes(self, run: Run, canary: Canary | None) -> bool:
        """A model that struggles gets one canary at a time."""
        if canary is None or time.monotonic() < self._next_canary:
            return False
        health, caller, began = self._health, Caller(run.tenant), time.monotonic()
        number, passed, self._next_canary = health.begin(caller, run.slots), False, float("inf")
        try:
            passed = await canary()
        finally:
            health.end(caller, number)
            self._next_canary = 0 if passed else time.monotonic() + PROBE_SECONDS
        if passed:
            self._succeeded(caller, number, began)
        else:
            health.note_failed_canary()
        return passed
