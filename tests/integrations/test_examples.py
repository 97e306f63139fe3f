import runpy
import sys

import pytest

import agents
from stepline.testing import simulate_async
from tests.integrations.shops import fickle
from tests.manual.pages import blocks, python_of
from tests.support.stage import ROOT

pytestmark = pytest.mark.xdist_group("frameworks")


def responses_api(chat):
    """The same model, as OpenAI's Responses API words it."""

    def answer(request):
        if "messages" in request.json:
            return chat(request)
        done = [
            {"role": "assistant"}
            for item in request.json["input"]
            if item.get("type") == "function_call"
        ]
        message = chat(type("Chat", (), {"json": {"messages": done}}))["choices"][0]["message"]
        calls = [
            {"type": "function_call", "call_id": c["id"], **c["function"]}
            for c in message.get("tool_calls", ())
        ]
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        said = {
            "type": "message",
            "id": "m",
            "role": "assistant",
            "status": "completed",
            "content": [text],
        }
        about = {
            "id": f"r{len(done)}",
            "object": "response",
            "created_at": 1,
            "model": "gpt-4o",
            "status": "completed",
        }
        return about | {"output": calls or [said]}

    return answer


@pytest.fixture
def desk(shop, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{shop.url}/model")
    monkeypatch.setenv("OPENAI_API_KEY", "unused-key")
    agents.set_tracing_disabled(True)
    pay = ("refund", {"order": "A-1", "amount": 30})
    shop.routes["model"] = responses_api(fickle([("order", {"id": "A-1"})], [pay], "Refunded."))
    return lambda name: runpy.run_path(f"{ROOT}/examples/frameworks/with_{name}.py")


@pytest.mark.parametrize("name", ["pydantic_ai", "openai_agents", "langgraph"])
async def test_an_example(desk, capsys, name):
    result = await simulate_async(desk(name)["app"], {}, approve=True, crash_after=range(99))
    assert (result.output, capsys.readouterr().out.count("Refunded 30")) == ("Refunded.", 1)


@pytest.mark.parametrize(("page", "number"), [("README", 1), ("bring-your-own-agent", 0)])
async def test_the_manuals_example(desk, monkeypatch, page, number):
    monkeypatch.syspath_prepend(ROOT / "examples/frameworks")
    sys.modules.pop("with_pydantic_ai", None)  # Its client has another test's URL.
    result = await simulate_async(python_of(page, number)["app"], {}, approve=True)
    assert result.output == "Refunded."
    assert len([line for line in blocks("README", "python")[1].splitlines() if line]) <= 6
