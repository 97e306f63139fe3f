import pytest

from stepline.schemas.support.logs import SILENT
from stepline.state.journal.entries import StepResult
from stepline.state.journal.journal import Journal
from stepline.state.memory_store import MemoryStore
from stepline.state.runs.run import Run
from stepline.state.store import Claim, Snapshot, StoredTask


class Bench(MemoryStore):
    """Runs code on one journal as often as a test likes, with a clock that the test sets."""

    def __init__(self):
        super().__init__(StoredTask(Snapshot("task"), []))
        self.now, self.worked = 1000, []

    def now_ms(self):
        return self.now

    async def execute(self, code):
        claim = Claim("task", "worker", "token", 1)
        journal = Journal(self, claim, await self.claim(claim, 0))
        journal.load()
        self.run = Run(journal, SILENT, None)
        return await self.run.execute(code())

    async def step(self, path, work=None):
        async def record():
            value = await work() if work else None
            self.worked.append(path)
            return await self.run.record(StepResult(path=path, value=value))

        return (await self.run.step(path, StepResult, record)).value


@pytest.fixture
def bench():
    return Bench()
