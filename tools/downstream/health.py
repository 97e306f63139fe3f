"""What one worker knows of one service: whether it is down, for whom, and who may probe it."""

import time
from dataclasses import dataclass
from typing import TypeVar

from stepline.state.runs import Slots

T = TypeVar("T")

# A little over half a second, so that the service never counts three probes in one.
PROBE_SECONDS = 0.55
_SLOWEST_PROBE_SECONDS = 5
_SLOWEST_CONTRACT_PROBE_SECONDS = 30
# This many different calls, or tenants, failing with no success between them make an outage.
_IN_AN_OUTAGE = 3
_VIOLATIONS_IN_A_RUN = 5
# One lucky reply in an outage must not turn all that waits into dead letters.
_VERDICTS_PER_SUCCESS = 20
_MOST_TENANTS = 10_000
_SOONEST_OVERDUE_SECONDS = 0.1


@dataclass(slots=True)
class Caller:
    """One call's history with the service."""

    tenant: str
    # The number of the attempt at which it first failed or waited.
    since: int | None = None
    has_failed: bool = False
    last_fault: str = ""
    has_waited: bool = False
    # It failed, and waits for the service. It may be what fails, so it returns as a probe.
    is_suspect: bool = False
    is_at_fault: bool = False
    # The line has given it a turn, and it has not yet come for it.
    is_called: bool = False
    is_probe: bool = False


