import json
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from stepline.agents.models import anthropic_messages, openai_chat, openai_responses
from stepline.agents.models.prompts import ToolCall
from stepline.agents.models.routes import read_turn
from stepline.schemas.errors import StepFailed, Unavailable, Uncertain
from stepline.tools.downstream.statuses import retry_after
from stepline.tools.downstream.transport import Reply
from tests.support.world import says

TOO_LONG = "context_overflow"


def read(dialect, body, status=200, headers=None, **options):
    content = body.encode() if isinstance(body, str) else json.dumps(body).encode()
    return read_turn(dialect, Reply(status, headers or {}, content), **options)


def stream_of(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def verdict(dialect, status, body, **options):
    """A turn's stop reason, or what a worker does about the error."""
    try:
        return read(dialect, body, status, **options).stop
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
        (429, {"message": "Request too large on TPM: Limit 30000, Requested 45000."}, TOO_LONG),
        (429, {"message": "Tokens per min: Limit 300, Requested 450. Add billing."}, TOO_LONG),
        (429, {"message": "Tokens per min: Limit 300, Used 290, Requested 20."}, "pause"),
        (429, {"message": "Too many tokens, please wait before trying again."}, "pause"),
        (429, {"status": "RESOURCE_EXHAUSTED", "message": "Check your billing details."}, "pause"),
        (413, {"code": "rate_limit_exceeded", "message": "Too large. See /billing"}, TOO_LONG),
        (403, {"code": 403, "metadata": {"flagged_input": "credit balance is"}}, "model_refused"),
        (403, {"message": "Not in your region."}, "pause"),
        (403, {"details": [{"reason": "SECURITY_POLICY_VIOLATED"}]}, "pause"),
        (400, {"code": "string_above_max_length", "param": "tools[0].description"}, "rejected"),
        (400, {"code": "invalid_prompt"}, "model_refused"),
        (200, {"code": "bio_policy", "message": "No."}, "model_refused"),
        (200, {"code": "invalid_image_format", "message": "No."}, "rejected"),
        (400, {"message": "It exceeds the maximum number of tokens allowed (1048576)."}, TOO_LONG),
        (400, {"message": "Input is too long for requested model."}, TOO_LONG),
        (400, {"message": "Provider error", "metadata": {"raw": "prompt is too long"}}, TOO_LONG),
        (400, {"message": "Not valid.", "details": [{"reason": "API_KEY_INVALID"}]}, "pause"),
        (400, {"message": "Invalid schema for function 'billing_address'."}, "rejected"),
        (422, {"message": [{"msg": "No", "input": "My credit balance is too long"}]}, "rejected"),
    ],
)
def test_errors_are_classified_by_status_and_body(status, error, expected):
    assert verdict(openai_chat, status, {"error": error}) == expected


@pytest.mark.parametrize("body", ["", "<html>", {}, {"choices": []}, {"choices": [{"message": 5}]}])
def test_a_200_that_is_no_reply_is_never_an_answer(body):
    for dialect in (openai_chat, openai_responses, anthropic_messages):
        assert verdict(dialect, 200, body) == "retry"


def test_an_unknown_stop_reason_is_not_taken_for_a_whole_answer():
    assert verdict(openai_chat, 200, says("…", finish_reason="something_new")) == "unknown"
    assert verdict(anthropic_messages, 200, {"content": [], "stop_reason": "new"}) == "unknown"
    ended = {"status": "incomplete", "incomplete_details": {"reason": "steered"}, "output": []}
    assert verdict(openai_responses, 200, ended) == "unknown"


def test_a_stream_is_assembled_and_a_broken_off_one_is_not_used():
    parts = [
        {"id": "c", "function": {"name": "f", "arguments": '{"a"'}},
        {"function": {"arguments": ":1}"}},
    ]
    events = [{"choices": [{"delta": {"tool_calls": [part | {"index": 0}]}}]} for part in parts]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    assert verdict(openai_chat, 200, stream) == "retry"
    stream += 'data: {"choices": [{"finish_reason": "tool_calls"}]}\n\ndata: [DONE]\n\n'
    turn = read(openai_chat, stream)
    assert turn.calls == [ToolCall("c", "f", '{"a":1}')]


def test_anthropics_cached_tokens_count_as_input():
    usage = {"input_tokens": 5, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 7}
    turn = anthropic_messages.turn({"content": [], "stop_reason": "end_turn", "usage": usage})
    assert list(turn.usage.values()) == [102, 0, 90, 7]


def test_retry_after_takes_seconds_or_a_date_within_a_cap():
    headers = ["0.503", "-5", "1e9", "nan", "soon"]
    assert [retry_after(header) for header in headers] == [0.503, 0, 3600, None, None]
    in_ten_minutes = format_datetime(datetime.now(UTC) + timedelta(minutes=10), usegmt=True)
    assert 500 < retry_after(in_ten_minutes) <= 600


