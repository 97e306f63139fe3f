"""Turns tasks into what Redis stores, and back. Each sealed part is bound to its task and place."""

import contextlib
import dataclasses
from typing import Any

from stepline.schemas.errors import Altered, UnusableJournal
from stepline.schemas.support import exact_json
from stepline.schemas.wire import Record, subjects
from stepline.state import store
from stepline.state.journal import codec
from stepline.state.journal.entries import Created
from stepline.state.vault import seals
from stepline.state.vault.seals import Seal
from stepline.state.vault.vault import Vault

from .batching import pairs

_SNAPSHOT_FIELDS = {field.name: field.type for field in dataclasses.fields(store.Snapshot)}
_REFUSED = "{} has been altered, or belongs to another task. Restore it in Redis."


def as_stored(task_id: str, reply: Any) -> store.StoredTask:
    fields, entries, signals = reply
    known: dict[str, Any] = {
        name: int(value) if _SNAPSHOT_FIELDS[name] is int else value.decode()
        for name, value in pairs(fields).items()
        if name in _SNAPSHOT_FIELDS
    }
    return store.StoredTask(store.Snapshot(task_id, **known), entries, pairs(signals))


def origin_of(entries: list[bytes]) -> tuple[str, Record | None]:
    """The subject and the record, for a task that was stored without a label."""
    with contextlib.suppress(UnusableJournal, LookupError, TypeError, ValueError):
        if isinstance(first := codec.decode(entries[0]), Created):
            record = Record.from_json(first.record)
            return subjects.of(first.identity.get("user"), record.key), record
    return subjects.NOBODY, None


async def is_erased(vault: Vault, label: str, entries: list[bytes]) -> bool:
    await vault.refresh()
    if label or not vault.erased:
        return vault.is_erased(label)
    subject, record = origin_of(entries)
    return record is not None and await vault.covers(subject, record)


def format_of(seal: Seal) -> int:
    return seals.FORMAT_VERSION if seal.has_key else store.FORMAT_VERSION


def position_of(seal: Seal, record: Record | None) -> bytes:
    """`state/lua/restore.lua` orders tasks by this part of their first entry."""
    return exact_json.dumps_trusted({"record": record.position}) if seal.has_key and record else b""


def entry(seal: Seal, task_id: str, index: int, raw: bytes) -> bytes:
    return seal.close_journal(task_id, raw, b"%d" % index)


def entries(seal: Seal, task_id: str, raws: list[bytes]) -> list[bytes]:
    return [entry(seal, task_id, index, raw) for index, raw in enumerate(raws)]


async def first_entry(vault: Vault, task_id: str, stored: bytes) -> bytes:
    """Raises Erased, Locked or Altered."""
    if not seals.is_sealed(stored):
        return stored
    return (await vault.seal_of(seals.label_of(stored))).open_journal(task_id, stored, b"0")


def text(seal: Seal, task_id: str, field: str, value: bytes) -> bytes:
    return value and seal.close_as_text(value, f"{task_id} {field}")


def signal_place(task_id: str, name: str) -> str:
    return f"{task_id} signal {name}"


def hide(task: store.StoredTask, reason: str) -> store.StoredTask:
    task.snapshot.reason, task.snapshot.requests = reason, ""
    return store.StoredTask(task.snapshot, [])


async def open_task(vault: Vault, seal: Seal, task: store.StoredTask) -> store.StoredTask:
    """A part that is refused is left unreadable, and the task says so in `damage`."""
    snapshot, task_id = task.snapshot, task.snapshot.task_id
    for name, payload in task.signals.items():
        try:
            task.signals[name] = await vault.open(
                payload, signal_place(task_id, name), even_erased=True
            )
        except Altered:
            task.signals[name], task.damage = b"{}", _REFUSED.format(f"The signal {name}")
    if not seal.has_key:
        return task
    for index, raw in enumerate(task.entries):
        try:
            task.entries[index] = seal.open_journal(task_id, raw, b"%d" % index)
        except Altered:
            task.entries[index], task.damage = b"altered", _REFUSED.format(f"Journal entry {index}")
    for field in ("reason", "requests"):
        try:
            value = seal.open_text(getattr(snapshot, field).encode(), f"{task_id} {field}")
        except Altered:
            value = b""
        setattr(snapshot, field, value.decode())
    return task
