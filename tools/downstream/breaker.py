"""The circuit breaker and the one retry layer: they tell an outage from a bad request."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from stepline.schemas import errors
from stepline.schemas.definitions import ToolExecution
from stepline.schemas.support import brief, log
from stepline.state.journal.entries import FailedAttempt
from stepline.state.runs import LONGEST_PAUSE_SECONDS, Run, Wait

T = TypeVar("T")
# Sends a request that cannot be at fault itself, and says whether it passed.
Canary = Callable[[], Awaitable[bool]]

# This many different calls failing with no success between them make an outage.
_CALLS_IN_AN_OUTAGE = 3
_FIRST_PROBE_SECONDS = 0.5
_LAST_PROBE_SECONDS = 5
# So many broken contracts in a row trip the breaker. Each probe may end a task, so they are rare.
_VIOLATIONS_IN_A_RUN = 5
_LAST_CONTRACT_PROBE_SECONDS = 30


class CircuitBreaker:
    """One model or tool. While it is down, a call now and then probes it."""

    def __init__(
        self, name: str, policy: ToolExecution, *, needs_other_success: bool = False
    ) -> None:
        self._name = name
        self._policy = policy
        # If set, a call gives up only when another call's success shows that the service is up.
        self._needs_other_success = needs_other_success
        # Attempts are numbered, because only one that began after a fault shows recovery.
        self._attempts = 0
        self._latest_success = 0
        self._canaries = 0
        self._failing: set[tuple[str, str]] = set()
        self._violations = 0
        self._reason = ""
        self._up = asyncio.Event()
        self._up.set()
        self._probe_seconds = _FIRST_PROBE_SECONDS
        # By whether the call has failed before: calls that are bad must not keep new ones out.
        self._next_probe = {False: 0.0, True: 0.0}
        self._asked_to_wait_until = 0.0

    async def call(
        self,
        run: Run,
        path: str,
        attempt: Callable[[], Awaitable[T]],
        *,
        repeatable: bool = True,
        canary: Canary | None = None,
        policy: ToolExecution | None = None,
    ) -> T:
        """Outlast outages, and retry other faults a bounded number of times.

        Raises Uncertain when the retries are spent, or at once if not `repeatable`.
        """
        attempts = run.journal.has_begun(path) and run.journal.count(f"{path}/attempt")
        if attempts and (last := run.journal.find(f"{path}/attempt{attempts}", FailedAttempt)):
            await run.waiting.back_off(last)
        first_fault: int | None = None
        failed = canary_passed = False
        while True:
            if self._asked_to_wait_until or not self._up.is_set():
                await self._wait_for_turn(run, failed)
            failed = True
            others_pass = first_fault is not None and self._latest_success > first_fault
            number = self._attempts = self._attempts + 1
            try:
                result = await attempt()
            except errors.TryAgain:
                await run.activity.checkpoint()
            except errors.BrokenContract as fault:
                self._violations += 1
                if self._violations >= _VIOLATIONS_IN_A_RUN:
                    self._mark_down(
                        errors.Unavailable(f"its replies keep breaking the contract: {fault}")
                    )
                raise
            except errors.Refused:
                self._succeeded(number)
                raise
            except errors.Unavailable as fault:
                first_fault, is_barred = None, isinstance(fault, errors.Barred)
                if is_barred and canary_passed:
                    raise errors.Uncertain(
                        f"it takes other requests, but not this one: {fault}"
                    ) from None
                canary_passed = is_barred and await self._passes(canary)
                if not canary_passed:
                    await self._go_down(run, fault)
            except errors.Uncertain as fault:
                first_fault = None if fault.outage else first_fault or self._attempts
                own_fault = others_pass or fault.own
                await self._after_fault(
                    run, path, fault, own_fault, repeatable, canary, policy or self._policy
                )
            else:
                self._succeeded(number)
                return result

    async def _after_fault(
        self,
        run: Run,
        path: str,
        fault: errors.Uncertain,
        own_fault: bool,
        repeatable: bool,
        canary: Canary | None,
        policy: ToolExecution,
    ) -> None:
        if not own_fault and len(self._failing) < _CALLS_IN_AN_OUTAGE:
            self._failing.add((run.journal.claim.task_id, path))
        down = fault.outage or (len(self._failing) >= _CALLS_IN_AN_OUTAGE and not own_fault)
        if not repeatable:
            if down:
                self._mark_down(fault)
            raise fault
        attempts = run.journal.count(f"{path}/attempt") + 1
        spent = not fault.retry or attempts > policy.max_retries
        if down or (spent and fault.retry and self._needs_other_success and not own_fault):
            # A server that struggles gets one canary at a time, and one that is gone gets none.
            is_gone = fault.outage or isinstance(fault, errors.NoReply)
            is_worth_it = not (is_gone or (fault.retry and self._canaries))
            if is_worth_it and await self._passes(canary):
                return None
            return await self._go_down(run, fault)
        if spent:
            raise fault
        reason = f"{self._name} failed and will be tried again: {brief(str(fault))}"
        delay = int((fault.retry_after or 0) * 1000) or policy.backoff_ms(attempts)
        at, retry_at = f"{path}/attempt{attempts}", run.journal.now_ms() + delay
        noted = await run.record(FailedAttempt(path=at, reason=reason, retry_at=retry_at))
        run.log.warning("retrying", step=path, attempt=attempts, reason=reason)
        return await run.waiting.back_off(noted)

    async def _passes(self, canary: Canary | None) -> bool:
        if canary is None:
            return False
        number = self._attempts = self._attempts + 1
        self._canaries += 1
        try:
            if passed := await canary():
                self._succeeded(number)
        finally:
            self._canaries -= 1
        return passed

    async def _wait_for_turn(self, run: Run, failed: bool) -> None:
        while True:
            now = time.monotonic()
            if now < self._asked_to_wait_until:
                await run.waiting.outage(self._asked_to_wait_until - now, self._reason)
            elif self._up.is_set():
                return
            elif now < self._next_probe[failed]:
                await run.waiting.outage(self._next_probe[failed] - now, self._reason, self._up)
            else:
                self._next_probe[failed] = now + self._probe_seconds
                is_drift = self._violations >= _VIOLATIONS_IN_A_RUN
                longest = _LAST_CONTRACT_PROBE_SECONDS if is_drift else _LAST_PROBE_SECONDS
                self._probe_seconds = min(self._probe_seconds * 2, longest)
                return

    async def _go_down(self, run: Run, fault: errors.Unavailable | errors.Uncertain) -> None:
        self._mark_down(fault)
        if fault.retry_after and fault.retry_after > LONGEST_PAUSE_SECONDS:
            await run.waiting.park(
                Wait(self._reason, run.journal.now_ms() + int(fault.retry_after * 1000))
            )
        await run.activity.checkpoint()

    def _mark_down(self, fault: errors.Unavailable | errors.Uncertain) -> None:
        now = time.monotonic()
        self._reason = f"{self._name} is unavailable: {brief(str(fault))}"
        if self._up.is_set():
            self._up.clear()
            self._next_probe = dict.fromkeys(self._next_probe, now + _FIRST_PROBE_SECONDS)
            log.warning("paused", service=self._name, reason=brief(str(fault)))
        if fault.retry_after:
            until = now + min(fault.retry_after, LONGEST_PAUSE_SECONDS)
            self._asked_to_wait_until = max(self._asked_to_wait_until, until)

    def _succeeded(self, number: int) -> None:
        self._latest_success = max(self._latest_success, number)
        self._failing.clear()
        self._violations = 0
        if not self._up.is_set():
            self._up.set()
            self._probe_seconds = _FIRST_PROBE_SECONDS
            log.info("resumed", service=self._name)
