import asyncio
import json

import pytest

from stepline.state.journal import codec
from stepline.state.journal.entries import StepResult
from stepline.state.journal.journal import Journal
from tests.state.test_store import admit


@pytest.mark.parametrize("store_url", ["redis"], indirect=True)
async def test_the_copy_for_kafka_has_an_entry_whose_append_was_cancelled(store):
    held, claimed = await admit(store)
    journal = Journal(store, held, claimed)
    cancelled = asyncio.create_task(journal.append(StepResult(path="first", value=1)))
    await asyncio.sleep(0)
    cancelled.cancel()
    await store.read(held.task_id)
    await journal.append(StepResult(path="second", value=2))
    assert journal.raw == (await store.read(held.task_id)).entries
    assert len(journal.raw) == 3


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("model", {"model": "m", "sent": {}, "text": "", "calls": [{"id": 7, "name": "f"}]}),
        ("outcome", {"status": "failed", "step": None, "message": "{}"}),
        ("intent", {"arguments": {}, "key": "k", "send_by": 1, "business_key": 60}),
        ("fit", {"list": "event", "count": 1, "as": "whole"}),
        ("page", {"data": None, "done_by": "other"}),
    ],
)
def test_an_entry_of_the_first_format_is_read_whole(kind, value):
    raw = json.dumps({"v": 1, "path": "p", "kind": kind, "at": 1, "value": value}).encode()
    assert json.dumps(codec.value_of(codec.decode(raw))) == json.dumps(value)
