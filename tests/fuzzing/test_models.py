"""What goes to a model as a file, and what its provider answers."""

import base64
import io
import json
import struct

import pypdf
import pytest

from stepline import File
from stepline.agents.models import anthropic_messages, file_sizes, openai_chat, openai_responses
from stepline.agents.models.routes import read_turn
from stepline.schemas.errors import StepFailed, Unavailable, Uncertain
from stepline.schemas.support import exact_json
from stepline.schemas.wire import files
from stepline.tools.downstream.transport import Reply
from tests.fuzzing.dice import examples

CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}
MESSAGE = {"content": "Hi", "refusal": None, "tool_calls": [CALL]}
MESSAGE |= {"reasoning_details": [{"type": "text", "index": 0, "text": "So"}]}
COUNTS = {"prompt_tokens": 2, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 1}}
USAGE = {"input_tokens": 2, "output_tokens": 1}
ITEMS = [
    {"type": "reasoning", "encrypted_content": "x"},
    {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
]
RESPONSE = {"status": "completed", "output": ITEMS, "usage": USAGE}
BLOCKS = [{"type": "text", "text": "Hi"}, {"type": "tool_use", "id": "c", "name": "f", "input": {}}]
# For each dialect, a whole reply and the events of a stream.
REPLIES = {
    openai_chat: [
        {"choices": [{"message": MESSAGE, "finish_reason": "tool_calls"}], "usage": COUNTS},
        [
            {"choices": [{"index": 0, "delta": MESSAGE}]},
            {"choices": [{"delta": MESSAGE, "finish_reason": "stop"}], "usage": COUNTS},
        ],
    ],
    openai_responses: [
        RESPONSE,
        [
            {"type": "response.output_item.done", "item": ITEMS[1]},
            {"type": "response.completed", "response": RESPONSE},
        ],
    ],
    anthropic_messages: [
        {"content": BLOCKS, "stop_reason": "tool_use", "usage": USAGE},
        {"content": [], "stop_reason": "refusal", "stop_details": {"explanation": "No"}},
        [
            {"type": "message_start", "message": {"usage": USAGE}},
            {"type": "content_block_start", "content_block": BLOCKS[1]},
            {"type": "content_block_delta", "index": 0, "delta": {"partial_json": "{}"}},
            {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": USAGE},
        ],
    ],
}
QUOTA = {"violations": [{"quotaId": "Tokens", "quotaValue": "9"}], "retryDelay": "2s"}
ERRORS = [
    {"error": {"message": "Tokens: Limit 10, Requested 9", "code": "rate_limit_exceeded"}},
    {"error": {"message": "Prompt is too long", "param": "tools", "metadata": {"raw": "x"}}},
    [{"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "details": [QUOTA]}}],
    {"object": "error", "detail": [{"msg": "Bad image", "input": {}}]},
]
HEADERS = {"retry-after": "1", "retry-after-ms": "20", "x-ratelimit-limit-tokens": "100"}
HEADERS |= {"x-amzn-errortype": "ThrottlingException:x"}
IMAGES = [
    b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 20, 10) + b"\x08\x02\0\0\0",
    b"GIF89a" + struct.pack("<HH", 20, 10) + bytes(16),
    b"\xff\xd8\xff\xe0\0\x04\0\0\xff\xc0\0\x11\x08" + struct.pack(">HH", 10, 20) + bytes(12),
    b"RIFF\x16\0\0\0WEBPVP8X\n\0\0\0" + bytes(4) + b"\x13\0\0\x09\0\0",
]


@pytest.mark.parametrize("dialect", REPLIES, ids=lambda dialect: dialect.__name__.split(".")[-1])
def test_a_reply_gives_a_turn_of_the_right_types(dialect):
    for dice in examples(250):
        with dice, dice.allowing(Unavailable, StepFailed, Uncertain):
            given = dice.data(*REPLIES[dialect])
            body = json.dumps(given).encode()
            if isinstance(given, list):
                body = b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in given)
            body = dice.bytes(body) if dice.random() < 0.2 else body
            turn = read_turn(dialect, Reply(200, {}, body))
            texts = [turn.text, *(t for c in turn.calls for t in (c.id, c.name, c.arguments))]
            assert all(isinstance(text, str) for text in texts)
            assert all(0 <= count < 2**53 for count in turn.usage.values())
            assert exact_json.dumps(turn)


def test_an_error_is_an_outage_or_the_requests_fault_or_in_doubt():
    for dice in examples(300):
        with dice:
            headers = {name: dice.text(HEADERS[name]) for name in dice.sample(list(HEADERS), 2)}
            status = dice.choice([200, 302, 400, 403, 413, 429, 429, 500, 503])
            with pytest.raises((Unavailable, StepFailed, Uncertain)) as caught:
                read_turn(openai_chat, Reply(status, headers, dice.json(*ERRORS)), has_files=True)
            assert 0 <= (getattr(caught.value, "retry_after", 0) or 0) <= 3600


def test_data_uris():
    uris = ["data:text/plain;name=a%20b.txt,a%20b", "data:;BASE64,-_8"]
    uris += [f"data:image/png;base64,{base64.b64encode(IMAGES[0]).decode()}"]
    for dice in examples(300):
        with dice, dice.allowing(StepFailed):
            file = files.opened(dice.data(*uris, *({"$file": u, "name": "a.csv"} for u in uris)))
            assert files.opened(exact_json.loads(exact_json.dumps(file.model_dump()))) == file


def test_the_headers_of_files():
    writer = pypdf.PdfWriter()
    writer.add_blank_page(10, 10)
    writer.write(pdf := io.BytesIO())
    for dice in examples(300):
        with dice, dice.allowing(StepFailed):
            file = File(data=dice.bytes(*IMAGES, pdf.getvalue()))
            assert file.media_type not in files.SIGNATURES or file_sizes.most_tokens(file) >= 0
