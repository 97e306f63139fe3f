"""Follows a task's code through its journal, and notices when the two no longer agree.

No new work begins until the code has seen all that the journal holds. It may yet cancel that work.
"""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Callable

from stepline.schemas.errors import CodeChanged
from stepline.state.journal import Journal
from stepline.state.journal.entries import Entry, Failure, root_of

from .activity import Activity


class Replay:
    def __init__(self, journal: Journal, activity: Activity) -> None:
        self._journal = journal
        self._activity = activity
        # The first entry of each step that the code has not asked for yet, oldest first.
        self._unvisited = OrderedDict[str, Entry]()
        self._firsts: dict[str, Entry] = {}
        self._by_branch: defaultdict[str, set[str]] = defaultdict(set)
        for entry in journal:
            if (root := entry.root) and root not in self._firsts:
                self._firsts[root] = entry
                self._by_branch[entry.branch].add(root)
                if root not in journal.optional_roots:
                    self._unvisited[root] = entry
        self.is_over = not self._firsts and not journal.has_timeouts
        self._taken: dict[str, tuple[int, set[int]]] = {}
        # New work by its path, and operations that may be another branch's, each waiting to go on.
        self._held: dict[asyncio.Future[None], str] = {}
        self._undecided: dict[asyncio.Future[None], str] = {}
        self.waiters: set[asyncio.Task[None]] = set()

    @property
    def is_holding(self) -> bool:
        return bool(self._held or self._undecided)

    @property
    def next_index(self) -> float:
        """No later result may be shown to the code until it has asked for this entry's step."""
        first = None if self.is_over else next(iter(self._unvisited.values()), None)
        return first.index if first else float("inf")

    def visit(self, path: str, kind: str | None = None) -> Entry | None:
        """The journaled result, if there is one. Raises CodeChanged."""
        if self._unvisited:
            self._unvisited.pop(root_of(path), None)
        entry = self._journal.get(path)
        if entry and kind not in (None, entry.KIND) and not isinstance(entry, Failure):
            raise CodeChanged(f"has '{path}' as a {entry.KIND}, not as a {kind}")
        return entry

    def must_hold(self, path: str) -> bool:
        if not (self.is_over or self._unvisited) and len(self._activity.branches.alive) == 1:
            self.is_over = not self._journal.has_timeouts
        return not self.is_over or (bool(self._unvisited) and self._is_new(path))

    def _is_new(self, path: str) -> bool:
        return root_of(path) != "" and root_of(path) not in self._firsts

    async def hold(self, path: str) -> None:
        await self._wait(self._held, path)

    async def _wait(self, among: dict[asyncio.Future[None], str], name: str) -> None:
        task = asyncio.current_task()
        if task and not self._activity.closed:
            among[turn := self._activity.loop.create_future()] = name
            self.waiters.add(task)
            self._activity.stir()
            try:
                await turn
            finally:
                among.pop(turn, None)
                self.waiters.discard(task)

    async def number(self, name: str, branch: str, root: Callable[[int], str]) -> int:
        """Which of several equal operations this is. A branch gets the one that it had before."""
        number = self._lowest(name)
        if not self.is_over:
            first = self._firsts.get(root(number))
            if first is None or first.branch != branch:
                own, taken = self._by_branch[branch], self._taken[name][1]
                reach = len(self._firsts) + len(self._activity.branches.alive) if own else 0
                later = (n for n in range(number, number + reach) if n not in taken)
                if found := next((n for n in later if root(n) in own), None):
                    number = found
                elif first and first.format > 1:
                    await self._wait(self._undecided, name)
                    number = self._lowest(name)
        self._taken[name][1].add(number)
        return number

    def _lowest(self, name: str) -> int:
        number, taken = self._taken.get(name) or (1, set())
        while number in taken:
            taken.remove(number)
            number += 1
        self._taken[name] = (number, taken)
        return number

    def decide_one(self) -> bool:
        """No branch has come for its own, so the code has moved the operation to another branch."""
        for turn in self._undecided:
            del self._undecided[turn]
            turn.set_result(None)
            return True
        return False

    def end_if_complete(self) -> bool:
        return not self._unvisited and (not self.is_over or self.is_holding) and self.end()

    def end(self, *, is_finished: bool = False) -> bool:
        """Let new work begin. Raises CodeChanged if it would take a journaled step's place."""
        new = next(filter(self._is_new, self._held.values()), None)
        if new and self._unvisited and not is_finished:
            raise CodeChanged(
                f"has the step '{next(iter(self._unvisited))}', but the code ran '{new}'"
            )
        self.is_over = True
        for waiting in (self._undecided, self._held):
            for turn in waiting:
                turn.set_result(None)
            waiting.clear()
        return True
