from pathlib import Path

from stepline.testing import FakeTool, simulate

APP = Path(__file__).parent / "app.yaml"
TICKET = {"id": "message-1", "ticket": "T-1", "order": "A-100"}


def test_a_crash_after_the_reply_does_not_send_it_again():
    reply = FakeTool(True)
    result = simulate(APP, TICKET, tools={"reply": reply}, crash_after=2)
    assert (result.status, result.crashes) == ("completed", 1)
    assert reply.calls == [{"ticket": "T-1", "text": "Order A-100 is shipped."}]
