"""Every route to a model, against a stand-in that enforces its provider's rules."""

import inspect
import json
import sys

import pytest
from aiohttp import web

from stepline import App, Model, SteplineError
from stepline.operators import prices
from stepline.operators.trials.simulation import Simulation
from stepline.schemas.definitions.model import CHAT_ONLY_OPTIONS
from stepline.testing import simulate_async
from tests.agents.models.stand_ins import ROUTES, USAGE, WRITTEN, nodes, serve
from tests.support.apps import converse, model_app, read_tool, write_tool
from tests.support.orders import RECORDS, make_orders, paged
from tests.support.world import in_turn, says, status

every_route = pytest.mark.parametrize("route", ROUTES)
ANSWER = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}


@every_route
@pytest.mark.parametrize("caching", [False, True])
async def test_a_conversation_survives_restarts_with_its_reasoning(world, route, caching):
    both = {"stock": {"sku": "A"}, "price": {"sku": "A"}}
    provider, model = serve(world, route, both, {"stock": {"sku": "B"}}, '{"n": 2}')
    world.routes |= {"stock": {"left": 1}, "price": status(404)}
    tools = {name: read_tool(world, name) for name in both}
    model = model | {"prompt_caching": caching, "max_output_tokens": 5000}
    how = {"crash_after": range(9)}
    result = await converse(world, tools, model=model, output_schema=ANSWER, how=how)
    assert (result.output, provider.refusals, result.crashes) == ({"n": 2}, [], 6)
    assert [seen.signatures for seen in provider.seen] == [provider.given[:n] for n in range(3)]
    assert [dict(request.query) for request in world.at("stock")] == [{"sku": "A"}, {"sku": "B"}]
    assert "Help." in json.dumps(provider.seen[-1].body)
    marks = {"cache_control", "prompt_cache_breakpoint", "cachePoint"}
    is_marked = any(marks & node.keys() for node in nodes(provider.seen[-1].body))
    assert is_marked == (caching and route not in ("chat", "gemini", "gemini on vertex"))


@every_route
async def test_usage_counts_thinking_and_both_ways_of_the_cache(world, route):
    _, model = serve(world, route, "Hello.")
    entries = []
    await Simulation(App(**model_app(world, model=model)), on_entry=entries.append).run({}, None)
    written = {} if "gemini" in route else {"cache_write_tokens": WRITTEN}
    assert entries[0].usage == USAGE | written | {"model_calls": 1}


def test_cache_reads_and_writes_have_their_own_prices():
    usage = {"input_tokens": 10**5, "cached_tokens": 50_000, "cache_write_tokens": 40_000}
    own = {"input": 10, "output": 0, "cached": 1}
    for given, cost in ((own, 0.1 + 0.05 + 0.5), (own | {"cache_write": 20}, 0.1 + 0.05 + 0.8)):
        facts = Model(name="openai:m", prices=given).price_facts
        assert prices.of("openai:m", facts, usage) == pytest.approx(cost)
    for route in ("responses", "anthropic", "claude on vertex", "bedrock"):
        name = ROUTES[route][1]["name"]
        assert prices.of(name, None, usage) > prices.of(
            name, None, usage | {"cache_write_tokens": 0}
        )


@every_route
async def test_the_check_for_dropped_records_reads_the_real_request(world, route):
    provider, model = serve(world, route, {"orders": {}}, "Done.")
    world.routes["orders"] = paged(make_orders(7))
    tools = {"orders": read_tool(world, "orders", records=RECORDS)}
    assert (await converse(world, tools, model=model)).records[0]["in_requests"] == 7
    replaced = {
        name: [] for name in ("messages", "input", "contents") if name in provider.seen[0].body
    }
    result = await converse(
        world, tools, model=model | {"options": replaced, "api": model.get("api")}
    )
    assert (result.cause, len(provider.seen)) == ("records_dropped", 2)


@every_route
async def test_the_retries_are_ours_alone(world, route):
    provider, model = serve(world, route, "Hello.")
    world.routes["model"] = in_turn(status(500), status(502), world.routes["model"])
    assert len((await converse(world, model=model)).steps) == 1
    assert (len(world.received), len(provider.seen)) == (3, 1)
    world.routes["model"] = status(429, {"message": "Slow down."})
    assert "limiting the rate (HTTP 429: Slow down.)" in (await converse(world, model=model)).reason
    assert len(world.received) == 4


@every_route
async def test_a_waiting_task_goes_on_with_another_provider(world, route):
    _, before = serve(world, "chat" if route != "chat" else "responses", {"stock": {"sku": "A"}})
    first = world.routes["model"]
    provider, after = serve(world, route, None, "Done.")
    world.routes |= {"model": in_turn(first, world.routes["model"]), "stock": {}}
    # Only the API changes where both are OpenAI's, as it does when an app is upgraded.
    before = before | {"name": after["name"]} if after["name"].startswith("openai") else before
    tools = {"stock": write_tool(world, "stock", contract="unchecked", approval="always")}
    result = await across_a_deploy(model_app(world, tools, before), model_app(world, tools, after))
    assert (result.output, provider.refusals) == ("Done.", [])


