"""Whatever the parsers that we wrote are given, they give a result or an error of their own."""

import contextlib
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from stepline import Agent, SteplineError
from stepline.agents.models import anthropic_messages, openai_chat, openai_responses
from stepline.agents.models.routes import read_turn
from stepline.producers.files import formats
from stepline.producers.files.cells import Typing
from stepline.producers.kafka import archive
from stepline.schemas.errors import BadEvent, Uncertain, UnusableJournal
from stepline.schemas.support import exact_json
from stepline.schemas.wire.events import Intake
from stepline.schemas.wire.records import Record
from stepline.state.journal import codec
from stepline.state.journal.entries import StepResult
from stepline.tools.downstream.statuses import retry_after
from stepline.tools.downstream.transport import Reply

KEYS = """
    id source type specversion data data_base64 choices message content tool_calls function name
    arguments usage error finish_reason stop_reason text tool_use input delta index v path kind at
    value traceparent user
"""
WORDS = st.sampled_from(KEYS.split())
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=5),
    max_leaves=12,
)
DOCUMENTS = JSON.map(lambda value: json.dumps(value).encode())
BYTES = (
    st.binary(max_size=40)
    | DOCUMENTS
    | st.builds(lambda d, n: d[:n], DOCUMENTS, st.integers(0, 60))
)
NAMES = [
    "content-type",
    "ce_specversion",
    "ce_id",
    "ce_source",
    "ce_type",
    "traceparent",
    "stepline-user",
    "stepline-event-id",
]
HEADERS = st.lists(
    st.tuples(st.sampled_from(NAMES), st.binary(max_size=9) | st.just(b"application/cloudevents"))
)
INTAKE = Intake("a", Agent(topics=["t"], instructions="x", model="openai:m"))


@given(st.sampled_from([b"", b"\0\0\0\0\1"]), BYTES, HEADERS, st.none() | st.binary(max_size=9))
def test_records(frame, value, headers, key):
    with contextlib.suppress(BadEvent):
        event = INTAKE.read(Record("t", 0, 0, 0, key, frame + value, headers))
        assert len(event.trace_id) == 32
        assert exact_json.loads(exact_json.dumps(event.data)) == event.data


@given(
    st.sampled_from([openai_chat, openai_responses, anthropic_messages]),
    st.sampled_from([200, 400, 500]),
    st.lists(BYTES, min_size=1, max_size=3),
    st.booleans(),
)
def test_model_replies(dialect, status, parts, is_stream):
    body = b"".join(b"data: %b\n\n" % part for part in parts) if is_stream else parts[0]
    with contextlib.suppress(SteplineError, Uncertain):
        assert exact_json.dumps(read_turn(dialect, Reply(status, {}, body)))


@settings(max_examples=300)
@given(st.sampled_from(formats.FORMATS), BYTES | st.text(',;\t"\r\n a1#\0\ufeff').map(str.encode))
def test_files(tmp_path_factory, format, content):
    (path := tmp_path_factory.getbasetemp() / "fuzzed").write_bytes(content)
    with contextlib.suppress(SteplineError):
        assert all(exact_json.dumps(event) for _, event in formats.read_events(path, format))


@given(st.text("0123456789+-.,eE ٣", max_size=8))
def test_a_cell_is_a_number_only_if_it_means_that_number(cell):
    with contextlib.suppress(ValueError):
        for number in Typing({"properties": {"n": {"type": "number"}}}).apply({"n": cell}).values():
            assert number == float(cell)


@given(BYTES)
def test_journal_entries(raw):
    with contextlib.suppress(UnusableJournal):
        assert codec.encode(codec.decode(raw, 1))


@given(
    st.lists(
        JSON.filter(lambda v: "N" not in json.dumps(v) and "Inf" not in json.dumps(v)),
        min_size=1,
        max_size=3,
    ),
    st.integers(1, 50),
)
def test_a_journal_in_pieces_of_any_size_comes_back_whole(values, size):
    entries = [codec.encode(StepResult(path="p", value=value)) for value in values]
    data = archive.encode(entries)
    records = archive.records("t", "task", data, archive.Piece(1, 1, 0, len(data), True), size)
    assert archive.decode(b"".join(record.value for record in records)) == entries


@given(
    st.text(max_size=40) | st.builds("1 Oct {} 00:00:00 +{}".format, st.integers(), st.integers())
)
def test_retry_after(header):
    assert 0 <= (retry_after(header) or 0) <= 3600
