"""Publishes a file's events, in order and in constant memory."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepline.producers import outgoing
from stepline.producers.kafka import Outgoing, Sender
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import exact_json, scratch
from stepline.tools.formats.encoding import Encoder

from . import formats
from .cells import Typing

# Kafka's usual limit, less room for the batch around the record.
MAX_RECORD_BYTES = 1024 * 1024 - 1024
_BATCH_RECORDS = 2000
_BATCH_BYTES = 8 * 1024 * 1024


@dataclass
class Source:
    """A file, and how its events become records. `key` and `id` name fields."""

    topic: str
    path: Path
    format: str
    key: str | None = None
    id: str | None = None
    batch: str = ""
    user: str | None = None
    tenant: str | None = None
    encoder: Encoder | None = None

    def records(self, *, with_ids: bool = True) -> Iterator[Outgoing]:
        is_table = self.format in ("csv", "tsv")
        codec = self.encoder.codec if self.encoder else None
        typing = Typing(codec.json_schema) if codec and is_table else None
        with scratch.database("seen (content BLOB PRIMARY KEY, times) WITHOUT ROWID") as seen:
            for line, event in formats.read_events(self.path, self.format):
                try:
                    event = typing.apply(event) if typing else event
                    value = self.encoder.encode(event) if self.encoder else event
                    event_id = self._field(event, self.id)
                    if with_ids and event_id is None:
                        event_id = self._content_id(seen, event)
                    yield self._record(event, value, event_id)
                except (ValueError, SteplineError) as error:
                    raise SteplineError(f"{self.path}:{line}: {error}") from None

    def _field(self, event: Any, name: str | None) -> Any:
        value = formats.field(event, name) if name else None
        if name and value is None:
            has = f"has: {', '.join(event)[:200]}" if isinstance(event, dict) else "is no object"
            raise ValueError(f"there is no '{name}'. The event {has}. Check the name and --format.")
        if name and (value in (None, "") or isinstance(value, dict | list)):
            raise ValueError(f"there is no text or number in '{name}'.")
        return value

    def _content_id(self, seen: scratch.Database, event: Any) -> str:
        """The same wherever the event stands in a file, yet each copy of a row has its own."""
        content = exact_json.digest(self.batch, self.user, self.tenant, event)[:24]
        (times,) = seen.execute(
            "INSERT INTO seen VALUES (?, 1) ON CONFLICT DO UPDATE SET times = times + 1 "
            "RETURNING times",
            (bytes.fromhex(content),),
        ).fetchone()
        return f"{content}-{times}"

    def _record(self, event: Any, value: Any, event_id: Any) -> Outgoing:
        who: dict[str, Any] = {"user": self.user, "tenant": self.tenant, "event_id": event_id}
        record = outgoing.event_record(self.topic, value, key=self._field(event, self.key), **who)
        if len(record.value or b"") + len(record.key or b"") > MAX_RECORD_BYTES:
            raise ValueError(f"the event is over {MAX_RECORD_BYTES} bytes. Send a reference.")
        return record


async def in_batches(records: Iterable[Outgoing], most: int) -> AsyncIterator[list[Outgoing]]:
    rest = iter(records)
    while True:
        batch, size = [], 0
        for record in itertools.islice(rest, most):
            batch.append(record)
            if (size := size + len(record.value or b"")) > _BATCH_BYTES:
                break
        if not batch:
            return
        yield batch


async def as_they_come(records: Iterable[Outgoing], most: int) -> AsyncIterator[list[Outgoing]]:
    """For a pipe, which may fall silent: what has been read never waits for what has not."""
    loop, room = asyncio.get_running_loop(), threading.Semaphore(min(most, 200))
    queue: asyncio.Queue[Outgoing | Exception | None] = asyncio.Queue()

    def read() -> None:
        end = None
        try:
            for record in records:
                room.acquire()
                loop.call_soon_threadsafe(queue.put_nowait, record)
        except Exception as error:
            end = error
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(queue.put_nowait, end)

    threading.Thread(target=read, daemon=True).start()
    while True:
        items = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
        if batch := [item for item in items if isinstance(item, Outgoing)]:
            room.release(len(batch))
            yield batch
        if isinstance(items[-1], Exception):
            raise items[-1]
        if items[-1] is None:
            return


async def publish_all(
    servers: str,
    records: Iterable[Outgoing],
    *,
    rate: float | None = None,
    is_pipe: bool = False,
    on_sent: Callable[[int], None] = lambda _: None,
) -> int:
    """Returns how many were published. An error says how many had been."""
    most = min(max(int(rate / 10), 1), _BATCH_RECORDS) if rate else _BATCH_RECORDS
    sent, unsure, next_at = 0, 0, 0.0
    try:
        async with contextlib.aclosing(Sender(servers)) as sender:
            async for batch in (as_they_come if is_pipe else in_batches)(records, most):
                if rate:
                    await asyncio.sleep(next_at - time.monotonic())
                    next_at = time.monotonic() + len(batch) / rate
                unsure = len(batch)
                await sender.send_all(batch)
                sent, unsure = sent + unsure, 0
                on_sent(len(batch))
    except (SteplineError, asyncio.CancelledError) as error:
        if not sent + unsure:
            raise SteplineError(f"{str(error) or 'Interrupted.'}\nNothing was sent.") from None
        maybe = f", the next {unsure} may have been," if unsure else ""
        raise SteplineError(
            f"{str(error) or 'Interrupted.'}\nThe first {sent} events were sent{maybe} and no "
            "others were. Publishing them again makes no second task."
        ) from None
    return sent
