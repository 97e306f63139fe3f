"""The loop and its tools, against a model and servers over real HTTP."""

import asyncio
import json
import threading
from decimal import Decimal

import pytest
from pydantic import BaseModel

from stepline import App, Refused, tool
from stepline.testing import simulate_async
from tests.support.apps import model_app, read_tool, write_tool
from tests.support.world import calls, in_turn, says, status

SKU = {"type": "object", "required": ["sku"], "properties": {"sku": {"type": "string"}}}


async def run(world, tools=None, event=None, crash_after=(), **agent):
    app = App.model_validate(model_app(world, tools, **agent))
    return await simulate_async(app, event or {}, crash_after=crash_after)


def last_results(world):
    return world.at("model")[-1].results


async def test_the_calls_of_one_turn_run_side_by_side(world):
    barrier = asyncio.Barrier(2)

    async def stock(request):
        await barrier.wait()
        return dict(request.query)

    world.routes["stock"] = stock
    world.script(calls(("stock", {"sku": "A"}), ("stock", {"sku": "B"})), says("done"))
    await run(world, {"stock": read_tool(world, "stock")})
    assert [result["data"]["sku"] for result in last_results(world)] == ["A", "B"]


@pytest.mark.parametrize("call_id", ["", "same"])
async def test_calls_with_an_empty_or_shared_id_are_told_apart(world, call_id):
    world.routes["mail"] = {"id": "m"}
    world.script(calls(("mail", {"n": 1}), ("mail", {"n": 2}), call_id=call_id), says("done"))
    await run(world, {"mail": write_tool(world, "mail")})
    assert len({request.headers["X-Idempotency-Key"] for request in world.at("mail")}) == 2
    *_, turn, first, second = world.at("model")[-1].json["messages"]
    assert [call["id"] for call in turn["tool_calls"]] == [
        first["tool_call_id"],
        second["tool_call_id"],
    ]
    assert "" != first["tool_call_id"] != second["tool_call_id"]


async def test_max_tool_calls_ends_a_model_that_never_stops(world):
    world.routes |= {"model": lambda r: calls(("stock", {"n": r.round})), "stock": {}}
    result = await run(world, {"stock": read_tool(world, "stock")}, max_tool_calls=3)
    assert (result.status, len(world.at("stock"))) == ("failed", 3)
    assert "max_tool_calls (3)" in result.reason


@pytest.mark.parametrize(
    "arguments",
    [
        {"sku": 5},
        {},
        {"sku": "A", "admin": True},
        {"sku": ".."},
        {"sku": "../a"},
        '{"sku": "A',
        "[]",
    ],
)
async def test_bad_arguments_go_back_to_the_model_and_never_to_the_tool(world, arguments):
    world.script(calls(("stock", arguments)), says("sorry"))
    await run(world, {"stock": read_tool(world, "stock/{sku}", parameters=SKU)})
    assert last_results(world)[0]["cause"] == "invalid_arguments"
    assert not world.at("stock")


async def test_a_tool_that_the_agent_does_not_list_cannot_be_called(world):
    world.script(calls(("mail", {})), says("sorry"))
    definition = model_app(world, {"mail": write_tool(world, "mail")})
    definition["agents"]["a"]["tools"] = []
    await simulate_async(App.model_validate(definition), {})
    assert last_results(world)[0]["cause"] == "unknown_tool"


async def test_arguments_stay_in_their_place_in_the_url(world):
    world.routes["stock"] = {}
    world.script(calls(("stock", {"sku": "a/b?c#é", "q": "x&y=z"})), says("done"))
    parameters = SKU | {"additionalProperties": True}
    await run(world, {"stock": read_tool(world, "stock/{sku}?site=1", parameters=parameters)})
    (request,) = world.at("stock")
    assert request.path == "/stock/a%2Fb%3Fc%23%C3%A9"
    assert dict(request.query) == {"site": "1", "q": "x&y=z"}


async def test_no_cookie_is_kept_and_header_secrets_reach_only_their_server(world):
    world.routes["stock"] = status(200, {}, set_cookie="session=1")
    world.script(calls(("stock", {"n": 1})), calls(("stock", {"n": 2})), says("done"))
    headers = {"Authorization": "Bearer crm-token-1234\n"}
    await run(world, {"stock": read_tool(world, "stock", headers=headers)})
    assert [r.headers.get("Cookie") for r in world.at("stock")] == [None, None]
    holders = {r.path for r in world.received if "crm-token" in f"{r.headers}{r.body}"}
    assert holders == {"/stock"}