@pytest.mark.parametrize(
    "body",
    [
        {"message": "No such thing"},
        {"Message": "No such thing"},
        {"object": "error", "message": {"detail": [{"msg": "No such thing"}]}},
        {"error": {"message": {"why": "No such thing"}}},
        {"detail": "No such thing"},
        [{"error": {"message": "No such thing"}}],
        {"error": "No such thing"},
        "No such thing",
    ],
)
def test_an_errors_text_is_found_in_every_shape(body):
    with pytest.raises(Uncertain, match="No such thing"):
        read(openai_chat, body, 400)


@pytest.mark.parametrize(
    ("error", "headers"),
    [
        ({"message": "Check your plan and billing details."}, {"retry-after": "7"}),
        ({"details": [{"retryDelay": "7s"}]}, {}),
        ({}, {"retry-after-ms": "7000", "retry-after": "8"}),
    ],
)
def test_a_rate_limit_keeps_the_wait_that_it_asks_for(error, headers):
    with pytest.raises(Unavailable, match="limiting the rate") as raised:
        read(openai_chat, {"error": error}, 429, headers)
    assert raised.value.retry_after == 7


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (500, "image input is not supported - hint: provide the mmproj"),
        (404, "No endpoints found that support image input"),
        (400, "unknown variant `image_url`, expected `text`"),
    ],
)
def test_a_model_that_takes_no_files_is_no_outage(status, message):
    body = {"error": {"message": message}}
    assert verdict(openai_chat, status, body, has_files=True) == "unsupported_file"
    assert verdict(openai_chat, status, body) != "unsupported_file"


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ('<think>\nIs it {"a": 2}?\n</think>\n\n{"a": 1}', '{"a": 1}'),
        ("The template opened the tag.\n</think>\n\nYes.", "Yes."),
        ("<think>It never ends", ""),
        ("Write </think> to close a <think> tag.", "Write </think> to close a <think> tag."),
    ],
)
def test_thinking_aloud_is_no_part_of_the_answer(content, text):
    assert read(openai_chat, says(content)).text == text


def test_thinking_that_is_only_in_the_total_is_paid_for_as_output():
    reply = says("Hi", prompt_tokens=35, completion_tokens=12, total_tokens=109)
    assert read(openai_chat, reply).usage["output_tokens"] == 74


def test_streamed_reasoning_is_put_together_to_be_sent_back():
    text, sealed = (
        {"type": "reasoning.text", "index": 0},
        {"type": "reasoning.encrypted", "data": "x"},
    )
    details = [text | {"text": "Let "}, text | {"text": "me"}, text | {"signature": "s"}, sealed]
    deltas = [{"reasoning_details": [detail]} for detail in details]
    deltas += [
        {"tool_calls": [{"id": n, "function": {"name": n, "arguments": "{}"}}]} for n in "ab"
    ]
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    turn = read(openai_chat, stream_of(*events, {"choices": [{"finish_reason": "stop"}]}))
    assert turn.native["reasoning_details"] == [text | {"text": "Let me", "signature": "s"}, sealed]
    assert turn.calls == [ToolCall("a", "a", "{}"), ToolCall("b", "b", "{}")]


def said(text, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": text}], **fields}


def test_a_response_is_read_from_its_stream_without_the_remarks_before_its_answer():
    items = [said("One moment.", phase="commentary"), said("42", phase="final_answer")]
    events = [{"type": "response.output_item.done", "item": item} for item in items]
    assert verdict(openai_responses, 200, stream_of(*events)) == "retry"
    end = {"type": "response.completed", "response": {"status": "completed", "output": []}}
    turn = read(openai_responses, stream_of(*events, end))
    assert (turn.text, turn.native) == ("42", items)
    failure = {"type": "error", "code": "rate_limit_exceeded", "message": "Slow down."}
    assert verdict(openai_responses, 200, stream_of(*events, failure)) == "pause"


def test_reasoning_that_only_the_server_could_resolve_is_not_sent_back():
    output = [{"type": "reasoning", "id": "rs_1", "summary": []}, said("42", id="msg_1")]
    assert read(openai_responses, {"status": "completed", "output": output}).native is None


@pytest.mark.parametrize(
    ("status", "error", "expected"),
    [
        (404, {"code": "model_not_found", "message": "No gpt-4-vision-preview."}, "pause"),
        (400, {"message": "Unknown parameter; see the documentation."}, "rejected"),
    ],
)
def test_a_fault_of_every_request_is_not_blamed_on_a_file(status, error, expected):
    assert verdict(openai_chat, status, {"error": error}, has_files=True) == expected
