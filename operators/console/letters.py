"""An index of the dead letters in this process's memory. Each is read from Kafka only once."""

import asyncio
import itertools
from collections import Counter

from aiokafka import TopicPartition

from stepline.operators import dead_letters
from stepline.operators.dead_letters import Letter
from stepline.operators.servers import Servers
from stepline.schemas.support.iterables import batched

_KEPT = ("id", "at", "agent", "cause", "position", "task_id", "event_id", "generation", "event")
_REASON_CHARS = 300
_CHECKED_AT_ONCE = 500


class Letters:
    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._read_to: dict[TopicPartition, int] = {}
        # By what they are about. Those that were checked longest ago come first.
        self._letters: dict[tuple[str, str], Letter] = {}
        self._refreshing = asyncio.Lock()
        self._erasures_seen = 0

    async def refresh(self) -> None:
        """Others redrive letters too, so each refresh checks some again."""
        async with self._refreshing:
            vault = self._servers.store.vault
            await vault.refresh()
            if self._erasures_seen != vault.erasures_seen:
                self._erasures_seen, self._letters, self._read_to = vault.erasures_seen, {}, {}
            await self._check(list(itertools.islice(self._letters.values(), _CHECKED_AT_ONCE)))
            for agent_id, facts in (await self._servers.agents()).items():
                await self._read_new(agent_id, facts["kafka"]["dead_letters"])

    async def _read_new(self, agent_id: str, topic: str) -> None:
        reader = await self._servers.reader()
        for tp, offsets in (await reader.bounds([topic])).items():
            start = self._read_to.get(tp, 0)
            start = start if start <= offsets.stop else 0  # The topic was made anew.
            self._letters = {
                name: letter
                for name, letter in self._letters.items()
                if letter["from"] != tp or offsets.start <= letter["offset"] < start
            }
            async for batch in reader.scan({tp: range(max(start, offsets.start), offsets.stop)}):
                new = []
                for whole in await dead_letters.letters_in(self._servers, agent_id, batch):
                    key = (whole["record"] or {}).get("key")
                    more = {"reason": whole["reason"][:_REASON_CHARS], "key": key}
                    more |= {"from": tp, "offset": int(whole["id"].rpartition(":")[2])}
                    new.append({name: whole[name] for name in _KEPT} | more)
                await self._check([x for x in new if _name(x) not in self._letters])
                self._read_to[tp] = batch[-1].offset + 1 if batch else self._read_to.get(tp, 0)

    async def _check(self, letters: list[Letter]) -> None:
        for batch in batched(letters, _CHECKED_AT_ONCE):
            states = await asyncio.gather(*(dead_letters.is_open(self._servers, x) for x in batch))
            for letter, letter["is_open"] in zip(batch, states, strict=True):
                self._letters.pop(_name(letter), None)
                self._letters[_name(letter)] = letter

    async def page(self, search: str, labels: dict[str, str], after: str, limit: int) -> Letter:
        """The open ones, newest first."""
        await self.refresh()
        words = search.casefold().split()
        while True:
            everything = [letter for letter in self._letters.values() if letter["is_open"]]
            matching = [x for x in everything if labels.items() <= x.items()]
            for word in words:
                matching = [letter for letter in matching if word in _text(letter)]
            later = [letter for letter in matching if not after or _cursor(letter) < after]
            later.sort(key=_cursor, reverse=True)
            await self._check(later[:limit])
            if all(letter["is_open"] for letter in later[:limit]):
                break
        groups = Counter((letter["agent"], letter["cause"]) for letter in everything)
        return {
            "groups": [
                {"agent": agent, "cause": cause, "count": count}
                | {"can_redrive": dead_letters.can_redrive(cause)}
                for (agent, cause), count in groups.most_common()
            ],
            "matching": len(matching),
            "earlier": len(matching) - len(later),
            "letters": list(map(_shown, later[:limit])),
            "next": _cursor(later[limit - 1]) if len(later) > limit else None,
        }

    def about(self, position: dict[str, object]) -> str | None:
        """The ID of the letter for the record at this place."""
        return next((x["id"] for x in self._letters.values() if x["position"] == position), None)


def _name(letter: Letter) -> tuple[str, str]:
    return letter["agent"], letter["event"]


def _cursor(letter: Letter) -> str:
    return f"{letter['at']} {letter['offset']:019} {letter['id']}"


def _text(letter: Letter) -> str:
    names = ("id", "event_id", "task_id", "key", "reason")
    return " ".join(str(letter[name]) for name in names if letter[name]).casefold()


def _shown(letter: Letter) -> Letter:
    names = ("id", "at", "agent", "cause", "reason", "position", "task_id", "event_id")
    return {n: letter[n] for n in names} | {
        "can_redrive": dead_letters.can_redrive(letter["cause"])
    }
