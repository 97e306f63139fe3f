import pytest

from stepline import SteplineError
from stepline.operators.local import programs
from stepline.operators.local.programs import conda_prefix


async def test_a_program_is_fetched_inside_an_event_loop_and_again_after_a_failure(
    monkeypatch, tmp_path
):
    faults = [OSError("no route")]

    async def install(specs, prefix):
        if faults:
            raise faults.pop()
        prefix.mkdir()
        (prefix / specs[0]).touch()

    monkeypatch.setenv("STEPLINE_CACHE", str(tmp_path))
    monkeypatch.setattr(programs, "_install", install)
    with pytest.raises(SteplineError, match=r"Cannot fetch server: .*no route"):
        conda_prefix("name", ["server"])
    assert (conda_prefix("name", ["server"]) / "server").exists()
