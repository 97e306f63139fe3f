"""Publishes one run: its questions, audit trail and outcome, and a backup of its journal."""

import asyncio

from stepline.agents.driver import Output
from stepline.agents.memory import stored_in
from stepline.producers.kafka import archive
from stepline.schemas.support import exact_json
from stepline.schemas.wire import Event
from stepline.state.journal import Journal
from stepline.state.journal.entries import Check, Ended, Published
from stepline.state.runs import Run
from stepline.tools import audit

from .announcer import Announcer
from .outbox import Outbox

_DAY_MS = 86_400_000


class TaskOutput(Output):
    def __init__(
        self, outbox: Outbox, announcer: Announcer, journal: Journal, event: Event
    ) -> None:
        self._outbox = outbox
        self._announcer = announcer
        self._journal = journal
        self._event, self._seal = event, journal.claim.seal
        self._turn = asyncio.Lock()
        marks = (entry.index for entry in reversed(journal.history) if isinstance(entry, Published))
        self._entries_sent = next(marks, 0)
        self._bytes_sent: int | None = None

    def _bytes_on_kafka(self) -> int:
        """What earlier runs have copied, and is sure to be still there."""
        journal = self._journal
        sent = journal.history[: self._entries_sent]
        while sent and isinstance(sent[-1], Check | Published):
            sent.pop()
        if not sent or sent[-1].index < journal.this_generation[0].index:
            return 0
        # A day's first copy is whole, since retention takes the old pieces of a long wait.
        if sent[-1].at // _DAY_MS != journal.now_ms() // _DAY_MS:
            return 0
        return len(archive.encode(journal.raw[: len(sent)]))

    def _piece(self, data: bytes, start: int, *, is_final: bool) -> archive.Piece:
        journal = self._journal
        return archive.Piece(journal.history[0].at, journal.generation, start, len(data), is_final)

    async def back_up(self) -> None:
        async with self._turn:
            journal, count = self._journal, len(self._journal.raw)
            new = journal.history[self._entries_sent : count]
            # A task that only looked at its job again has nothing new to lose.
            if not all(isinstance(entry, Check | Published) for entry in new):
                data = archive.encode(journal.raw)
                start = self._bytes_on_kafka() if self._bytes_sent is None else self._bytes_sent
                piece = self._piece(data, start, is_final=False)
                await self._outbox.journal(self._event, self._seal, data, piece)
                await self._save_memory(count)
                self._bytes_sent, self._entries_sent = len(data), count

    async def _save_memory(self, count: int) -> None:
        new = self._journal.history[self._entries_sent : count]
        if stored := next(filter(None, map(stored_in, reversed(new))), None):
            await self._outbox.memory(
                self._event.record.key or b"", self._seal, exact_json.dumps(stored)
            )

    async def parked(self, run: Run) -> None:
        journal, event = self._journal, self._event
        await self._announcer.announce(run, event)
        await self._outbox.audit(event, audit.unpublished(event, journal.history))
        await self.back_up()
        if not isinstance(journal.history[-1], Published):
            await journal.append(Published(path=f"/published{len(journal.history)}"))

    async def finished(self, ended: Ended) -> str:
        journal, event, message = self._journal, self._event, ended.message.encode()
        if ended.status == "failed" and not event.delegation:  # A child's failure is its parent's.
            failed = ended.outcome
            task = failed.model_dump(include={"task_id", "generation", "event_id"})
            await self._outbox.dead_letter(
                event.record, self._seal, str(failed.cause), str(failed.reason), **task
            )
        if ended.status == "skipped":
            place = await self._outbox.skip(event, message)
        else:
            data, trail = archive.encode(journal.raw), audit.unpublished(event, journal.history)
            piece = self._piece(data, 0, is_final=True)
            place = await self._outbox.outcome(event, self._seal, message, data, piece, trail)
        return place

    async def remembered(self) -> None:
        await self._save_memory(len(self._journal.raw))
