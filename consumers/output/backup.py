"""Copies one run's journal and memory to Kafka, from where a lost Redis is rebuilt."""

import asyncio

from stepline.agents.memory import stored_in
from stepline.consumers.output.outbox import Outbox
from stepline.producers.kafka import archive
from stepline.schemas.support import exact_json
from stepline.schemas.wire.events import Event
from stepline.state.journal.entries import PUBLISHED
from stepline.state.journal.journal import Journal
from stepline.tools import audit

# A task that only looked at its job again has nothing new to lose.
_ROUTINE = ("check", PUBLISHED)


class Backup:
    def __init__(self, outbox: Outbox, journal: Journal, event: Event) -> None:
        self._outbox = outbox
        self._journal = journal
        self._event = event
        self._turn = asyncio.Lock()
        self._bytes_sent = 0
        marks = (entry.index for entry in reversed(journal.history) if entry.kind == PUBLISHED)
        self._entries_sent = next(marks, 0)

    def _piece(self, data: bytes, start: int, *, is_final: bool) -> archive.Piece:
        journal = self._journal
        return archive.Piece(journal.history[0].at, journal.generation, start, len(data), is_final)

    async def save(self) -> None:
        async with self._turn:
            journal, count = self._journal, len(self._journal.raw)
            if any(e.kind not in _ROUTINE for e in journal.history[self._entries_sent : count]):
                data = archive.encode(journal.raw)
                piece = self._piece(data, self._bytes_sent, is_final=False)
                await self._outbox.journal(self._event, data, piece)
                await self._save_memory(count)
                self._bytes_sent, self._entries_sent = len(data), count

    async def _save_memory(self, count: int) -> None:
        new = self._journal.history[self._entries_sent : count]
        if stored := next(filter(None, map(stored_in, reversed(new))), None):
            await self._outbox.memory(self._event, exact_json.dumps(stored))

    async def finish(self, status: str, message: bytes) -> str:
        """Publish the task's end. Returns where its history is."""
        journal, event = self._journal, self._event
        if status == "skipped":
            place = await self._outbox.skip(event, message)
        else:
            data, trail = archive.encode(journal.raw), audit.unpublished(event, journal.history)
            piece = self._piece(data, 0, is_final=True)
            place = await self._outbox.outcome(event, message, data, piece, trail)
        await self._save_memory(len(journal.raw))
        return place
