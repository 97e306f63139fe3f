import asyncio
import json

import pytest
from standardwebhooks import Webhook

from stepline import SteplineError
from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.handlers import obey
from tests.support.waiting import until
from tests.support.world import calls, in_turn, says, status

SECRET = "whsec_c3RlcGxpbmUtdGVzdC1zZWNyZXQtMDAx"
REFUND = {
    "type": "object",
    "required": ["order", "amount"],
    "properties": {"order": {"type": "string"}, "amount": {"type": "number", "maximum": 500}},
}


def refund_agent(world, **options):
    world.routes["refund"] = {"id": "r1"}
    world.script(calls(("refund", {"order": "A", "amount": 120})), says("done"))
    tool = write_tool(world, "refund", parameters=REFUND)
    del tool["approval"]
    return model_app(world, {"refund": tool | options}, event_id="/id")


async def test_a_write_waits_by_default_and_its_request_shows_what_is_queued_behind(stage, world):
    await stage.publish({"id": 1, "text": "Refund me"}, {"id": 2, "text": "Cancel that"}, key="t")
    await stage.run(refund_agent(world))
    await stage.lag_is_zero()
    (published,) = await stage.messages("approvals", 1)
    assert (published["tool"], published["arguments"]["amount"]) == ("refund", 120)
    assert published["event"]["text"] == "Refund me"
    assert [json.loads(m["record"]["value"])["id"] for m in await stage.messages("parked")] == [
        1,
        2,
    ]
    _, listing, _ = await stage.cli("approvals", "list")
    assert all(text in listing for text in ("Refund me", "Cancel that", '"amount":120'))
    assert published["task_id"] in (await stage.task("2", status="queued"))["why"]
    assert not world.at("refund")

    code, output, _ = await stage.cli("approvals", "approve", published["task_id"], "--by", "lead")
    assert (code, output) == (0, 'Approved: refund({"order":"A","amount":120})\n')
    journal = (await stage.task("1", status="completed"))["journal"]
    (decision,) = (entry["value"] for entry in journal if entry["kind"] == "answer")
    assert decision["by"] == "lead"
    assert decision["at"] > published["asked_at"]
    assert len(world.at("refund")) == 1


async def test_an_edit_is_checked_sent_and_shown_to_the_model(stage, world):
    await stage.publish({"id": 1})
    await stage.run(refund_agent(world))
    (request,) = await stage.requests()
    for bad in ({"amount": 9999}, {"amuont": 20}):
        with pytest.raises(SteplineError, match="edited arguments"):
            await stage.client.approve(request["task_id"], by="lead", arguments=bad)
    await stage.client.approve(request["task_id"], by="lead", arguments={"amount": 20})
    await stage.outcome()
    assert [r.json for r in world.at("refund")] == [{"order": "A", "amount": 20}]
    assert world.at("model")[-1].results[0]["arguments"]["amount"] == 20


async def test_a_rejection_reaches_the_model_with_its_reason(stage, world):
    await stage.publish({"id": 1})
    await stage.run(refund_agent(world, approval={"group": "finance"}))
    (request,) = await stage.requests()
    command = ["approvals", "reject", request["task_id"], "--reason", "Already paid back"]
    code, _, error = await stage.cli(*command)
    assert (code, "'finance' may decide" in error) == (1, True)
    assert (await stage.cli(*command, "--group", "finance"))[0] == 0
    await stage.outcome()
    assert "Already paid back" in world.at("model")[-1].results[0]["message"]
    assert not world.at("refund")


async def test_a_request_expires(stage, world):
    await stage.publish({"id": 1})
    await stage.run(refund_agent(world, approval={"expires_seconds": 0.3}))
    await stage.outcome()
    assert world.at("model")[-1].results[0]["cause"] == "expired"
    assert not world.at("refund")


async def test_two_people_deciding_at_once_yield_one_decision(stage, world):
    await stage.publish(*({"id": n} for n in range(10)))
    await stage.run(refund_agent(world))
    approved = 0
    for number, request in enumerate(await stage.requests(10)):
        deciders = [
            stage.client.approve(request["task_id"], by="one"),
            stage.client.reject(request["task_id"], by="two", reason="no"),
        ]
        results = await asyncio.gather(
            *deciders[:: 1 if number % 2 else -1], return_exceptions=True
        )
        (winner,) = (result for result in results if not isinstance(result, SteplineError))
        approved += winner["approved"]
    await stage.outcomes(10)
    assert len(world.at("refund")) == approved


async def test_calls_that_share_an_id_are_approved_one_by_one(stage, world):
    definition = refund_agent(world)
    both = [("refund", {"order": order, "amount": 1}) for order in "AB"]
    world.script(calls(*both, call_id="same"), says("done"))
    await stage.publish({"id": 1})
    await stage.run(definition)
    requests = {r["arguments"]["order"]: r for r in await stage.requests(2)}
    task_id = requests["A"]["task_id"]
    await stage.client.approve(task_id, by="lead", request=requests["B"]["id"])
    await until(lambda: world.at("refund"))
    # Someone who read only B's request must not approve A's by accident.
    with pytest.raises(SteplineError, match="several requests"):
        await stage.client.approve(task_id, by="late")
    await stage.client.reject(task_id, by="lead", reason="no", request=requests["A"]["id"])
    await stage.outcome()
    assert [request.json["order"] for request in world.at("refund")] == ["B"]
    assert len(await stage.records("approvals")) == 2


async def test_a_rule_can_compare_with_an_earlier_result_and_asks_if_it_fails(stage, world):
    rule = "results.order.id == arguments.order && arguments.amount <= results.order.total"
    world.routes |= {"order": {"id": "A", "total": 80.10}, "refund": {"id": "r"}}
    tools = {
        "order": read_tool(world, "order"),
        "refund": write_tool(world, "refund", approval={"unless": rule}),
    }
    await stage.publish(
        {"id": "within", "do": [["order", {}], ["refund", {"order": "A", "amount": 80}]]},
        {"id": "above", "do": [["order", {}], ["refund", {"order": "A", "amount": 80.11}]]},
        {"id": "not looked up", "do": [["refund", {"order": "A", "amount": 1}]]},
    )
    await stage.run(app(tools, handler=obey, event_id="/id"))
    reasons = {request["event_id"]: request["reason"] for request in await stage.requests(2)}
    assert "outside the rule" in reasons["above"]
    assert "'order' is missing" in reasons["not looked up"]
    assert list(await stage.outcomes(1)) == ["within"]


async def test_the_webhook_is_signed_and_tried_until_it_answers(stage, world):
    world.routes["hook"] = in_turn(status(500), {})
    webhook = {"approval_webhook": {"url": f"{world.url}/hook", "secret": SECRET}}
    await stage.publish({"id": 1})
    await stage.run(refund_agent(world) | webhook)
    await stage.task("1", lambda task: any(e["path"].endswith("posted") for e in task["journal"]))
    first, second = world.at("hook")
    assert Webhook(SECRET).verify(second.body, dict(second.headers))["tool"] == "refund"
    assert first.headers["webhook-id"] == second.headers["webhook-id"]
    assert len(await stage.records("approvals")) == 1
