from pathlib import Path

from stepline.testing import FakeTool, simulate

APP = Path(__file__).parent / "app.yaml"


def watch(price, alert, **options):
    tick = {"id": "tick-1", "symbol": "ACME", "price": price}
    memory = {"price": 100.0}
    return simulate(APP, tick, key="ACME", memory=memory, tools={"alert": alert}, **options)


def test_a_small_move_is_skipped():
    alert = FakeTool(True)
    assert watch(100.5, alert).status == "skipped"
    assert alert.calls == []


def test_a_large_move_alerts_once_despite_a_crash():
    alert = FakeTool(True)
    result = watch(103.0, alert, crash_after=1)
    assert (result.status, result.crashes, result.memory) == ("completed", 1, {"price": 103.0})
    assert alert.calls == [{"text": "ACME moved +3.0% to 103.0."}]
