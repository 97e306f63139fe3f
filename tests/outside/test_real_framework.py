import runpy

import pytest

from stepline import Agent, App
from stepline.testing import simulate_async
from tests.support.stage import ROOT


@pytest.mark.timeout(900)
async def test_the_pydantic_ai_example_on_a_real_model(setting, monkeypatch, capsys):
    """The model is tiny, so only its calls are judged."""
    monkeypatch.setenv("OPENAI_BASE_URL", setting("STEPLINE_TEST_MODEL_URL"))
    monkeypatch.setenv("OPENAI_API_KEY", "unused-key")
    monkeypatch.setenv("MODEL", "default")
    example = runpy.run_path(f"{ROOT}/examples/frameworks/with_pydantic_ai.py")
    example["desk"].model_settings = {"temperature": 0, "max_tokens": 80}
    event = {"text": "Order A-1 arrived broken."}
    app = App(agents={"a": Agent(topics=["in"], handler=example["support"], max_tool_calls=4)})
    result = await simulate_async(app, event, approve=True, crash_after=range(99))
    printed = capsys.readouterr().out
    assert (printed, result.crashes) == ("Refunded 30.0 on A-1.\n", len(result.steps)), result
