import contextlib

import pytest

from stepline import App
from stepline.agents.program import Program
from stepline.operators import model_checks
from stepline.tools.catalogue import Catalogue
from tests.agents.models.stand_ins import ROUTES, serve
from tests.support.apps import model_app, read_tool
from tests.support.world import says, status

ANSWER = {"type": "object", "properties": {"urgent": {"type": "boolean"}}}


async def remarks(world, model=None):
    tools = {"stock": read_tool(world, "stock")}
    app = App(**model_app(world, tools, model, output_schema=ANSWER))
    async with contextlib.aclosing(Catalogue(app)) as catalogue:
        program = Program(catalogue, "a")
        return [remark async for remark in model_checks.check(program, program.models[0])]


@pytest.mark.parametrize("route", ROUTES)
async def test_the_model_is_sent_the_agents_tools_and_schema(world, route):
    provider, model = serve(world, route, {"stock": {}})
    assert await remarks(world, model) == [
        ("ok", "It answers the agent 'a', with its tool and its output schema.")
    ]
    assert (len(provider.seen[0].schemas), "urgent" in str(provider.seen[0].body)) == (1, True)
    assert not world.at("stock")


async def test_a_model_that_refuses_tools_on_chat_completions_is_an_error(stage, world):
    refusal = status(400, {"error": {"message": "Function tools need /v1/responses."}})
    world.routes["model"] = lambda r: refusal if b'"tools"' in r.body else says("OK")
    await stage.create_topic()
    app = stage.app_file(model_app(world, {"stock": read_tool(world, "stock")}))
    code, output, _ = await stage.cli("doctor", app)
    assert (code, "`api: responses`" in output, "It answers the agent" in output) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("route", "facts", "level", "text"),
    [
        (
            "responses",
            {"shutdown_date": "2999-01-31"},
            "warning",
            "will be shut down on 2999-01-31",
        ),
        ("responses", {"shutdown_date": "2026-12-11"}, "error", "was shut down on 2026-12-11"),
        ("anthropic", {"retires_at": "2999-01-31T00:00:00Z"}, "warning", "on 2999-01-31"),
        ("anthropic", {"retires_at": None, "lifecycle": "active"}, "ok", "It answers"),
    ],
)
async def test_a_shutdown_date_is_named(world, route, facts, level, text):
    provider, model = serve(world, route, "OK")
    provider.listed = [{"id": model["name"].partition(":")[2]} | facts]
    found, *_ = await remarks(world, model)
    assert (found[0], text in found[1]) == (level, True)


async def test_an_unknown_model_is_named_with_its_neighbours(world):
    listed, missing = {"data": [{"id": "tested"}]}, status(404, {"error": {"message": "None."}})
    world.routes["model"] = lambda request: listed if request.method == "GET" else missing
    ((level, text),) = await remarks(world)
    assert (level, "test is unknown there. The nearest: tested." in text) == ("error", True)


async def test_an_option_that_keeps_an_app_on_chat_completions_is_pointed_out(world, monkeypatch):
    monkeypatch.setattr("stepline.agents.models.endpoints._HOMES", {"openai": f"{world.url}/model"})
    _, model = serve(world, "chat", "OK")
    (level, text), (last, _) = await remarks(
        world, model | {"base_url": None, "options": {"seed": 1}}
    )
    assert (level, "its option seed" in text, last) == ("warning", True, "ok")
