"""Publishes a file's events, in order and in constant memory."""

import asyncio
import contextlib
import itertools
import pickle
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from stepline.producers import outgoing
from stepline.producers.kafka import Outgoing, Sender
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import exact_json
from stepline.schemas.wire.events import EVENT_ID_HEADER
from stepline.tools.formats.encoding import Encoder

from . import formats
from .cells import Typing
from .copies import Copies

# Kafka's usual limit, less room for the batch around the record.
MAX_RECORD_BYTES = 1024 * 1024 - 1024
_BATCH_RECORDS = 4000
_BATCH_BYTES = 8 * 1024 * 1024

# A key and a value, and either the event's own ID or the hash of its content.
Draft = tuple[bytes | None, bytes, bytes | None, str]
R = TypeVar("R", Draft, Outgoing)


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

    def __post_init__(self) -> None:
        self._who = outgoing.event_record("", b"", user=self.user, tenant=self.tenant).headers

    def drafts(self) -> Iterator[Draft]:
        is_table = self.format in ("csv", "tsv")
        codec = self.encoder.codec if self.encoder else None
        typing = Typing(codec.json_schema) if codec and is_table else None
        for line, event in formats.read_events(self.path, self.format):
            try:
                yield self._draft(typing.apply(event) if typing else event)
            except (ValueError, SteplineError) as error:
                raise SteplineError(f"{self.path}:{line}: {error}") from None

    def records(self, drafts: Iterable[Draft], copies: Copies) -> Iterator[Outgoing]:
        with copies.counting() as number_of:
            for key, value, event_id, content in drafts:
                # The same wherever the event stands in a file, yet each copy of a row has its own.
                event_id = event_id or f"{content}-{number_of(content)}".encode()
                yield Outgoing(self.topic, key, value, [(EVENT_ID_HEADER, event_id), *self._who])

    @contextlib.contextmanager
    def checked(self) -> Iterator[tuple[int, Iterator[Outgoing]]]:
        """Reads the whole file first, so that a bad line stops it before anything is sent."""
        copies, count, drafts = Copies(), 0, self.drafts()
        with tempfile.TemporaryFile() as spool:
            while batch := next(_batches(drafts, _BATCH_RECORDS), None):
                count += len(batch)
                copies.expect(content for *_, content in batch if content)
                pickle.dump(batch, spool)
            spool.seek(0)
            # A new schema gets its ID from the registry only once the file is known to be good.
            yield count, self.records(self.drafts() if self.encoder else _read(spool), copies)

    def _field(self, event: Any, name: str | None) -> Any:
        value = formats.field(event, name) if name else None
        if value and type(value) is str:
            return value
        if name and value is None:
            has = f"has: {', '.join(event)[:200]}" if isinstance(event, dict) else "is no object"
            raise ValueError(f"there is no '{name}'. The event {has}. Check the name and --format.")
        if name and (value in (None, "") or isinstance(value, dict | list)):
            raise ValueError(f"there is no text or number in '{name}'.")
        return value

    def _draft(self, event: Any) -> Draft:
        value = self.encoder.encode(event) if self.encoder else exact_json.dumps(event)
        event_id = outgoing.label("event ID", self._field(event, self.id)) if self.id else None
        key = outgoing.label("key", self._field(event, self.key)) if self.key else None
        if len(value) + len(key or b"") > MAX_RECORD_BYTES:
            raise ValueError(f"the event is over {MAX_RECORD_BYTES} bytes. Send a reference.")
        content = "" if event_id else exact_json.digest(self.batch, self.user, self.tenant, event)
        return key, value, event_id, content[:24]


def _batches(rest: Iterator[R], most: int) -> Iterator[list[R]]:
    """Of drafts or records. Both have their value third from the end."""
    while True:
        batch, size = [], 0
        for record in itertools.islice(rest, most):
            batch.append(record)
            if (size := size + len(record[-3] or b"")) > _BATCH_BYTES:
                break
        if not batch:
            return
        yield batch


def _read(spool: IO[bytes]) -> Iterator[Draft]:
    with contextlib.suppress(EOFError):
        while True:
            yield from pickle.load(spool)


async def in_batches(records: Iterable[Outgoing], most: int) -> AsyncIterator[list[Outgoing]]:
    for batch in _batches(iter(records), most):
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
                await sender.send_in_bulk(batch)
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
