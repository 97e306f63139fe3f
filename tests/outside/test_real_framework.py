import runpy

import pytest

from stepline.testing import simulate_async
from tests.support.stage import ROOT


@pytest.mark.timeout(900)
async def test_the_pydantic_ai_example_on_a_real_model(setting, monkeypatch, capsys):
    """The model is tiny, so only its calls and its usage are judged."""
    monkeypatch.setenv("OPENAI_BASE_URL", setting("STEPLINE_TEST_MODEL_URL"))
    monkeypatch.setenv("OPENAI_API_KEY", "unused-key")
    example = runpy.run_path(ROOT / "examples/frameworks/with_pydantic_ai.py")
    example["desk"].model_settings = {"temperature": 0, "max_tokens": 80}
    event = {"text": "Order A-1 arrived broken. Look it up and refund it."}
    result = await simulate_async(example["app"], event, approve=True, crash_after=range(99))
    assert any(step.startswith(("order@", "refund@")) for step in result.steps), result
    assert (result.crashes, capsys.readouterr().out.count("Refunded") <= 1) == (
        len(result.steps),
        True,
    )
