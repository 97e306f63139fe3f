import asyncio

import pytest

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
