import asyncio

import pytest

from stepline.schemas.errors import StepFailed, UnusableJournal
from stepline.state.journal.entries import Failure, Note


async def test_a_journaled_step_gives_its_result_and_does_no_work(bench):
    for result in ("first", "second"):
        work = lambda result=result: asyncio.sleep(0, result)  # noqa: E731
        assert await bench.execute(lambda work=work: bench.step("a", work)) == "first"
    assert bench.worked == ["a"]


async def test_a_journaled_failure_is_raised_again(bench):
    for reason in ("first", "second"):
        failure = Failure(path="a", cause="refused", reason=reason)
        with pytest.raises(StepFailed, match="first"):
            await bench.execute(lambda failure=failure: bench.run.note(failure))


async def test_new_work_does_not_begin_while_a_journaled_step_is_left_out(bench):
    await bench.execute(lambda: bench.step("old"))
    with pytest.raises(UnusableJournal, match="has the step 'old', but the code ran 'new'"):
        await bench.execute(lambda: bench.step("new"))
    assert bench.worked == ["old"]


async def test_a_path_that_changes_its_kind_is_noticed(bench):
    await bench.execute(lambda: bench.step("a"))
    with pytest.raises(UnusableJournal, match="as a step, not as a note"):
        await bench.execute(lambda: bench.run.note(Note(path="a")))
