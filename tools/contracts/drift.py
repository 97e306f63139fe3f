"""Notes how a tool's replies change, for `stepline contracts`. No value is kept."""

from collections.abc import Sequence
from typing import Any

from stepline.schemas.errors import BrokenContract, RecordsLost, Violation
from stepline.schemas.support import private
from stepline.schemas.wire import Event
from stepline.state.redis.drift import MAX_FIELDS
from stepline.state.runs import Run

from .pointers import reportable

_DEEPEST = 5
_MOST_WITHHELD = 100

Place = tuple[str, ...]


class DriftWatch:
    def __init__(self, tool: str) -> None:
        self._tool = tool
        self._seen: set[Place] = set()
        self._reported: set[str] = set()
        self._logged: set[Violation] = set()

    async def note_reply(self, run: Run, body: Any) -> None:
        places: set[Place] = set()
        _collect(body, (), places)
        if places <= self._seen or not (drift := run.journal.store.drift):
            return
        if len(self._seen) < MAX_FIELDS:
            self._seen |= places
        paths = set(map(reportable, places)) - self._reported
        if paths and len(self._reported) < MAX_FIELDS:
            await drift.note_fields(self._tool, sorted(paths)[:MAX_FIELDS])
            self._reported |= paths

    async def note_withheld(self, run: Run, event: Event, found: Sequence[Violation]) -> None:
        found = list(dict.fromkeys(found))[:_MOST_WITHHELD]
        if (new := set(found) - self._logged) and len(self._logged) < MAX_FIELDS:
            self._logged |= new
            run.log.warning("fields withheld", tool=self._tool, reason=str(BrokenContract(*new)))
        if drift := run.journal.store.drift:
            await drift.note_violation(self._tool, found, event.task_id, event.trace_id)

    async def note_violation(self, run: Run, event: Event, error: BrokenContract) -> None:
        reason = private(str(error)) if isinstance(error, RecordsLost) else str(error)
        run.log.warning("contract broken", tool=self._tool, reason=reason)
        if drift := run.journal.store.drift:
            await drift.note_violation(self._tool, error.violations, event.task_id, event.trace_id)


def _collect(value: Any, place: Place, places: set[Place]) -> None:
    if isinstance(value, dict) and len(place) < _DEEPEST:
        for key, item in value.items():
            places.add(own := (*place, key))
            if isinstance(item, (dict, list)):
                _collect(item, own, places)
    elif isinstance(value, list) and len(place) < _DEEPEST:
        each = (*place, "*")
        for item in value:
            _collect(item, each, places)
