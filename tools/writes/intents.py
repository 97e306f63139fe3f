"""What the journal knows about the attempts to send one write.

PATH/intentN   about to be sent; stored before any byte leaves
PATH/unsentN   attempt N certainly had no effect
PATH/doubtN    sending is over, and attempts up to N may have had an effect
PATH/absentN   a lookup or a person found that no attempt up to N had an effect
"""

from typing import TypeVar

from stepline.state.journal import Journal
from stepline.state.journal.entries import Absent, Entry, Finding, Intent, KeyHolder, Unsent

E = TypeVar("E", bound=Entry)


class Intents:
    def __init__(self, journal: Journal, path: str) -> None:
        self._journal = journal
        self._path = path

    @property
    def count(self) -> int:
        return self._journal.count(f"{self._path}/intent")

    def path(self, mark: str, number: int | None = None) -> str:
        return f"{self._path}/{mark}{number or self.count}"

    def get(self, kind: type[E], number: int | None = None) -> E | None:
        return self._journal.find(self.path(kind.KIND, number), kind)

    @property
    def doubtful(self) -> list[Intent]:
        """The attempts that may have had an effect, oldest first."""
        found = []
        for number in range(self.count, 0, -1):
            if self.get(Absent, number):
                break
            if not self.get(Unsent, number) and (intent := self.get(Intent, number)):
                found.append(intent)
        return found[::-1]

    def unsettled(self) -> bool:
        """Whether the write may have happened and has no result."""
        journal = self._journal
        has_result = journal.get(self._path) or journal.get(f"{self._path}/job")
        return bool(self.doubtful) and not has_result

    @property
    def inherited(self) -> KeyHolder | None:
        """The other task and its arguments, if the doubt came with a business key."""
        return next((intent.inherited for intent in self.doubtful[::-1]), None)

    async def add(self, intent: Intent, replicas: int) -> None:
        intent.path = self.path("intent", self.count + 1)
        await self._journal.append(intent, replicas=replicas)

    async def mark(self, kind: type[Finding], reason: str) -> Finding:
        return await self._journal.append(kind(path=self.path(kind.KIND), reason=reason))


def unknown_writes(journal: Journal) -> list[str]:
    """The paths of writes that may have happened and have no result."""
    paths = {intent.parent for intent in journal.all(Intent)}
    return sorted(path for path in paths if Intents(journal, path).unsettled())
