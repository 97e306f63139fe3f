"""Named messages to one task. Those of one name are taken in the order in which they came."""

import asyncio
import itertools
import re

from stepline.schemas.support import clock, exact_json
from stepline.state.journal.entries import Entry, Json, StepResult
from stepline.state.runs import Run, Wait

from .peers import Peers

PATH = "signal@"
NAME = re.compile(r"\w[\w.:-]{0,99}")
BAD_NAME = "A signal's name has up to 100 letters, digits, '_', '.', ':' and '-'."
SENT = "signal:"


def stored_name(name: str, generation: int, number: int) -> str:
    return f"{SENT}{generation}:{name}:{number}"


class Signals:
    def __init__(self, run: Run, peers: Peers) -> None:
        self._run = run
        self._peers = peers
        self._taking = asyncio.Lock()

    async def receive(self, path: str, name: str, seconds: float | None) -> Entry:
        """The work of a step whose value is the signal, or None if none came in time."""
        run, journal = self._run, self._run.journal
        for earlier in reversed(journal.before_replay):
            if earlier.path == path and isinstance(earlier, StepResult):
                repeat = earlier.value and earlier.value | {"number": 0}
                return await run.record(StepResult(path=path, value=repeat))
        until = None if seconds is None else await run.waiting.deadline(f"{path}/timer", seconds)
        is_over = until is not None and journal.now_ms() >= until
        async with self._taking:
            signal = await self._next(name, look_again=is_over)
            is_late = signal and until and seconds and clock.from_text(signal["at"]) > until
            if signal or is_over:
                return await run.record(StepResult(path=path, value=None if is_late else signal))
        await run.waiting.park(Wait(f"waiting for the signal '{name}'", until))

    async def give_back(self, path: str) -> None:
        """The signal of a cancelled wait is left for the next one."""
        journal = self._run.journal
        entry = journal.find(path, StepResult)
        if entry and entry.value and not journal.is_abandoned(path):
            await self._run.abandon(path, self._taking)

    async def _next(self, name: str, *, look_again: bool) -> Json | None:
        journal = self._run.journal
        steps = (e for e in journal.this_generation if isinstance(e, StepResult) and e.value)
        own = (
            e.value for e in steps if e.path.startswith(PATH) and not journal.is_abandoned(e.path)
        )
        taken = {value["number"] for value in own if value["name"] == name}
        number = next(n for n in itertools.count(1) if n not in taken)
        wanted, sent = stored_name(name, journal.generation, number), journal.signals
        # One that came since the task was claimed would otherwise only wake it when it parks.
        if wanted not in sent and look_again:
            stored = await self._peers.look_at(journal.claim.task_id)
            sent = stored.signals if stored else {}
        if wanted not in sent:
            return None
        signal = exact_json.loads(sent[wanted])
        return {"name": name, "number": number} | {k: signal[k] for k in ("data", "by", "at")}
