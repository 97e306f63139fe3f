"""An index of the open requests in this process's memory, to search and page through them."""

import asyncio
import itertools
import re
from collections import Counter
from typing import Any, NamedTuple

from stepline.operators import reports
from stepline.operators.reports import Report
from stepline.operators.servers import Servers
from stepline.schemas.support import exact_json
from stepline.schemas.support.iterables import batched
from stepline.schemas.wire import task_ids
from stepline.state.journal import codec
from stepline.state.journal.entries import Answered
from stepline.state.store import CANCEL
from stepline.tools.writes import business_keys

FILTERS = ("agent", "tool", "kind", "group")
_SEARCHED_CHARS = 2000
_READ_AT_ONCE = 500
# A task can ask again, or be answered, with no change to Redis's index. So some are read anew.
_READ_AGAIN = 200
_BEGINS_OVER = re.compile(rb'{"v":\d+,"path":"/generation\d+","kind":"replay"').match


class _Listed(NamedTuple):
    cursor: str
    task_id: str
    labels: dict[str, str | None]
    business_key: str | None
    text: str


def _cursor(request: Report) -> str:
    return f"{request['asked_at']} {request['task_id']} {request['id']}"


def _business_key(request: Report) -> str | None:
    return request["idempotency_key"] if request["kind"] == "approval" else None


def _listed(request: Report) -> _Listed:
    names = [request[name] or "" for name in ("task_id", "event_id", "key", "tool")]
    values = (exact_json.dumps(request[name]).decode() for name in ("arguments", "event"))
    text = " ".join([*names, *(value[:_SEARCHED_CHARS] for value in values)]).casefold()
    labels = {name: request[name] for name in FILTERS}
    return _Listed(_cursor(request), request["task_id"], labels, _business_key(request), text)


class Inbox:
    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        # By task: when it began to ask, and what. Those that were read longest ago come first.
        self._tasks: dict[str, tuple[int, list[_Listed]]] = {}
        self._refreshing = asyncio.Lock()

    async def refresh(self) -> None:
        async with self._refreshing:
            store = self._servers.store
            found = [await store.indexes(i).oldest("asking", 0) for i in await store.agents()]
            asking = {task_id: at for at, task_id in itertools.chain(*found)}
            self._tasks = {t: own for t, own in self._tasks.items() if asking.get(t) == own[0]}
            due = [*itertools.islice(self._tasks, _READ_AGAIN), *asking.keys() - self._tasks.keys()]
            for batch in batched(due, _READ_AT_ONCE):
                stored = await asyncio.gather(*(store.read(t, last_entry=0) for t in batch))
                for task_id, task in zip(batch, stored, strict=True):
                    self._tasks.pop(task_id, None)
                    asked = reports.requests_of(task) if task else []
                    self._tasks[task_id] = (asking[task_id], list(map(_listed, asked)))

    def _all(self) -> list[_Listed]:
        return [item for _, own in self._tasks.values() for item in own]

    async def page(self, search: str, labels: dict[str, str], after: str, limit: int) -> Report:
        """Oldest first. Each word of `search` must be in the IDs, key, arguments or event."""
        await self.refresh()
        words = search.casefold().split()
        while True:
            everything = matching = self._all()
            for name, wanted in labels.items():
                matching = [item for item in matching if item.labels[name] == wanted]
            for word in words:
                matching = [item for item in matching if word in item.text]
            later = sorted(item for item in matching if item.cursor > after)
            tasks = dict.fromkeys(item.task_id for item in later[:limit])
            found = itertools.chain(*await asyncio.gather(*map(self._read, tasks)))
            still_open = {_cursor(request): request for request in found}
            if all(item.cursor in still_open for item in later[:limit]):
                break
        return {
            "total": len(everything),
            "matching": len(matching),
            "earlier": len(matching) - len(later),
            "choices": {
                name: sorted(filter(None, {item.labels[name] for item in everything}))
                for name in FILTERS
            },
            "requests": await self.with_their_kin(
                [still_open[i.cursor] | {"cursor": i.cursor} for i in later[:limit]]
            ),
            "next": later[limit - 1].cursor if len(later) > limit else None,
        }

    async def _read(self, task_id: str) -> list[Report]:
        store = self._servers.store
        stored, where = await store.read(task_id, last_entry=0), await store.locate(task_id)
        requests = await reports.open_requests(store, stored, where) if stored else []
        if task_id in self._tasks:
            self._tasks[task_id] = (self._tasks[task_id][0], list(map(_listed, requests)))
        return requests

    async def with_their_kin(self, requests: list[Report]) -> list[Report]:
        """Adds who else asks for the same write, by its business key, and who has made it."""
        keys = set(filter(None, map(_business_key, requests)))
        sharing = Counter(i.business_key for i in self._all()) if keys else Counter()
        users = await asyncio.gather(*(business_keys.user_of(self._servers.store, k) for k in keys))
        used_by = dict(zip(keys, users, strict=True))
        return [
            request
            | {
                "same_write_requests": max(sharing[key] - 1, 0) if key else 0,
                "same_write_by": used_by[key] if key else None,
            }
            for request, key in zip(requests, map(_business_key, requests), strict=True)
        ]

    async def standing(self, task_id: str) -> Report:
        """A task's open requests, and what became of the others."""
        if (stored := await self._servers.store.read(task_ids.check(task_id))) is None:
            return {"status": "forgotten", "requests": [], "decisions": {}}
        # A rerun starts over, and may ask under the same IDs.
        current = itertools.takewhile(lambda raw: not _BEGINS_OVER(raw), reversed(stored.entries))
        answers = (codec.decode(raw, 1) for raw in current if b'"answer"' in raw)
        decisions: dict[str, Any] = {e.parent: e.value for e in answers if isinstance(e, Answered)}
        decisions |= {name: exact_json.loads(raw) for name, raw in stored.signals.items()}
        return {
            "status": "cancelled" if CANCEL in stored.signals else stored.snapshot.status,
            "requests": await self.with_their_kin(await self._read(task_id)),
            "decisions": decisions,
        }
