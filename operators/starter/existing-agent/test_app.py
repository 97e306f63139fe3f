from app import app

from stepline.testing import FakeTool, simulate

TICKET = {"id": "message-1", "ticket": "T-1", "text": "Order A-100 arrived broken."}


def test_a_refund_waits_for_a_person():
    refund = FakeTool("refunded")
    assert simulate(app, TICKET, tools={"refund": refund}).status == "waiting"
    assert refund.calls == []


def test_a_crash_after_the_refund_does_not_send_it_again():
    refund = FakeTool("refunded")
    # The steps are a turn, the lookup, a turn, the approval and the refund.
    result = simulate(app, TICKET, tools={"refund": refund}, approve=True, crash_after=5)
    assert (result.status, result.crashes) == ("completed", 1)
    assert refund.calls == [{"order": "A-100", "amount": 30}]