async def test_a_read_is_retried_on_500_but_not_on_404(world):
    world.routes |= {"broken": status(500), "absent": status(404)}
    world.script(calls(("broken", {}), ("absent", {})), says("done"))
    await run(world, {name: read_tool(world, name) for name in ("broken", "absent")})
    assert [result["cause"] for result in last_results(world)] == ["tool_failed", "refused"]
    assert (len(world.at("broken")), len(world.at("absent"))) == (3, 1)


async def test_python_tools_are_typed_and_sync_ones_leave_the_event_loop(world):
    class Quote(BaseModel):
        total: Decimal

    @tool(effect="read")
    def price(amount: Decimal, copies: int = 2) -> Quote:
        """What it costs."""
        assert threading.current_thread() is not threading.main_thread()
        return {"total": amount * copies, "margin": "hidden"}

    @tool(effect="read")
    async def refuse() -> int:
        raise Refused("Closed on Sundays.")

    world.script(calls(("price", '{"amount": 12345678901234567.10}'), ("refuse", {})), says("done"))
    await run(world, {"price": price, "refuse": refuse})
    offer = world.received[0].json["tools"][0]["function"]
    assert (offer["description"], offer["parameters"]["required"]) == ("What it costs.", ["amount"])
    quote, refusal = (m["content"] for m in world.received[-1].json["messages"][-2:])
    assert quote == '{"status":"ok","data":{"total":24691357802469134.20}}'
    assert json.loads(refusal)["message"] == "Closed on Sundays."


async def test_a_wrong_answer_goes_back_to_the_model_a_bounded_number_of_times(world):
    world.script(says("twelve"), says('{"sku": 1}'), says('```json\n{"sku": "A"}\n```'))
    assert (await run(world, output_schema=SKU, crash_after=range(9))).output == {"sku": "A"}
    assert len(world.received) == 3
    assert "at /sku" in world.received[-1].json["messages"][-1]["content"]
    result = await run(world, output_schema=SKU, max_output_retries=1)
    assert (result.status, len(world.received)) == ("failed", 5)


async def test_nothing_runs_from_a_turn_that_the_output_limit_cut_short(world):
    world.script(calls(("mail", {}), ("mail", '{"to": "a'), finish_reason="length"))
    result = await run(world, {"mail": write_tool(world, "mail")})
    assert "max_output_tokens" in result.reason
    assert not world.at("mail")


@pytest.mark.parametrize(("reported", "expected"), [(2050, "failed"), (7900, "completed")])
async def test_a_server_that_reads_less_than_was_sent_is_reported(world, reported, expected):
    world.script(says("fine", prompt_tokens=reported, completion_tokens=200))
    result = await run(world, event={"text": "The parcel did not arrive on time. " * 980})
    assert result.status == expected
    assert ("truncated the prompt" in (result.reason or "")) == (expected == "failed")


async def test_a_prompt_beyond_context_tokens_is_not_sent(world):
    result = await run(world, event={"text": "word " * 500}, model={"context_tokens": 100})
    assert "context_tokens is 100" in result.reason
    assert not world.received


async def test_a_model_has_its_own_timeout_and_one_retry_layer(world):
    world.routes["model"] = in_turn(lambda _: world.held({}), status(502), says("third"))
    assert (await run(world, model={"timeout_seconds": 0.3})).output == "third"
    assert len(world.received) == 3


async def test_anthropic_gets_its_signed_thinking_back_unchanged_after_a_resume(world):
    blocks = [
        {"type": "thinking", "thinking": "Let me look. ", "signature": "c2lnbmVk"},
        {"type": "redacted_thinking", "data": "b3BhcXVl"},
        {"type": "tool_use", "id": "toolu_1", "name": "stock", "input": {"sku": "A"}},
    ]
    answer = {"content": [{"type": "text", "text": "done"}], "stop_reason": "end_turn"}
    world.script({"content": blocks, "stop_reason": "tool_use"}, answer)
    world.routes["stock"] = status(404)
    model = {"name": "anthropic:test", "api_key": "sk-ant-test-1234"}
    result = await run(world, {"stock": read_tool(world, "stock")}, model=model, crash_after=[1, 2])
    assert (result.output, result.crashes) == ("done", 2)
    request = world.received[-1]
    assert (request.path, request.headers["x-api-key"]) == (
        "/model/v1/messages",
        "sk-ant-test-1234",
    )
    _, turn, results = request.json["messages"]
    assert turn["content"] == blocks
    assert (results["content"][0]["tool_use_id"], results["content"][0]["is_error"]) == (
        "toolu_1",
        True,
    )


async def test_the_providers_key_is_not_sent_to_another_server(world, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-only-for-openai")
    world.script(says("done"))
    await run(world)
    assert "authorization" not in world.received[0].headers