async def across_a_deploy(before, after, meanwhile=lambda: None):
    """Runs a task until it waits for approval, and then on with other definitions."""
    waiting = await simulate_async(App(**before), {})
    assert waiting.status == "waiting"
    meanwhile()
    return await simulate_async(App(**after), journal=waiting.journal, approve=True)


@pytest.mark.parametrize("route", ["anthropic", "claude on vertex", "bedrock"])
@pytest.mark.parametrize("change", ["instructions", "tools", "screening"])
async def test_claude_loses_only_the_thinking_that_a_deploy_has_made_invalid(world, route, change):
    provider, model = serve(world, route, {"order": {}}, {"refund": {}}, {"order": {}}, "Done.")
    world.routes |= {"order": {"email": "c@example.org"}, "refund": {"id": "r"}}
    tools = {
        "order": read_tool(world, "order"),
        "refund": write_tool(world, "refund", approval="always"),
    }
    before = model_app(world, tools, model)
    after = {
        "instructions": model_app(world, tools, model, instructions="Be brief."),
        "tools": model_app(world, tools | {"new": read_tool(world, "new")}, model),
        "screening": before | {"screening": {"mask": ["email"]}},
    }[change]
    result = await across_a_deploy(before, after)
    assert (result.output, provider.refusals, len(world.at("refund"))) == ("Done.", [], 1)
    given = provider.given
    assert [seen.signatures for seen in provider.seen] == [[], given[:1], [], given[2:3]]


async def test_thinking_that_is_refused_for_another_reason_is_dropped_once(world):
    provider, model = serve(world, "anthropic", {"refund": {}}, {"order": {}}, "Done.")
    world.routes |= {"order": {}, "refund": {"id": "r"}}
    tools = {
        "order": read_tool(world, "order"),
        "refund": write_tool(world, "refund", approval="always"),
    }
    app = model_app(world, tools, model)
    result = await across_a_deploy(app, app, lambda: setattr(provider, "account", "second"))
    assert (result.output, len(provider.refusals)) == ("Done.", 1)
    assert provider.seen[-1].signatures == provider.given[1:2]


async def test_instructions_are_edited_while_a_claude_task_waits_on_a_real_worker(stage, world):
    provider, model = serve(world, "anthropic", {"refund": {}}, "Done.")
    world.routes["refund"] = {"id": "r"}
    tools = {"refund": write_tool(world, "refund", approval="always")}
    await stage.publish({})
    worker = await stage.run(model_app(world, tools, model))
    (request,) = await stage.requests()
    await worker.stop()
    await stage.run(model_app(world, tools, model, instructions="Be brief."))
    await stage.client.approve(request["task_id"], by="lead")
    assert ((await stage.outcome())["output"], provider.refusals) == ("Done.", [])
    assert len(world.at("refund")) == 1


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "responses"),
        ({"options": {"temperature": 0, "tool_choice": "required"}}, "responses"),
        ({"base_url": "https://api.openai.com/v1"}, "chat"),
        ({"base_url": "https://llm.example.com", "api": "responses"}, "responses"),
        ({"api": "chat"}, "chat"),
        ({"options": {"seed": 1}}, "chat"),
        ({"options": {"tool_choice": {"type": "function", "function": {"name": "f"}}}}, "chat"),
        ({"options": {"stream": True, "stream_options": {"include_usage": True}}}, "chat"),
    ],
)
def test_which_of_openais_apis_is_used(keys, expected):
    assert Model(name="openai:m", **keys).wire_format == expected


def test_the_options_that_only_chat_has_are_those_of_the_sdk():
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase as Chat
    from openai.types.responses.response_create_params import ResponseCreateParamsBase as Responses

    assert Chat.__annotations__.keys() - Responses.__annotations__.keys() == CHAT_ONLY_OPTIONS
    with pytest.raises(ValueError, match="only 'api: chat' has the option 'seed'"):
        Model(name="openai:m", api="responses", options={"seed": 1})


async def test_options_join_the_fields_that_stepline_fills(world):
    provider, model = serve(world, "responses", '{"n": 1}')
    options = {"text": {"verbosity": "low"}, "include": ["message.output_text.logprobs"]}
    await converse(world, model=model | {"options": options}, output_schema=ANSWER)
    body = provider.seen[0].body
    assert (body["text"]["verbosity"], body["text"]["format"]["schema"]) == ("low", ANSWER)
    assert len(body["include"]) == 2


