import pytest

from tests.support.apps import converse, read_tool
from tests.support.orders import RECORDS, make_orders, paged
from tests.support.world import calls, in_turn, says, status

ORDERS = make_orders(50)


def by_number(request):
    start = 20 * (int(request.query["page"]) - 1)
    return {"items": ORDERS[start : start + 20]}


def by_offset(request):
    return {"items": ORDERS[int(request.query["from"]) :][:20]}


def by_link(request):
    start = int(request.query.get("from", 0))
    link = {"link": f'</orders?from={start + 20}>; rel="next"'} if start < 40 else {}
    return status(200, {"items": ORDERS[start : start + 20]}, x_total="50", **link)


async def read(world, source, records, **how):
    world.routes["orders"] = source
    world.script(calls(("orders", {})), says("done"))
    tools = {
        "orders": read_tool(world, "orders", records={"items": "/items", "id": "/id"} | records)
    }
    return await converse(world, tools, max_tool_calls=1, how=how)


@pytest.mark.parametrize(
    ("source", "records", "pages"),
    [
        (paged(ORDERS), RECORDS, 3),
        (by_number, {"next": {"style": "page", "parameter": "page"}}, 4),
        (by_offset, {"next": {"style": "offset", "parameter": "from"}}, 4),
        (by_link, {"next": {"style": "link"}, "total_header": "X-Total"}, 3),
    ],
)
async def test_every_page_is_read_once_though_each_step_crashes(world, source, records, pages):
    result = await read(world, source, records, crash_after=range(20))
    assert world.at("model")[-1].results[0]["data"] == ORDERS
    assert (result.status, len(world.at("orders"))) == ("completed", pages)


@pytest.mark.parametrize(
    ("second_page", "problem"),
    [
        ({"items": [], "total": 3}, "1 of 3 records"),
        ({"items": [{"id": 1}], "total": 3}, "a repeated page"),
        ({"items": [{"id": 2}, {"id": "1"}], "total": 3}, "a duplicate ID"),
        ({"items": [{"id": 2}], "total": 3, "next": "b"}, "a repeated cursor"),
        ({"items": [{"id": 2}], "total": 2}, "a total that changes"),
    ],
)
async def test_a_source_that_does_not_add_up_is_unconfirmed(world, second_page, problem):
    first_page = {"items": [{"id": 1}], "total": 3, "next": "b"}
    result = await read(world, in_turn(first_page, second_page), RECORDS)
    assert (result.status, problem in result.reason) == ("insufficient_information", True)
    assert "data" not in world.at("model")[-1].results[0]


async def test_a_search_takes_its_limit_and_says_that_more_exist(world):
    await read(world, paged(ORDERS), RECORDS | {"limit": 25})
    (found,) = world.at("model")[-1].results
    assert (found["data"], found["more_exist"], len(world.at("orders"))) == (ORDERS[:25], True, 2)


async def test_an_error_in_a_page_is_not_taken_for_a_records_field(world):
    first = {"items": [{"id": 1, "error": "none"}], "next": "b"}
    world.routes["orders"] = in_turn(first, {"items": [], "error": "backend timeout"})
    world.script(calls(("orders", {})), says("done"))
    contract = {"fields": {"id": "/id", "error": "/error"}}
    tool = read_tool(world, "orders", records=RECORDS | {"total": None}, contract=contract)
    assert (await converse(world, {"orders": tool})).status == "insufficient_information"
