"""A real OpenAI-compatible server whose window is 2,048 tokens."""

import pytest

from stepline import Client
from tests.support.apps import app

SCHEMA = {
    "type": "object",
    "required": ["city"],
    "properties": {"city": {"type": "string", "maxLength": 30}},
    "additionalProperties": False,
}


@pytest.fixture
def ask(setting, request):
    model = {"name": "openai:local", "base_url": setting("STEPLINE_TEST_MODEL_URL")}
    model |= {"max_output_tokens": 200, "options": {"temperature": 0}}
    stage = request.getfixturevalue("stage")

    async def outcome(event, model_options=None, **agent):
        await stage.publish(event)
        instructions = "Answer the question in a few words."
        await stage.run(
            app(instructions=instructions, model=model | (model_options or {}), **agent)
        )
        return await stage.outcome()

    return outcome


@pytest.mark.parametrize(
    "options", [{}, {"stream": True, "stream_options": {"include_usage": True}}]
)
async def test_transport_and_usage(ask, options):
    outcome = await ask("What is the capital of France?", {"options": {"temperature": 0} | options})
    assert "Paris" in outcome["output"]
    assert 10 < outcome["usage"]["input_tokens"] < 150
    assert outcome["usage"]["output_tokens"] > 0


async def test_structured_output(ask):
    outcome = await ask("What is the capital of France?", output_schema=SCHEMA)
    assert outcome["output"] == {"city": "Paris"}


async def test_a_long_prompt_that_fits_raises_no_alarm(ask):
    text = "The parcel did not arrive on time. 包裹没有按时到达。" * 40 + "Where is the parcel?"
    outcome = await ask(text, output_schema=SCHEMA)
    assert (outcome["status"], outcome["usage"]["input_tokens"] > 500) == ("completed", True)


async def test_overflow(ask):
    assert (await ask("The parcel did not arrive on time. " * 600))["cause"] == "context_overflow"


async def test_the_output_limit(ask):
    assert (await ask("Tell a story.", {"max_output_tokens": 2}))["cause"] == "output_cut_off"


@pytest.mark.parametrize("note", ["The parcel did not arrive on time.", "包裹没有按时到达。"])
async def test_batches_fit_the_real_window_and_raise_no_alarm(ask, note):
    event = {"orders": [{"id": f"o-{n}", "note": note * 4} for n in range(30)]}
    limits = {"context_tokens": 2048, "max_output_tokens": 400}
    # The grammar keeps this small model's notes short.
    limits["options"] = {"temperature": 0, "grammar": "root ::= [A-Za-z ]{20,40}"}
    outcome = await ask(event, limits, records={"items": "/orders", "id": "/id"})
    assert outcome["status"] == "completed"
    assert (outcome["records"][0]["shown_as"], outcome["records"][0]["in_requests"]) == (
        "batches",
        30,
    )
    async with Client() as client:
        for sent in (await client.diagnose(outcome["task_id"]))["requests"]:
            assert sent["fewest_tokens"] <= sent["reported_tokens"] <= sent["most_tokens"]
