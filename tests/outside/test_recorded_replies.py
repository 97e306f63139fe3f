"""Real providers' replies, as recorded by the pydantic-ai project."""

import json

from stepline import Model
from stepline.agents.models import anthropic_messages, openai_chat
from stepline.agents.models.prompts import Prompt
from tests.agents.models.test_replies import read, verdict

NOT_FINISHED = {
    "anthropic-400-error": "rejected",
    "anthropic-404-error": "pause",
    "groq-200-error-stream": "retry",
    "groq-400-error": "retry",
    "groq-404-error": "pause",
    "openai-400-error": "rejected",
    "openai-400-error-2": "rejected",
    "openai-404-error": "pause",
    "openrouter-200-error-stream": "context_overflow",
    "openrouter-200-length": "cut_off",
    "openrouter-429-error": "pause",
}


def test_every_recorded_reply_is_parsed_or_classified(data):
    folder = data / "model-replies"
    index = json.loads((folder / "index.json").read_text())
    assert len(index) > len(NOT_FINISHED)
    for item in index:
        path, tags = folder / item["file"], item["tags"]
        recorded = json.loads(path.read_text())
        status, body = recorded["status"], recorded["body"]
        dialect = anthropic_messages if item["provider"] == "anthropic" else openai_chat
        assert verdict(dialect, status, body) == NOT_FINISHED.get(path.stem, "finished"), path.stem
        if path.stem in NOT_FINISHED:
            continue

        turn = read(dialect, body, status)
        assert bool(turn.calls) == ("tool" in tags), path.stem
        assert (len(turn.calls) > 1) == ("parallel" in tags), path.stem
        assert turn.text or turn.calls, path.stem
        assert turn.usage["input_tokens"] > 0 < turn.usage["output_tokens"], path.stem
        assert all(c.id and isinstance(json.loads(c.arguments), dict) for c in turn.calls)

        sent = dialect.request(Model(name="openai:m"), Prompt("", [turn]), set())["messages"][0]
        if dialect is anthropic_messages and isinstance(body, dict):
            assert sent["content"] == body["content"], path.stem
        for signed in ("thought_signature", "reasoning_content"):
            given = isinstance(body, dict) and body.get("choices", [{}])[0].get("message", {})
            assert not (given and given.get(signed)) or sent[signed] == given[signed], path.stem
