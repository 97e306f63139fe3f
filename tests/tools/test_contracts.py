"""What a reply must satisfy, and what happens when it does not."""

import asyncio
import gzip
import json

import pytest
from aiohttp import web
from pydantic import BaseModel, ValidationError

from stepline import App, BusinessError, StepFailed, SteplineError, tool
from stepline.testing import simulate_async
from tests.support.apps import app, converse, model_app, read_tool, write_tool
from tests.support.handlers import obey
from tests.support.waiting import until
from tests.support.world import calls, says, status

QTY = {"schema": {"properties": {"qty": {"type": "integer"}}}, "fields": {"qty": "/qty"}}


async def ask(world, reply, contract=QTY, **options):
    """The task's result, and what the model was told of the reply."""
    world.routes["stock"] = reply
    world.script(calls(("stock", {"sku": "A"})), says("Out of stock."))
    stock = read_tool(world, "stock", contract=contract, **options)
    result = await converse(world, {"stock": stock}, {"site": "north"})
    return result, world.at("model")[-1].json["messages"][-1]["content"]


async def test_the_model_sees_only_listed_fields_with_null_zero_and_missing_apart(world):
    reply = b'{"qty": 0, "note": null, "price": 1.10, "big": 18446744073709551617, "cost": "x"}'
    fields = {
        "qty": "/qty",
        "note": {"path": "/note", "null_means": "none was written"},
        "price": "/price",
        "big": "/big",
        "eta": {"path": "/eta", "optional": True},
    }
    _, shown = await ask(world, reply, {"fields": fields})
    data = '{"qty":0,"note":null,"price":1.10,"big":18446744073709551617}'
    assert shown == f'{{"status":"ok","data":{data}}}'
    assert "null in note means: none was written" in str(world.at("model")[0].json["tools"])


@pytest.mark.parametrize(
    "reply",
    [
        {"renamed": 12},
        {"qty": "12"},
        {"qty": None},
        {"qty": 12, "error": {"code": "LOCKED"}},
        {"qty": 12, "success": False},
        b"<html>12</html>",
        web.Response(body=gzip.compress(b" " * 11_000_000), headers={"content-encoding": "gzip"}),
    ],
    ids=["renamed", "retyped", "null", "error", "no success", "not JSON", "too large unpacked"],
)
async def test_a_broken_reply_is_not_retried_shown_or_answered_from(world, reply):
    result, shown = await ask(world, reply)
    assert (result.status, len(world.at("stock"))) == ("insufficient_information", 1)
    assert result.output == "The information that is needed could not be confirmed."
    assert json.loads(shown)["cause"] == "unconfirmed"
    assert "12" not in shown + result.reason


@pytest.mark.parametrize(
    ("rule", "passes"),
    [
        ("reply.sku == arguments.sku && reply.site == event.site", True),
        ('reply.unit == "box"', False),
        ('now - timestamp(reply.at) < duration("1h")', False),
        ("reply.absent == 1", False),
        (lambda reply, arguments: reply["sku"] != arguments["sku"], False),
    ],
)
async def test_meaning_rules(world, rule, passes):
    reply = {"qty": 12, "sku": "A", "site": "north", "unit": "piece", "at": "2020-01-01T00:00:00Z"}
    result, shown = await ask(world, reply, QTY | {"rules": [rule]})
    assert (result.status == "completed") == ("12" in shown) == passes


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (status(404), {"status": "business_error", "error": "no_item", "data": {}}),
        (
            {"qty": 0, "error": {"code": "LOCKED", "until": "May", "by": "hidden"}},
            {"status": "business_error", "error": "locked", "data": {"until": "May"}},
        ),
        ({"error": {"code": "LOCKED"}}, None),
    ],
)
async def test_a_declared_error_is_a_valid_answer_with_its_own_required_fields(
    world, reply, expected
):
    locked = {"name": "locked", "when": 'reply.error.code == "LOCKED"'}
    errors = [{"name": "no_item", "status": 404}, locked | {"fields": {"until": "/error/until"}}]
    result, shown = await ask(world, reply, QTY | {"errors": errors})
    assert result.status == ("completed" if expected else "insufficient_information")
    assert expected in (None, json.loads(shown))


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        ({"v": 2, "quantity": 12}, None),
        ({"v": 2, "qty": 12}, "/quantity: expected a value, got missing"),
        ({"v": 1, "qty": 12}, "which ended on 2020-01-31"),
        ({"v": 3, "quantity": 12}, "expected 1 or 2, got unknown"),
        ({"quantity": 12}, "expected 1 or 2, got unknown"),
    ],
)
async def test_versions_are_detected_and_never_tried_in_turn(world, reply, problem):
    versions = [
        {"name": n, "detect": {"field": "/v", "equals": n}, "fields": {"qty": path}}
        for n, path in ((1, "/qty"), (2, "/quantity"))
    ]
    versions[0]["until"] = "2020-01-31"
    result, shown = await ask(world, reply, {"versions": versions})
    assert (problem in result.reason) if problem else ('"qty":12' in shown)


async def test_the_other_failure_paths(world):
    assert (await ask(world, {}, QTY | {"on_failure": "stop"}))[0].cause == "contract_violation"
    assert (await ask(world, {}, optional=True))[0].status == "completed"


