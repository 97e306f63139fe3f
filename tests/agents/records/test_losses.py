"""Each way to lose records is caught, and `tasks diagnose` names its hop."""

import json
import re

import pytest

from stepline.agents.models import openai_chat
from tests.support.apps import model_app, read_tool
from tests.support.orders import RECORDS, make_orders, paged
from tests.support.world import calls, says, status

ORDERS = make_orders(50, note="The parcel was left with a neighbour on the same street. " * 3)


def reader(text_of):
    """A model that counts, and cites, only the part of the request that reaches it."""

    def answer(request):
        text = text_of(request)
        used = {"prompt_tokens": 200 + len(text) // 4, "completion_tokens": 9}
        if request.round == 1:
            return calls(("orders", {})) | {"usage": used}
        return says(" ".join(re.findall(r"o-\d+", text)[:20]), **used)

    return answer


def whole(request):
    return "".join(message.get("content") or "" for message in request.json["messages"])


async def diagnose(stage, world, source=None, model=None, records=None, **agent):
    world.routes |= {"orders": source or paged(ORDERS), "model": model or reader(whole)}
    tools = {"orders": read_tool(world, "orders", records=RECORDS | (records or {}))}
    event = {"id": "e", "orders": [order["id"] for order in ORDERS]}
    await stage.publish(event, headers=[("stepline-user", b"intern")])
    await stage.run(model_app(world, tools, event_id="/id", **agent))
    outcome = await stage.outcome()
    return outcome, await stage.client.diagnose(outcome["task_id"])


async def test_a_healthy_run_tells_received_from_used(stage, world):
    model = reader(lambda request: request.json["messages"][-1]["content"] + whole(request))
    outcome, report = await diagnose(stage, world, model=model, capture=True)
    (orders,) = report["lists"]
    assert (outcome["status"], report["lost"], orders["never_received"]) == ("completed", None, [])
    assert (orders["in_requests"], len(orders["received_but_not_used"])) == (50, 30)
    assert orders["capture"] == {"replies": 3, "in_replies": 50, "in_requests": 50, "missing": []}
    assert "No record was lost." in (await stage.cli("tasks", "diagnose", "e"))[1]


async def test_a_paging_bug(stage, world):
    outcome, report = await diagnose(stage, world, lambda r: paged(ORDERS)(r) | {"next": None})
    assert outcome["status"] == "insufficient_information"
    assert [report["lost"][n] for n in ("hop", "at_source", "expected")] == ["source", 20, 50]


async def test_an_account_that_is_shown_fewer_rows(stage, world):
    _, report = await diagnose(stage, world, paged(ORDERS[:48]), None, {"expected": "event.orders"})
    lost = report["lost"]
    assert (lost["hop"], lost["ids"]) == ("source", ["o-48", "o-49"])
    assert lost["identity"]["user"] == "intern"
    assert "Lost at the hop `source`" in (await stage.cli("tasks", "diagnose", "e"))[1]


@pytest.mark.parametrize(
    ("trim", "first_lost"),
    [
        (lambda records: records[:20], "o-20"),
        (lambda records: [*records[:-1], records[-1] | {"note": "The..."}], "o-49"),
    ],
    ids=["records", "content"],
)
async def test_a_framework_that_trims_the_context(stage, world, monkeypatch, trim, first_lost):
    build = openai_chat.request

    def trimming(*arguments):
        body = build(*arguments)
        if (last := body["messages"][-1])["role"] == "tool":
            document = json.loads(last["content"])
            last["content"] = json.dumps(document | {"data": trim(document["data"])})
        return body

    monkeypatch.setattr(openai_chat, "request", trimming)
    outcome, report = await diagnose(stage, world)
    assert (outcome["cause"], len(world.at("model"))) == ("records_dropped", 1)
    assert (report["lost"]["hop"], report["lost"]["ids"][0]) == ("request", first_lost)
    assert len(report["lists"][0]["never_received"]) == 50


async def test_a_gateway_that_cuts_the_body_at_8_kb(stage, world):
    def behind_a_gateway(request):
        try:
            json.loads(request.body[:8192])
        except ValueError as error:
            return status(400, {"error": {"message": str(error)}})
        return reader(whole)(request)

    outcome, report = await diagnose(stage, world, model=behind_a_gateway)
    assert (outcome["cause"], report["lost"]["hop"]) == ("truncated_at_gateway", "gateway")
    assert report["requests"][-1]["bytes"] > 8192


@pytest.mark.parametrize(
    "kept",
    [lambda request: whole(request)[:4096], lambda request: request.json["messages"][0]["content"]],
    ids=["text is shortened", "old messages are dropped"],
)
async def test_a_server_that_reads_less_and_answers_200(stage, world, kept):
    outcome, report = await diagnose(stage, world, model=reader(kept))
    assert (outcome["cause"], outcome["output"]) == ("truncated_at_server", None)
    assert report["lost"]["hop"] == "server"


async def test_a_nul_character_is_escaped_and_counted(stage, world):
    orders = [*ORDERS[:19], ORDERS[19] | {"note": "a\x00b"}, *ORDERS[20:]]
    ends_at_nul = reader(lambda request: whole(request).partition("\x00")[0])
    outcome, report = await diagnose(stage, world, paged(orders), ends_at_nul)
    assert outcome["status"] == "completed"
    assert world.at("model")[-1].results[0]["data"] == orders
    assert report["lists"][0]["with_control_characters"] == ["o-19"]


async def test_a_list_in_an_event_is_counted_too(stage, world):
    world.script(says("o-1"))
    await stage.publish({"id": 1, "items": ORDERS, "total": 50}, {"id": 2, "items": [], "total": 1})
    records = {"items": "/items", "id": "/id", "total": "/total"}
    await stage.run(model_app(world, event_id="/id", records=records))
    outcomes = await stage.outcomes(2)
    assert [outcomes["1"]["records"][0][hop] for hop in ("in_requests", "in_answer")] == [50, 1]
    assert outcomes["2"]["status"] == "insufficient_information"
