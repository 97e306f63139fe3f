import base64
import json

import pytest

from stepline import Agent
from stepline.schemas.errors import BadEvent
from stepline.schemas.wire.events import Intake
from stepline.schemas.wire.records import Record
from tests.support.handlers import echo

ATTRIBUTES = {"specversion": "1.0", "id": "7", "source": "/desk", "type": "ticket.opened"}
STRUCTURED = [("Content-Type", b"Application/CloudEvents+json; charset=utf-8")]


def read(value, headers=(), key=b"k", timestamp=1, **agent):
    value = value if isinstance(value, bytes) else json.dumps(value).encode()
    intake = Intake("a", Agent(topics=["t"], handler=echo, **agent))
    return intake.read(Record("t", 0, 5, timestamp, key, value, headers))


def test_every_form_of_one_cloudevent_is_the_same_task():
    data = {"text": "Hello"}
    encoded = base64.b64encode(json.dumps(data).encode()).decode()
    events = [
        read(data, [(f"ce_{name}", value.encode()) for name, value in ATTRIBUTES.items()]),
        read(ATTRIBUTES | {"data": data}, STRUCTURED),
        read(ATTRIBUTES | {"data": data}, event_id="/absent"),
        read(ATTRIBUTES | {"data_base64": encoded}, STRUCTURED),
    ]
    assert [(event.id, event.data) for event in events] == [("7", data)] * 4
    assert len({event.task_id for event in events}) == 1
    assert read(ATTRIBUTES | {"source": "/other"}).task_id != events[0].task_id


@pytest.mark.parametrize(
    "value", [[ATTRIBUTES], ATTRIBUTES | {"id": ""}, ATTRIBUTES | {"data_base64": "…"}]
)
def test_a_broken_cloudevent_is_named_as_such(value):
    with pytest.raises(BadEvent) as caught:
        read(value, STRUCTURED)
    assert caught.value.cause == "bad_cloudevent"


def test_a_recreated_topic_is_not_taken_for_duplicates():
    first = read({"n": 1}).task_id
    assert first == read({"n": 1}).task_id
    assert first not in (read({"n": 2}).task_id, read({"n": 1}, timestamp=2).task_id)


def test_an_id_can_be_several_fields_and_belongs_to_its_key():
    event = read({"order": 12, "line": {"n": "a"}}, event_id=["/order", "/line/n"])
    assert event.id == '["12","a"]'
    assert (
        len({read({"id": 1}, key=key, event_id="/id").task_id for key in (b"a", b"b", None)}) == 3
    )


@pytest.mark.parametrize(
    "value", [{}, {"id": None}, {"id": ""}, {"id": {}}, {"id": "x" * 2000}, "id"]
)
def test_an_unusable_id_is_a_bad_event(value):
    with pytest.raises(BadEvent) as caught:
        read(value, event_id="/id")
    assert caught.value.cause == "bad_event_id"


def test_a_filter_runs_before_the_schema_and_may_be_a_function():
    schema = {"required": ["amount"], "properties": {"amount": {"multipleOf": 0.01}}}
    assert read({}, key=b"skip", filter=lambda key: key != "skip", event_schema=schema) is None
    assert read(b'{"amount": 19.90}', filter="event.amount > 19", event_schema=schema)


def test_a_byte_order_mark_is_ignored():
    assert read(b'\xef\xbb\xbf{"n": 1}').data == {"n": 1}
