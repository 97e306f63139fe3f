from stepline.state.runs import Slots
from stepline.tools.downstream import health as module
from stepline.tools.downstream.health import Caller, Health


def attempt(health, caller):
    number = health.begin(caller, Slots(100))
    health.end(caller, number)
    return number


def succeed(health, tenant=""):
    caller = Caller(tenant)
    health.note_success(caller, attempt(health, caller), 0.01)


def test_one_lucky_reply_fails_twenty_however_many_successes_came_before_the_outage():
    health, callers = Health(), [Caller("") for _ in range(100)]
    for _ in range(200):
        succeed(health)
    for name, caller in enumerate(callers):
        assert not health.blames(caller, attempt(health, caller))
        health.note_fault(caller, name, "HTTP 500", is_costly=False)
        health.note_waiting(caller, is_first=False)
    succeed(health)
    assert sum(health.blames(caller, attempt(health, caller)) for caller in callers) == 20


def test_one_tenants_quick_probes_leave_room_for_a_call_that_has_failed(monkeypatch):
    health, now = Health(), [1000.0]
    monkeypatch.setattr(module.time, "monotonic", lambda: now[0])
    for _ in range(3):
        health.note_refusal(Caller("down"), "HTTP 503", is_costly=False)
    admitted = []
    for _ in range(40):
        now[0] += 0.6
        suspect = Caller("up", has_failed=True, is_suspect=True)
        admitted.append(health.admits(suspect, Slots(100), others_wait=False))
        health.admits(Caller("down"), Slots(100), others_wait=False)
    assert sum(admitted[20:]) >= 2