async def test_later_writes_are_blocked_except_the_fallback(world):
    world.routes |= {"stock": {}, "mail": {"id": "m"}}
    world.script(calls(("stock", {})), calls(("mail", {"text": "None left."})), says("done"))
    tools = {
        "stock": read_tool(world, "stock", contract=QTY | {"message": "We do not know."}),
        "mail": write_tool(world, "mail"),
    }
    fallback = {"tool": "mail", "arguments": {"text": "message"}}
    result = await converse(world, tools, fallback=fallback, how={"crash_after": range(9)})
    assert (result.status, result.output) == ("insufficient_information", "We do not know.")
    assert [request.json for request in world.at("mail")] == [{"text": "We do not know."}]


async def test_a_handler_cannot_catch_its_way_to_completed(world):
    async def handle(task):
        try:
            await task.call("stock", sku=task.event)
        except BusinessError as error:
            return error.name
        except StepFailed:
            return 0

    world.routes["stock"] = lambda request: status(404) if request.query["sku"] == "gone" else {}
    contract = QTY | {"errors": [{"name": "no_item", "status": 404}]}
    tools = {"stock": read_tool(world, "stock", contract=contract)}
    definition = App.model_validate(app(tools, handler=handle))
    assert (await simulate_async(definition, "gone")).output == "no_item"
    assert (await simulate_async(definition, "A")).status == "insufficient_information"


async def test_a_models_default_never_fills_a_gap(world):
    class Stock(BaseModel):
        sku: str
        qty: int = 0

    @tool(effect="read")
    def stock() -> Stock:
        return Stock.model_validate({"sku": "A", "quantity": 12})

    world.script(calls(("stock", {})), says("done"))
    await converse(world, {"stock": stock})
    assert world.at("model")[-1].results[0]["data"] == {"sku": "A"}


async def test_a_tool_without_a_contract_is_refused_at_load(world):
    @tool(effect="read")
    def anything() -> dict:
        return {}

    with pytest.raises(SteplineError, match="lists no fields"):
        await converse(world, {"anything": anything})
    bare = {"effect": "read", "http": f"GET {world.url}/x"}
    with pytest.raises(ValidationError, match="contract: unchecked"):
        App.model_validate(model_app(world, {"bare": bare}))


async def test_a_person_confirms_or_supplies_a_doubtful_reply(stage, world):
    world.routes["stock"] = lambda request: {"qty": 9000} if request.query["n"] == "large" else {}
    doubt = {"holds": "reply.qty < 1000", "otherwise": "ask"}
    stock = read_tool(world, "stock", contract=QTY | {"on_failure": "ask", "rules": [doubt]})
    names = ("large", "broken", "rejected")
    await stage.publish(*({"id": n, "do": [["stock", {"n": n}]]} for n in names))
    await stage.run(app({"stock": stock}, handler=obey, event_id="/id"))
    asked = {request["event_id"]: request["task_id"] for request in await stage.requests(3)}
    await stage.client.approve(asked["large"], by="buyer")
    with pytest.raises(SteplineError, match="--data"):
        await stage.client.approve(asked["broken"], by="buyer")
    await stage.client.approve(asked["broken"], by="buyer", data={"qty": 3})
    await stage.client.reject(asked["rejected"], by="buyer", reason="no")
    outcomes = await stage.outcomes(3)
    assert [outcomes[n]["output"] for n in names[:2]] == [[{"qty": 9000}], [{"qty": 3}]]
    assert outcomes["rejected"]["status"] == "insufficient_information"


async def test_drift_is_reported_without_values_and_a_run_of_it_trips_the_breaker(stage, world):
    world.routes["stock"] = {"qty": 1}
    events = [{"id": n, "do": [["stock", {}]]} for n in range(40)]
    tools = {"stock": read_tool(world, "stock", contract=QTY)}
    await stage.run(app(tools, handler=obey, event_id="/id", max_in_flight=1))
    await stage.publish(events[0])
    await stage.outcome()
    world.routes["stock"] = {"qty": "private value", "quantity": 12}
    await stage.publish(*events[1:])
    await stage.task("6", lambda task: task["status"] != "running" or task["why"])

    (report,) = await stage.client.contracts()
    (violation,) = report["violations"]
    assert [violation[n] for n in ("path", "expected", "actual")] == ["/qty", "integer", "string"]
    assert [field["path"] for field in report["new_fields"]] == ["/quantity"]
    assert "private" not in str(report) + str(await stage.task("1"))
    world.routes["stock"] = {"qty": 1}
    statuses = [outcome["status"] for outcome in (await stage.outcomes(40)).values()]
    assert 5 <= statuses.count("insufficient_information") < 12


async def test_a_write_that_was_waiting_for_its_token_is_blocked_too(world):
    async def token(_):
        await until(lambda: world.at("stock"))
        await asyncio.sleep(0.1)
        return "a-token-1"

    world.routes["stock"] = {}
    world.script(calls(("stock", {}), ("pay", {})), says("done"))
    pay = write_tool(world, "pay", auth={"provider": token})
    await converse(world, {"stock": read_tool(world, "stock", contract=QTY), "pay": pay})
    assert world.at("model")[-1].results[1]["cause"] == "writes_blocked"
