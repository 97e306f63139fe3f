"""Lists that do not fit the window."""

import json

import pytest

from tests.support.apps import converse, model_app, read_tool
from tests.support.orders import RECORDS, auditor, make_orders, paged, part_in, verdict_of
from tests.support.stage import run_cli
from tests.support.world import calls, in_turn, says, status

LONG = "The parcel was left with a neighbour. " * 8
VERDICT = {"enum": ["fine", "overpaid", "underpaid"]}


async def audit(world, orders, model=auditor, window=4000, records=None, **agent):
    world.routes |= {"orders": paged(orders), "model": model}
    tools = {"orders": read_tool(world, "orders", records=RECORDS | (records or {}))}
    return await converse(world, tools, model={"context_tokens": window}, **agent)


def ids_in_batches(world):
    parts = [p for p in map(part_in, world.at("model")) if p and p["list"] == "orders"]
    return sorted(record["id"] for part in parts for record in part["data"])


async def test_records_are_slimmed_first_and_a_generated_tool_gives_the_rest(world):
    orders = make_orders(50, note=LONG)
    model = in_turn(calls(("orders", {})), calls(("orders_details", {"id": "o-7"})), says("done"))
    result = await audit(world, orders, model, records={"key_fields": ["id", "paid"]})
    slim, details = world.at("model")[-1].results
    assert slim["data"] == [{"id": order["id"], "paid": order["paid"]} for order in orders]
    assert (details["data"], result.records[0]["shown_as"]) == (orders[7], "slim")


@pytest.mark.parametrize("note", [LONG, "包裹放在了邻居家里。" * 8], ids=["English", "Chinese"])
async def test_batches_hold_each_record_once_though_each_step_crashes(world, note):
    orders = make_orders(50, note=note)
    result = await audit(world, orders, max_tool_calls=1, how={"crash_after": range(5)})
    assert (result.status, result.records[0]["in_requests"]) == ("completed", 50)
    assert set(ids_in_batches(world)) == {order["id"] for order in orders}


async def test_notes_that_do_not_fit_are_summarised_in_levels(world):
    def wordy(request):
        return auditor(request) if "tools" in request.json else says("A late parcel. " * 40)

    result = await audit(world, make_orders(400, note=LONG), wordy)
    assert result.status == "completed"
    assert "notes on orders" in {p["list"] for p in map(part_in, world.at("model")) if p}
    assert len(ids_in_batches(world)) == 400


async def test_missing_verdicts_are_asked_for_again_and_invented_ones_rejected(world):
    def careless(request):
        if "response_format" not in request.json:
            return auditor(request)
        records = part_in(request)["data"]
        given = [{"id": r["id"], "verdict": verdict_of(r)} for r in records[:7]]
        given += [{"id": "invented", "verdict": "fine"}]
        given += [{"id": r["id"], "verdict": "unheard of"} for r in records[7:9]]
        return says(json.dumps({"verdicts": given, "notes": ""}))

    orders = make_orders(30)
    result = await audit(world, orders, careless, verdict_schema=VERDICT)
    expected = [(order["id"], verdict_of(order)) for order in orders]
    assert [(v["id"], v["verdict"]) for v in result.verdicts] == expected


async def test_a_model_that_gives_no_verdicts_fails_the_task(world):
    def silent(request):
        return auditor(request) if "tools" in request.json else says("{}")

    result = await audit(world, make_orders(3), silent, verdict_schema=VERDICT)
    assert (result.cause, "o-0, o-1, o-2" in result.reason) == ("records_unanswered", True)


async def test_the_providers_overflow_leads_to_smaller_batches(world):
    overflow = status(400, {"error": {"code": "context_length_exceeded"}})
    result = await audit(
        world,
        make_orders(50, note=LONG),
        lambda request: overflow if len(request.body) > 5000 else auditor(request),
        window=None,
    )
    assert (result.status, result.records[0]["in_requests"]) == ("completed", 50)


async def test_one_record_that_cannot_fit_is_named(world):
    result = await audit(world, make_orders(2, note=LONG * 60))
    assert (result.cause, "Record o-0" in result.reason) == ("context_overflow", True)


@pytest.mark.parametrize(
    ("read", "finding"),
    [
        (lambda text: len(text.split()), None),
        (lambda text: len(text[:8192].split()), "a gateway caps the body"),
        (lambda text: min(len(text.split()), 2048), "reads about 2048 tokens"),
    ],
)
async def test_the_drill_counts_each_hop_and_probes_for_a_cap(world, tmp_path, read, finding):
    def model(request):
        text = request.json["messages"][-1]["content"]
        return says("OK", prompt_tokens=read(text)) if "Answer OK" in text else says("Noted.")

    world.routes["model"] = model
    tools = {"orders": read_tool(world, "orders", records=RECORDS)}
    (tmp_path / "app.json").write_text(json.dumps(model_app(world, tools)))
    code, output, _ = await run_cli("drill", "app.json", cwd=tmp_path)
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert {"at the source 100", "shown as batches, then notes", "in requests 100"} <= set(lines)
    assert (code, (finding or "Nothing was cut in silence") in output) == (bool(finding), True)
    assert not world.at("orders")
