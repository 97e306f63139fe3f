import pytest

from stepline import App
from stepline.schemas.errors import RefusedByServer, Unavailable
from stepline.schemas.support import clock
from stepline.testing import simulate_async
from stepline.tools.downstream.statuses import check_status
from tests.support.apps import app, write_tool
from tests.support.world import DROP


async def refund(world, execution=None, **keys):
    tools = {"refund": write_tool(world, "refund", idempotent=True, **keys)}
    definition = app(tools, execution, handler="tests.support.handlers:obey")
    event = {"id": 1, "do": [["refund", {"order": 7}]]}
    return await simulate_async(App.model_validate(definition), event)


@pytest.mark.parametrize(
    ("keys", "key_in"),
    [
        ({}, lambda request: request.headers.get("Idempotency-Key")),
        ({}, lambda request: request.headers.get("X-Idempotency-Key")),
        ({"idempotency_header": "Request-Id"}, lambda request: request.headers.get("Request-Id")),
        ({"idempotency_parameter": "ref"}, lambda request: request.json.get("ref")),
        ({"idempotency_parameter": "/meta/ref"}, lambda request: request.json["meta"]["ref"]),
        (
            {"idempotency_parameter": "ref", "query": {"requestid": "{ref}"}},
            lambda request: request.query.get("requestid"),
        ),
    ],
)
async def test_a_server_that_reads_one_place_applies_a_write_once_through_a_lost_reply(
    world, keys, key_in
):
    applied = []

    def server(request):
        if key_in(request) is None or key_in(request) not in applied:
            applied.append(key_in(request))
        return DROP if len(world.received) == 1 else {"id": "r"}

    world.routes["refund"] = server
    result = await refund(world, **keys)
    assert (result.status, len(world.received), len(applied)) == ("completed", 2, 1)


async def test_a_header_that_the_app_names_or_the_tool_fills_is_left_as_it_is(world):
    world.routes["refund"] = {"id": "r"}
    await refund(world, {"idempotency_header": "Own-Key"})
    await refund(world, headers={"idempotency-key": "order-{n}"}, bind={"n": "7"})
    named, filled = (request.headers for request in world.received)
    assert [name.lower() for name in named if "key" in name.lower()] == ["own-key"]
    assert filled.getall("Idempotency-Key") == ["order-7"]


def test_a_403_that_limits_the_rate_is_an_outage():
    reset = str(clock.now_ms() // 1000 + 90)
    for headers in (
        {"retry-after": "90"},
        {"x-ratelimit-remaining": "0", "x-ratelimit-reset": reset},
    ):
        with pytest.raises(Unavailable) as raised:
            check_status(403, headers)
        assert 60 < raised.value.retry_after <= 90
    with pytest.raises(RefusedByServer):
        check_status(403, {"x-ratelimit-remaining": "4999", "x-ratelimit-reset": reset})
