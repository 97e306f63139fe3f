"""Sends a task a signal or a cancellation, with a copy on Kafka that outlives Redis."""

import contextlib
import itertools
import os
from typing import Any

from stepline.agents.relatives import signals
from stepline.agents.stored_tasks import stored_event
from stepline.consumers.recovery import orders
from stepline.schemas.errors import Erased, JsonError, SteplineError, UnusableJournal
from stepline.schemas.support import clock, exact_json, secrets
from stepline.schemas.wire import task_ids
from stepline.state.journal import codec
from stepline.state.store import CANCEL, UNFINISHED, StoredTask

from . import reports
from .servers import Servers

_MOST_BYTES = 256 * 1024
_MOST_SIGNALS = 1000


async def cancel(servers: Servers, task_id: str, by: str, reason: str) -> None:
    stored = await servers.store.read(task_ids.check(task_id), last_entry=0)
    request = {"by": by, "reason": reason}
    if await servers.store.signal(task_id, CANCEL, exact_json.dumps(request)) is None:
        raise await _too_late(servers, task_id)
    await _copy_to_kafka(servers, stored, CANCEL, request)


async def send(servers: Servers, task_id: str, name: str, data: Any, by: str) -> None:
    if not signals.NAME.fullmatch(name):
        raise SteplineError(signals.BAD_NAME)
    try:
        raw = exact_json.dumps(secrets.scrub(exact_json.plain(True if data is None else data)))
        if len(raw) > _MOST_BYTES:
            raise SteplineError(f"A signal takes {_MOST_BYTES} bytes. Send a reference instead.")
        # The nonce tells this signal from an identical one sent at the same moment.
        request = {"data": exact_json.loads(raw), "by": by, "nonce": os.urandom(6).hex()}
    except JsonError as error:
        raise SteplineError(f"A signal's data must be JSON: {error}.") from None
    await servers.store.bells.read()  # Deadlines are by Redis's clock.
    request["at"] = clock.to_text(clock.now_ms())
    payload = exact_json.dumps(request)
    if (stored := await servers.store.read(task_ids.check(task_id), last_entry=0)) is None:
        raise await _too_late(servers, task_id)
    if stored.snapshot.status == "skipped" and (
        taker := (await reports.details(servers, task_id))["joined_task_id"]
    ):
        return await send(servers, taker, name, data, by)
    if sum(own.startswith(signals.SENT) for own in stored.signals) >= _MOST_SIGNALS:
        raise SteplineError(f"The task has had {_MOST_SIGNALS} signals, and takes no more.")
    names = (signals.stored_name(name, stored.snapshot.generation, n) for n in itertools.count(1))
    for free in (own for own in names if own not in stored.signals):
        if (first := await servers.store.signal(task_id, free, payload)) is None:
            raise await _too_late(servers, task_id)
        if first == payload:
            return await _copy_to_kafka(servers, stored, free, request)


async def _too_late(servers: Servers, task_id: str) -> SteplineError:
    status = (await reports.details(servers, task_id))["status"]
    if (await reports.read(servers, task_id)).is_erased:
        return Erased("The task's subject has been erased.")
    if status in UNFINISHED:
        return SteplineError("Its event is joining the task before it. Turn to that task instead.")
    return SteplineError(f"The task is already {status}.")


async def _copy_to_kafka(
    servers: Servers, stored: StoredTask | None, name: str, request: dict[str, Any]
) -> None:
    with contextlib.suppress(
        UnusableJournal, Erased
    ):  # A rebuild could not restore the task either.
        if stored and stored.entries:
            task_id, generation = stored.snapshot.task_id, stored.snapshot.generation
            position = stored_event(task_id, codec.decode(stored.entries[0], 0)).record.position
            control = servers.store.control(agent_id := task_ids.split(task_id)[0])
            seal = await servers.store.seal_of(task_id)
            await orders.note_signal(control, task_id, generation, position, name, request, seal)
            await servers.copy_orders(agent_id)
