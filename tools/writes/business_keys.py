"""A business key lets one write through, whichever task or agent asks for it."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from stepline.schemas.errors import Erased, ExpressionError, JsonError, ReadsWithheld, StepFailed
from stepline.schemas.support import Expression, clock, exact_json, expressions
from stepline.state.journal import codec, sharing
from stepline.state.journal.entries import (
    Doubt,
    Entry,
    Failure,
    Intent,
    KeyHolder,
    Replayed,
    Result,
)
from stepline.state.redis.store import RedisStore
from stepline.state.runs import Wait
from stepline.state.store import UNFINISHED
from stepline.state.vault.seals import Seal
from stepline.tools.calls import Call

from .intents import Intents

_CHECK_RUNNING_HOLDER_MS = 500
_CHECK_WAITING_HOLDER_MS = 5000
_ERASED = (
    "The call was not sent. A write with the same business key was made, or may have been, for "
    "a subject that has been erased since. Do not try it again."
)


def key_of(call: Call, rule: Expression) -> str:
    try:
        value = expressions.evaluate(rule, call.variables())
        if value is None or value == "":
            raise ExpressionError("it is empty")
        return exact_json.digest(call.name, _one_spelling(value))[:32]
    except ReadsWithheld as error:
        raise error.broken_contract() from None
    except (ExpressionError, JsonError) as error:
        problem = f"The call was not sent, because its business key failed: {error}."
        raise StepFailed(problem, cause="no_business_key") from None


async def user_of(store: RedisStore, key: str) -> str | None:
    """The task that has made the write with this key."""
    try:
        state: KeyHolder = exact_json.load_stored(await store.get(f"write:{key}") or b"{}")
    except Erased:
        return None
    return state.get("task_id") if "data" in state else None


def _one_spelling(value: Any) -> Any:
    """Order 7, order 7.0 and order "7" are the same order."""
    if isinstance(value, list):
        return [_one_spelling(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, int) else value


async def restore(store: RedisStore, task_id: str, entries: Sequence[Entry], seal: Seal) -> None:
    """Store again the keys that a journal shows as held or used. A result outranks a holder."""
    writes: dict[tuple[str, str], tuple[Intent, Entry | None]] = {}
    keys: dict[str, str] = {}
    for entry in entries:
        path = entry.path.removesuffix("/job")
        if isinstance(entry, Intent) and entry.business_key:
            keys[entry.parent] = entry.key
            writes[entry.parent, entry.key] = (entry, None)
        elif isinstance(entry, Result | Failure) and path in keys:
            key = keys.pop(path)
            writes[path, key] = (writes[path, key][0], entry)
        elif isinstance(entry, Replayed):
            keys.clear()
    for (path, key), (intent, result) in writes.items():
        name, state = f"write:{key}", KeyHolder(task_id=task_id, step=path)
        try:
            current = await store.get(name)
        except Erased:
            continue
        keep_ms = 0
        if result is None and not await _may_have_been_sent(store, key, current):
            state["arguments"] = (
                intent.inherited["arguments"] if intent.inherited else intent.arguments
            )
        elif isinstance(result, Result):
            state["data"] = result.data
            if (keep_ms := result.at + int(intent.business_key * 1000) - clock.now_ms()) <= 0:
                continue
        else:
            continue
        await store.note_shared(task_id, seal, name, keep_ms)
        await store.swap(name, current, exact_json.dumps(state), keep_ms, seal=seal)


async def _may_have_been_sent(store: RedisStore, key: str, stored: bytes | None) -> bool:
    """A task may have taken a key that was evicted, and then have been held before its intent."""
    if stored is None or "data" in (state := exact_json.load_stored(stored)):
        return stored is not None
    holder = await store.read(state["task_id"])
    entries = map(codec.decode, holder.entries) if holder else ()
    return not holder or any(isinstance(e, Intent) and e.key == key for e in entries)


class BusinessKey:
    def __init__(self, call: Call, key: str, seconds: float) -> None:
        self._call = call
        self._seconds = seconds
        self._journal, self._store = call.run.journal, call.run.journal.store
        self._replicas = call.execution.wait_for_replicas
        self._name = f"write:{key}"
        self._swap = partial(sharing.swap, self._journal, self._name)
        self._holder = {"task_id": call.event.task_id, "step": call.path}
        self._held: bytes | None = None

    async def earlier_result(self) -> Result | None:
        """The result of the write that used this key. Parks while another task holds it."""
        return self._result_in((await self._read_when_free())[1])

    async def reserve(self, intents: Intents) -> Result | None:
        """Hold the key for this call, or return the result of the write that used it."""
        while True:
            current, state = await self._read_when_free()
            if result := self._result_in(state):
                return result
            if state and not self._is_ours(state) and intents.inherited != state:
                await self._inherit_doubt(intents, state)
            # Whoever inherits from us in turn must ask about what may really have been sent.
            inherited = intents.inherited
            arguments = inherited["arguments"] if inherited else self._call.arguments
            wanted = exact_json.dumps(self._holder | {"arguments": arguments})
            with contextlib.suppress(Erased):  # The next look refuses the write.
                if await self._swap(current, wanted, 0, self._replicas) == wanted:
                    self._held = wanted
                    return None

    async def keep(self, data: Any) -> None:
        done = exact_json.dumps(self._holder | {"data": data})
        with contextlib.suppress(Erased):
            await self._swap(self._held, done, int(self._seconds * 1000), self._replicas)

    async def free(self) -> None:
        if self._held:
            with contextlib.suppress(Erased):
                await self._swap(self._held, None)

    async def _get(self) -> bytes | None:
        try:
            return await sharing.get(self._journal, self._name)
        except Erased:
            raise StepFailed(_ERASED, cause="erased") from None

    def _is_ours(self, state: KeyHolder) -> bool:
        return all(state.get(name) == value for name, value in self._holder.items())

    def _result_in(self, state: KeyHolder) -> Result | None:
        if "data" not in state:
            return None
        if self._is_ours(state):
            return Result(data=state["data"])
        return Result(data=state["data"], done_by=state["task_id"])

    async def _read_when_free(self) -> tuple[bytes | None, KeyHolder]:
        """The stored value and its meaning, unless another unfinished task holds the key."""
        current = await self._get()
        state = exact_json.load_stored(current or b"{}")
        if not state or "data" in state or self._is_ours(state):
            return current, state
        task_id = self._call.event.task_id
        ended = self._call.run.journal.get(state["step"]) if state["task_id"] == task_id else None
        if isinstance(ended, Failure):  # Its worker died before it could free the key.
            return current, {}
        # A holder that is queued behind this task could never free the key.
        if (status := await self._store.status_of(state["task_id"], task_id)) in UNFINISHED:
            delay = _CHECK_RUNNING_HOLDER_MS if status == "running" else _CHECK_WAITING_HOLDER_MS
            reason = f"task {state['task_id']} holds the business key of {self._call.name}"
            await self._call.run.waiting.park(Wait(reason, self._call.run.journal.now_ms() + delay))
        # The holder may have finished properly since the key was read.
        if await self._get() != current:
            return await self._read_when_free()
        return current, state

    async def _inherit_doubt(self, intents: Intents, state: KeyHolder) -> None:
        call = self._call
        intent = Intent(
            arguments=call.arguments,
            key=call.idempotency_key,
            send_by=call.run.journal.now_ms() + int(call.execution.send_within_seconds * 1000),
            business_key=self._seconds,
            inherited=state,
        )
        await intents.add(intent, self._replicas)
        reason = f"task {state['task_id']} ended while it held the same business key"
        await intents.mark(Doubt, reason)