class Health:
    def __init__(self) -> None:
        # Attempts are numbered, because only one that began after a fault shows recovery.
        self.attempts = 0
        self.is_down_for_all = False
        self.reason = ""
        # Since the line last asked: returning calls that got through, by whether they were probes.
        self.passed = {False: 0, True: 0}
        self.extra_probes = 0
        self._latest_success = self._forgiven_until = self._verdicts = self._violations = 0
        # By tenant, since its last success: how many new calls found the service down, and why.
        self._refusals: dict[str, tuple[int, str]] = {}
        # The calls and tenants that have failed since anyone's last success.
        self._failing: set[object] = set()
        # By tenant, the calls that have failed since its own last success, and when that was.
        self._failing_of: dict[str, set[object]] = {}
        self._success_of: dict[str, int] = {}
        # Begun since the last success: when, and how many tasks their worker had finished by then.
        self._unanswered: dict[int, tuple[float, int]] = {}
        self._usual_seconds = 0.0
        self._probes_under_way = 0
        # Apart, or one tenant's quick probes would never leave a gap for another's slow ones.
        self._probed_at = self._slowly_probed_at = 0.0
        self._slow_probe_seconds: float = PROBE_SECONDS
        # Whether a probe is apt to end its task, or to hold a slot for long.
        self._probes_are_costly = False

    def refuses(self, tenant: str) -> bool:
        return self._refusals.get(tenant, (0, ""))[0] >= _IN_AN_OUTAGE

    def is_down(self, tenant: str) -> bool:
        return self.is_down_for_all or (bool(self._refusals) and self.refuses(tenant))

    def why_down(self, tenant: str) -> str:
        return self._refusals[tenant][1] if self.refuses(tenant) else self.reason

    def is_probe_due(self, *, has_failed: bool) -> bool:
        is_slow = has_failed or self._probes_are_costly
        now = time.monotonic()
        if is_slow and now < self._slowly_probed_at + self._slow_probe_seconds:
            return False
        return now >= self._probed_at + PROBE_SECONDS

    def admits(self, caller: Caller, slots: Slots, *, others_wait: bool) -> bool:
        if len(self._unanswered) >= max(slots.count // 4, _IN_AN_OUTAGE):
            self._notice_hang(slots)
        caller.is_probe = caller.is_suspect or self.is_down(caller.tenant)
        if not caller.is_probe:
            return True
        if caller.is_called and self.extra_probes:
            self.extra_probes -= 1
            return True
        may_probe = (
            (caller.is_called or not others_wait)
            and self._probes_under_way <= slots.count // 8
            and self.is_probe_due(has_failed=caller.has_failed)
        )
        if may_probe:
            if caller.has_failed or self._probes_are_costly:
                is_drift = self._violations >= _VIOLATIONS_IN_A_RUN
                slowest = _SLOWEST_CONTRACT_PROBE_SECONDS if is_drift else _SLOWEST_PROBE_SECONDS
                self._slow_probe_seconds = min(2 * self._slow_probe_seconds, slowest)
                self._slowly_probed_at = time.monotonic()
            self._probed_at = time.monotonic()
        return may_probe

    def _notice_hang(self, slots: Slots) -> None:
        """Its calls would fill every slot before the first of them timed out."""
        began, finished_then = next(iter(self._unanswered.values()))
        patience = max(4 * self._usual_seconds, _SOONEST_OVERDUE_SECONDS)
        others_move = slots.finished - finished_then >= len(self._unanswered)
        if others_move and time.monotonic() - began > patience:
            self.go_down("it has stopped answering", is_costly=True)

    def begin(self, caller: Caller, slots: Slots) -> int:
        self.attempts += 1
        self._unanswered[self.attempts] = (time.monotonic(), slots.finished)
        self._probes_under_way += caller.is_probe
        return self.attempts

    def end(self, caller: Caller, number: int) -> None:
        self._unanswered.pop(number, None)
        self._probes_under_way -= caller.is_probe

    def note_success(self, caller: Caller, number: int, seconds: float) -> None:
        self._latest_success = max(self._latest_success, number)
        self._usual_seconds = max(seconds, 0.99 * self._usual_seconds)
        self._unanswered.clear()
        if caller.is_suspect:
            # So the fault was the service's, and what failed with this call is not to blame.
            self._forgiven_until = self.attempts
        if caller.has_waited:
            self.passed[caller.is_probe] += 1
        if caller.is_probe or self.is_down(caller.tenant):
            self._slow_probe_seconds, self._probes_are_costly = PROBE_SECONDS, False
        self._verdicts += _VERDICTS_PER_SUCCESS
        self._refusals.pop(caller.tenant, None)
        self._failing.clear()
        if caller.tenant:
            self._failing_of.pop(caller.tenant, None)
            _set_latest(self._success_of, caller.tenant, number)
        self._violations, self.is_down_for_all = 0, False

    def note_waiting(self, caller: Caller, *, is_first: bool) -> None:
        if is_first and self._latest_success <= (caller.since or self.attempts):
            self._verdicts = 0
        caller.since = self.attempts if caller.since is None else caller.since
        caller.has_waited = True

    def note_refusal(self, caller: Caller, why: str, *, is_costly: bool) -> None:
        """The service says that it is down. That may be so for this tenant alone."""
        tenant, was_down = caller.tenant, self.is_down(caller.tenant)
        count = self._refusals.pop(tenant, (0, ""))[0]
        if not caller.has_failed and count < _IN_AN_OUTAGE:
            count = _IN_AN_OUTAGE if is_costly else count + 1
            self.note_failure(tenant, why, is_costly=is_costly)
        _set_latest(self._refusals, tenant, (count, why))
        self._probes_are_costly |= is_costly
        if not was_down:
            self._probed_at = max(self._probed_at, time.monotonic())

    def blames(self, caller: Caller, number: int) -> bool:
        """For a fault that could be either's: whether the service is known to take other calls."""
        if caller.since is None or caller.since < self._forgiven_until:
            caller.since = number
        # Others' successes say nothing about a service that fails for this tenant alone.
        is_apart = bool(caller.tenant) and self.refuses(caller.tenant)
        success = self._success_of.get(caller.tenant, 0) if is_apart else self._latest_success
        has_evidence = success > caller.since
        if has_evidence and not caller.is_at_fault and (self._verdicts or not caller.has_waited):
            self._verdicts -= caller.has_waited
            caller.is_at_fault = True
        if caller.is_at_fault and caller.has_waited:
            self.passed[caller.is_probe] += 1
        return caller.is_at_fault

    def note_fault(self, caller: Caller, call: object, why: str, *, is_costly: bool) -> None:
        """A timeout or a 500 for which the call is not to blame, as far as is known."""
        if tenant := caller.tenant:
            failing = self._failing_of.get(tenant, set())
            _set_latest(self._failing_of, tenant, failing)
            if len(failing) < _IN_AN_OUTAGE:
                failing.add(call)
            if len(failing) >= _IN_AN_OUTAGE:
                if not self.refuses(tenant):
                    self._verdicts = 0
                _set_latest(self._refusals, tenant, (_IN_AN_OUTAGE, why))
                self._probes_are_costly |= is_costly
        self.note_failure(tenant or call, why, is_costly=is_costly)

    def note_failure(self, who: object, why: str, *, is_costly: bool) -> None:
        if len(self._failing) < _IN_AN_OUTAGE:
            self._failing.add(who)
        if len(self._failing) >= _IN_AN_OUTAGE:
            self.go_down(why, is_costly=is_costly)

    def note_violation(self, why: str) -> None:
        self._violations += 1
        if self._violations >= _VIOLATIONS_IN_A_RUN:
            self.go_down(f"its replies keep breaking the contract: {why}", is_costly=True)

    def note_failed_canary(self) -> None:
        """It was a probe too."""
        self._probed_at = time.monotonic() + PROBE_SECONDS

    def go_down(self, why: str, *, is_costly: bool) -> None:
        if not self.is_down_for_all:
            self._probed_at = max(self._probed_at, time.monotonic())
            self._verdicts = 0  # Successes from before the outage are no evidence in it.
        self.is_down_for_all, self.reason, self._probes_are_costly = True, why, is_costly


def _set_latest(by_tenant: dict[str, T], tenant: str, value: T) -> None:
    by_tenant.pop(tenant, None)
    by_tenant[tenant] = value
    if len(by_tenant) > _MOST_TENANTS:
        del by_tenant[next(iter(by_tenant))]
