import pytest

from tests.soak import conversations, story
from tests.soak.faults import WEIGHTS


@pytest.mark.timeout(600)
@pytest.mark.long
async def test_a_short_soak_with_every_kind_of_fault(tmp_path):
    report = await story.soak(tmp_path, 550, story.choose_faults(len(WEIGHTS), seed=1), seed=1)
    assert {name: ids for name, ids in report["violations"].items() if ids} == {}
    assert report["sealed_outcomes"] >= report["tasks"]
    assert report["done"]["approval"] > 0
    assert report["framework_tasks"] > 0
    assert all(report["done"][name] for name in ("signals", *conversations.TOPICS))
    assert report["done"]["rebuilds"] > 0
    assert report["done"]["erp_calls_hit"] > 0
    assert report["done"]["tool_replies_lost"] > 0
    assert report["done"]["faults_amid_writes"] > len(WEIGHTS) / 2
