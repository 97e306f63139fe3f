import signal
from collections import Counter

import pytest

from stepline.agents.models import tokens
from tests.support.apps import example
from tests.support.orders import auditor, make_orders, paged, part_in, verdict_of
from tests.support.waiting import until


@pytest.mark.long
async def test_5000_orders_get_one_verdict_each_across_a_kill(stage, world):
    orders = make_orders(5000)
    world.routes["orders"] = paged(orders, 250)
    world.routes["model"] = lambda r: (
        world.held(auditor(r)) if len(world.at("model")) > 80 else auditor(r)
    )
    urls = {"ERP_URL": world.url, "MODEL_URL": f"{world.url}/model"}
    await stage.publish({"id": "e", "month": "2026-03"})
    worker = await stage.spawn(example("order_audit"), **urls)
    await until(lambda: len(world.at("model")) == 84)
    midway = await stage.client.diagnose((await stage.task("e"))["task_id"])
    batches = midway["lists"][0]["batches"]
    assert (batches["done"], batches["in_progress"], batches["pending"] > 0) == (79, 4, True)
    worker.signal(signal.SIGKILL)
    in_flight = {r["id"] for request in world.at("model")[80:] for r in part_in(request)["data"]}
    world.released.set()
    await stage.spawn(example("order_audit"), **urls)

    outcome = await stage.outcome()
    expected = [(order["id"], verdict_of(order)) for order in orders]
    assert [(v["id"], v["verdict"]) for v in outcome["verdicts"]] == expected
    (counts,) = outcome["records"]
    hops = ("at_source", "after_contract", "in_requests", "in_answer")
    assert [counts[hop] for hop in hops] == [5000] * 4
    parts = [p for p in map(part_in, world.at("model")) if p and p["list"] == "orders"]
    asked = Counter(record["id"] for part in parts for record in part["data"])
    assert {record_id for record_id, times in asked.items() if times > 1} == in_flight
    assert len(world.at("orders")) == 20
    assert max(tokens.most(r.json["messages"][-1]["content"]) for r in world.at("model")) < 3000