@pytest.mark.parametrize(
    ("name", "refused", "kept"),
    [
        ("mistral-large", "max_completion_tokens", "max_tokens"),
        ("gpt-6-luna", "max_tokens", "max_completion_tokens"),
        ("our-alias", "max_tokens", "max_completion_tokens"),
    ],
)
async def test_the_limit_on_output_has_the_name_that_the_server_takes(world, name, refused, kept):
    error = status(422, {"message": {"detail": [{"type": "extra_forbidden", "loc": [refused]}]}})
    world.routes["model"] = lambda request: error if refused in request.json else says("Hi")

    async def handle(task):
        return [await task.ask("One?"), await task.ask("Two?")]

    model = {"name": f"openai:{name}", "max_output_tokens": 9}
    assert (await converse(world, model=model, handler=handle)).output == ["Hi", "Hi"]
    assert [request.json.get(kept) for request in world.received][-2:] == [9, 9]
    assert len(world.received) == 2 + (name == "our-alias")


async def test_a_server_without_json_schemas_is_asked_for_plain_json(world):
    error = status(400, {"error": {"message": "This response_format type is unavailable now"}})
    world.routes["model"] = lambda r: error if b"json_schema" in r.body else says('{"n": 1}')
    assert (await converse(world, output_schema=ANSWER)).output == {"n": 1}
    assert world.received[-1].json["response_format"] == {"type": "json_object"}


def claude_says(text, stop_reason="end_turn"):
    return {"content": [{"type": "text", "text": text}], "stop_reason": stop_reason}


CLAUDE = {"name": "anthropic:test"}


@pytest.mark.parametrize(
    ("stop_reason", "cause", "requests"),
    [
        ("max_tokens", "output_cut_off", 1),
        ("model_context_window_exceeded", "context_overflow", 1),
        ("schema_enforcement_failed", "model_failed", 3),
        ("something_new", "output_cut_off", 1),
        ("refusal", "model_refused", 1),
        ("pause_turn", "model_failed", 11),
    ],
)
async def test_each_way_to_stop_has_its_own_advice(world, stop_reason, cause, requests):
    world.routes["model"] = claude_says("Half", stop_reason)
    result = await converse(world, model=CLAUDE)
    assert (result.cause, len(world.received)) == (cause, requests)
    assert ("max_output_tokens" in result.reason) == (stop_reason == "max_tokens")


async def test_gemini_stopping_for_no_known_reason_is_no_answer(world):
    provider, model = serve(world, "gemini", "Half")
    provider.finish_reason = "OTHER"
    assert (await converse(world, model=model)).cause == "output_cut_off"


async def test_a_paused_turn_is_sent_back_to_be_continued(world):
    world.script(claude_says("Searching", "pause_turn"), claude_says("Found it."))
    result = await converse(world, model=CLAUDE, how={"crash_after": 1})
    assert (result.output, len(world.received)) == ("Found it.", 2)
    assert world.received[1].json["messages"][-1]["content"][0]["text"] == "Searching"
    assert world.received[1].json["max_tokens"] == 16_384


async def test_an_empty_turn_is_no_answer(world):
    world.routes["model"] = in_turn(claude_says(""), claude_says("Here."))
    assert (await converse(world, model=CLAUDE, how={"crash_after": [1, 2]})).output == "Here."
    assert "it is empty" in world.received[1].json["messages"][-1]["content"]
    world.routes["model"] = says(" \n")
    assert (await converse(world)).cause == "invalid_output"


async def test_a_missing_extra_is_named(world, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_ai.models.bedrock", None)
    with pytest.raises(SteplineError, match="extra `bedrock`"):
        await simulate_async(App(**model_app(world, model=ROUTES["bedrock"][1])), {})


@pytest.mark.parametrize("route", ["anthropic", "gemini", "bedrock"])
async def test_an_amount_in_a_call_keeps_its_digits(world, route):
    _, model = serve(world, route, {"pay": {"amount": 1.5}}, "Done.")
    answer = world.routes["model"]

    async def with_long_amount(request):
        reply = answer(request)
        body = json.dumps(await reply if inspect.isawaitable(reply) else reply)
        return web.json_response(text=body.replace(": 1.5}", ": 1234567890123456.78}"))

    world.routes |= {"model": with_long_amount, "pay": {}}
    await converse(world, {"pay": read_tool(world, "pay")}, model=model)
    assert world.at("pay")[0].query["amount"] == "1234567890123456.78"


async def test_a_providers_own_tool_is_offered_beside_the_agents(world):
    world.script(says("Done."))
    model = {"options": {"tools": [{"type": "web_search"}]}}
    await converse(world, {"stock": read_tool(world, "stock")}, model=model)
    offered = json.loads(world.received[0].body)["tools"]
    assert [tool["type"] for tool in offered] == ["function", "web_search"]
