import json
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from stepline.agents.models import anthropic_messages, openai_chat
from stepline.agents.models.replies import read_reply
from stepline.schemas.errors import StepFailed, Unavailable
from stepline.tools.faults import Uncertain, retry_after
from tests.support.world import says


def verdict(dialect, status, body):
    """A turn's stop reason, or what a worker does about the error."""
    content = body.encode() if isinstance(body, str) else json.dumps(body).encode()
    try:
        return read_reply(dialect, status, content, None).stop
    except Unavailable as error:
        return "no credit" if "out of credit" in str(error) else "pause"
    except StepFailed as error:
        return error.cause
    except Uncertain as error:
        return "retry" if error.retry else "rejected"


@pytest.mark.parametrize(
    ("status", "error", "expected"),
    [
        (429, {"code": "insufficient_quota"}, "no credit"),
        (400, {"message": "Your credit balance is too low."}, "no credit"),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}, "no credit"),
        (429, {"type": "rate_limit_error"}, "pause"),
        (401, {}, "pause"),
        (529, {"type": "overloaded_error"}, "pause"),
        (200, {"code": 429, "message": "Slow down."}, "pause"),
        (200, {"message": "Upstream broke."}, "retry"),
        (500, {}, "retry"),
        (400, {"code": "tool_use_failed"}, "retry"),
        (400, {"code": "context_length_exceeded"}, "context_overflow"),
        (400, {"message": "prompt is too long: 9 tokens > 8"}, "context_overflow"),
        (400, {"type": "exceed_context_size_error"}, "context_overflow"),
        (400, {"code": "content_filter"}, "model_refused"),
        (400, {"message": "Unknown parameter."}, "rejected"),
    ],
)
def test_errors_are_classified_by_status_and_body(status, error, expected):
    assert verdict(openai_chat, status, {"error": error}) == expected


@pytest.mark.parametrize("body", ["", "<html>", {}, {"choices": []}, {"choices": [{"message": 5}]}])
def test_a_200_that_is_no_reply_is_never_an_answer(body):
    assert verdict(openai_chat, 200, body) == verdict(anthropic_messages, 200, body) == "retry"


def test_an_unknown_stop_reason_is_not_taken_for_a_whole_answer():
    assert verdict(openai_chat, 200, says("…", finish_reason="something_new")) == "cut_off"
    assert (
        verdict(anthropic_messages, 200, {"content": [], "stop_reason": "pause_turn"}) == "cut_off"
    )


def test_a_stream_is_assembled_and_a_broken_off_one_is_not_used():
    parts = [
        {"id": "c", "function": {"name": "f", "arguments": '{"a"'}},
        {"function": {"arguments": ":1}"}},
    ]
    events = [{"choices": [{"delta": {"tool_calls": [part | {"index": 0}]}}]} for part in parts]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    assert verdict(openai_chat, 200, stream) == "retry"
    stream += 'data: {"choices": [{"finish_reason": "tool_calls"}]}\n\ndata: [DONE]\n\n'
    turn = read_reply(openai_chat, 200, stream.encode(), None)
    assert turn.calls == [{"id": "c", "name": "f", "arguments": '{"a":1}'}]


def test_anthropics_cached_tokens_count_as_input():
    usage = {"input_tokens": 5, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 7}
    turn = anthropic_messages.turn({"content": [], "stop_reason": "end_turn", "usage": usage})
    assert (turn.usage["input_tokens"], turn.usage["cached_tokens"]) == (102, 90)


def test_retry_after_takes_seconds_or_a_date_within_a_cap():
    headers = ["0.503", "-5", "1e9", "nan", "soon"]
    assert [retry_after(header) for header in headers] == [0.503, 0, 3600, None, None]
    in_ten_minutes = format_datetime(datetime.now(UTC) + timedelta(minutes=10), usegmt=True)
    assert 500 < retry_after(in_ten_minutes) <= 600
