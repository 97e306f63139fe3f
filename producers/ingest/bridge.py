"""Copies one stream to its topic. The cursor is saved only after Kafka's acknowledgement."""

import asyncio
import contextlib
import random
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from stepline.producers import outgoing
from stepline.producers.kafka import Outgoing, Sender
from stepline.schemas import errors
from stepline.schemas.definitions.ingest import Stream
from stepline.schemas.support import clock, exact_json, log, templates
from stepline.schemas.wire.messages import Gap
from stepline.state.store import Store
from stepline.tools.contracts.pointers import find

from . import feeds
from .feeds import Message

_BUFFERED = 200
_MOST_COUNTED = 10_000
_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 30
# The `cursor`, the last `sequence` number, and whether the stream has ever `spoken`.
Place = dict[str, Any]


def gaps_topic(stream: Stream) -> str:
    return f"{stream.topic}.gaps"


class Bridge:
    """Serves one holder of the stream's lease."""

    def __init__(self, name: str, stream: Stream, store: Store, sender: Sender) -> None:
        self._name = name
        self._stream = stream
        self._store = store
        self._sender = sender
        self._log = log.bind(stream=name)
        self._queue: asyncio.Queue[tuple[Outgoing, Place | None]] = asyncio.Queue(_BUFFERED)
        self._place: Place = {"cursor": None, "sequence": None, "spoken": False}
        # Equal events under one cursor are told apart by counting them.
        self._copies: Counter[str] = Counter()

    async def run(self) -> None:
        saved = await self._store.get(f"stream:{self._name}")
        self._place |= exact_json.loads(saved or b"{}")
        async with asyncio.TaskGroup() as group:
            reading = group.create_task(self._keep_reading())
            await self._keep_sending(saved)
            reading.cancel()

    async def _keep_sending(self, saved: bytes | None) -> None:
        """Returns if another process has moved the cursor."""
        queue = self._queue
        while True:
            batch = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
            await self._send([record for record, _ in batch])
            if places := [place for _, place in batch if place]:
                place = exact_json.dumps(places[-1])
                name = f"stream:{self._name}"
                # If Redis has lost the cursor, it is stored anew.
                now = await self._store.swap(name, saved, place)
                if (saved := now or await self._store.swap(name, None, place)) != place:
                    return

    async def _send(self, records: list[Outgoing]) -> None:
        while True:
            try:
                await self._sender.send_all(records)
                return None
            except errors.Unavailable as error:
                self._log.warning("paused", service="kafka", reason=str(error))
                await asyncio.sleep(1)
            except errors.TooLarge as error:
                if len(records) == 1:
                    return await self._send([self._gap(f"{error}.")])
                for record in records:
                    await self._send([record])
                return None

    async def _keep_reading(self) -> None:
        delay = _FIRST_RETRY_SECONDS
        while True:
            started, place = time.monotonic(), self._place
            try:
                await self._read_connection()
            except errors.CursorRefused as error:
                gap = self._gap(f"It cannot go on from the cursor: {error}. It starts afresh.")
                self._place = self._place | {"cursor": None, "spoken": False}
                await self._queue.put((gap, self._place))
            except errors.Disconnected as error:
                self._log.warning("disconnected", reason=str(error))
            worked = self._place != place or time.monotonic() - started > _LAST_RETRY_SECONDS
            delay = _FIRST_RETRY_SECONDS if worked else min(2 * delay, _LAST_RETRY_SECONDS)
            await asyncio.sleep(delay * random.uniform(0.5, 1))

    async def _read_connection(self) -> None:
        stream, is_first = self._stream, True
        self._copies.clear()
        async with contextlib.aclosing(feeds.messages(stream, self._place["cursor"])) as source:
            async for message in source:
                if is_first:
                    is_first, place = False, self._place
                    self._log.info("connected")
                    if place["spoken"] and place["cursor"] is None and not stream.sequence:
                        reason = "It was disconnected, and has no cursor to go on from."
                        await self._queue.put((self._gap(reason), None))
                if message.text.strip() in stream.ignore:
                    continue
                records = list(self._records(message))
                # Only a whole message moves the cursor.
                for number, record in enumerate(records, 1):
                    await self._queue.put((record, self._place if number == len(records) else None))

    def _records(self, message: Message) -> Iterator[Outgoing]:
        stream = self._stream
        try:
            whole = exact_json.loads(message.text)
        except errors.JsonError:
            # Its agents will make a dead letter of it, with these bytes.
            yield Outgoing(stream.topic, None, message.text.encode(errors="replace"))
            return
        part = whole if stream.split is None else find(whole, stream.split)
        for event in part if stream.split is not None and isinstance(part, list) else [whole]:
            variables = {"event": event, "message": whole, "name": message.name}
            try:
                if outgoing.by_rules({"filter": stream.filter}, variables).get("filter", True):
                    yield from self._event(event, variables, message.id)
                elif stream.sequence:
                    with contextlib.suppress(errors.SteplineError):  # A heartbeat has no number.
                        yield from self._count(variables)
            except errors.SteplineError as error:
                reason = f"An event is published without its key and ID. {error}"
                yield self._gap(reason)
                yield outgoing.event_record(stream.topic, event)

    def _event(self, event: Any, variables: dict[str, Any], sse_id: str) -> Iterator[Outgoing]:
        stream, before = self._stream, self._place["cursor"]
        rules = {name: getattr(stream, name) for name in ("id", "key", "cursor", "sequence")}
        found = outgoing.by_rules(rules, variables)
        cursor, event_id = found.get("cursor", sse_id or before), found.get("id")
        if event_id is None and (where := found.get("sequence", cursor)) is not None:
            event_id = (
                f"{templates.as_text(where)[:200]}-{exact_json.digest(self._name, event)[:12]}"
            )
            if cursor != before or len(self._copies) > _MOST_COUNTED:
                self._copies.clear()
            if not stream.sequence:
                self._copies[event_id] += 1
                event_id += f"-{self._copies[event_id]}"
        record = outgoing.event_record(stream.topic, event, key=found.get("key"), event_id=event_id)
        yield from self._count(variables) if stream.sequence else ()
        self._place = self._place | {"cursor": cursor, "spoken": True}
        yield record

    def _count(self, variables: dict[str, Any]) -> Iterator[Outgoing]:
        number = outgoing.by_rules({"sequence": self._stream.sequence}, variables)["sequence"]
        if type(number) is not int:
            raise errors.SteplineError("The rule for sequence gave no whole number.")
        last = number if self._place["sequence"] is None else self._place["sequence"]
        if number > last + 1:
            missing = {"first_missing": last + 1, "last_missing": number - 1}
            yield self._gap("The source left these numbers out.", **missing)
        # With a cursor, a lower number is a repeat. Without one, the source has started afresh.
        is_repeat = number < last and self._place["cursor"] is not None
        self._place = self._place | {"sequence": last if is_repeat else number}

    def _gap(self, reason: str, **numbers: Any) -> Outgoing:
        self._log.error("gap", reason=reason, **numbers)
        details = {"at": clock.to_text(clock.now_ms()), "after_cursor": self._place["cursor"]}
        gap = Gap(stream=self._name, reason=reason, **details, **numbers)
        return Outgoing(gaps_topic(self._stream), self._name.encode(), exact_json.dumps(gap))
