"""A business key lets one write through, whichever task or agent asks for it."""

from collections.abc import Sequence
from typing import Any

from stepline.schemas.errors import ExpressionError, JsonError, StepFailed
from stepline.schemas.support import clock, exact_json, expressions
from stepline.schemas.support.expressions import Expression
from stepline.state.journal.entries import Entry
from stepline.state.runs.run import Wait
from stepline.state.store import UNFINISHED, Store, StoredTask
from stepline.tools.calls import Call
from stepline.tools.writes.intents import Intents

_CHECK_RUNNING_HOLDER_MS = 500
_CHECK_WAITING_HOLDER_MS = 5000


def key_of(call: Call, rule: Expression) -> str:
    try:
        value = expressions.evaluate(rule, call.variables())
        if value is None or value == "":
            raise ExpressionError("it is empty")
        return exact_json.digest(call.name, _one_spelling(value))[:32]
    except (ExpressionError, JsonError) as error:
        problem = f"The call was not sent, because its business key failed: {error}."
        raise StepFailed(problem, cause="no_business_key") from None


def _one_spelling(value: Any) -> Any:
    """Order 7, order 7.0 and order "7" are the same order."""
    if isinstance(value, list):
        return [_one_spelling(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, int) else value


async def restore(store: Store, task_id: str, entries: Sequence[Entry]) -> None:
    """Store again the keys that a journal shows as held or used. A result outranks a holder."""
    writes: dict[tuple[str, str], tuple[Entry, Entry | None]] = {}
    keys: dict[str, str] = {}
    for entry in entries:
        path = entry.path.removesuffix("/job")
        if entry.kind == "intent" and entry.value.get("business_key"):
            path = entry.path.rpartition("/")[0]
            keys[path] = entry.value["key"]
            writes[path, keys[path]] = (entry, None)
        elif entry.kind in ("tool", "page", "failure") and path in keys:
            key = keys.pop(path)
            writes[path, key] = (writes[path, key][0], entry)
        elif entry.kind == "replay":
            keys.clear()
    for (path, key), (intent, result) in writes.items():
        name, state = f"write:{key}", {"task_id": task_id, "step": path}
        current = await store.get(name)
        if result is None and current is None:
            arguments = intent.value.get("inherited", intent.value)["arguments"]
            await store.swap(name, None, exact_json.dumps(state | {"arguments": arguments}))
        elif result and result.kind != "failure":
            left_ms = result.at + int(intent.value["business_key"] * 1000) - clock.now_ms()
            if left_ms > 0:
                done = exact_json.dumps(state | {"data": result.value["data"]})
                await store.swap(name, current, done, left_ms)


class BusinessKey:
    """The shared value names its holder, with the `arguments` being sent or the `data` got."""

    def __init__(self, call: Call, key: str, seconds: float) -> None:
        self._call = call
        self._seconds = seconds
        self._store = call.run.journal.store
        self._replicas = call.execution.wait_for_replicas
        self._name = f"write:{key}"
        self._holder = {"task_id": call.event.task_id, "step": call.path}
        self._held: bytes | None = None

    async def earlier_result(self) -> dict[str, Any] | None:
        """The result of the write that used this key. Parks while another task holds it."""
        return self._result_in((await self._read_when_free())[1])

    async def reserve(self, intents: Intents) -> dict[str, Any] | None:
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
            if await self._store.swap(self._name, current, wanted, 0, self._replicas) == wanted:
                self._held = wanted
                return None

    async def keep(self, data: Any) -> None:
        done = exact_json.dumps(self._holder | {"data": data})
        await self._store.swap(
            self._name, self._held, done, int(self._seconds * 1000), self._replicas
        )

    async def free(self) -> None:
        if self._held:
            await self._store.swap(self._name, self._held, None)

    def _is_ours(self, state: dict[str, Any]) -> bool:
        return all(state[name] == value for name, value in self._holder.items())

    def _result_in(self, state: dict[str, Any]) -> dict[str, Any] | None:
        if "data" not in state:
            return None
        return {"data": state["data"]} | (
            {} if self._is_ours(state) else {"done_by": state["task_id"]}
        )

    async def _read_when_free(self) -> tuple[bytes | None, dict[str, Any]]:
        """The stored value and its meaning, unless another unfinished task holds the key."""
        current = await self._store.get(self._name)
        state = exact_json.loads(current or b"{}", max_depth=exact_json.ENVELOPE_DEPTH)
        if not state or "data" in state or self._is_ours(state):
            return current, state
        task_id = self._call.event.task_id
        ended = self._call.run.journal.get(state["step"]) if state["task_id"] == task_id else None
        if ended and ended.kind == "failure":  # Its worker died before it could free the key.
            return current, {}
        holder = await self._store.read(state["task_id"], last_entry=0)
        if holder and holder.snapshot.status in UNFINISHED and not await self._blocks(holder):
            running = holder.snapshot.status == "running"
            delay = _CHECK_RUNNING_HOLDER_MS if running else _CHECK_WAITING_HOLDER_MS
            reason = f"task {state['task_id']} holds the business key of {self._call.name}"
            await self._call.run.park(Wait(reason, self._call.run.journal.now_ms() + delay))
        # The holder may have finished properly since the key was read.
        if await self._store.get(self._name) != current:
            return await self._read_when_free()
        return current, state

    async def _blocks(self, holder: StoredTask) -> bool:
        """Whether the holder is queued behind this task, and so can never free the key."""
        if holder.snapshot.status != "queued":
            return False
        queue = (await self._store.locate(holder.snapshot.task_id)).key_queue
        return queue[:1] == [self._call.event.task_id]

    async def _inherit_doubt(self, intents: Intents, state: dict[str, Any]) -> None:
        call = self._call
        details = {
            "arguments": call.arguments,
            "key": call.idempotency_key,
            "send_by": call.run.journal.now_ms() + int(call.execution.send_within_seconds * 1000),
            "business_key": self._seconds,
            "inherited": state,
        }
        await intents.add(details, self._replicas)
        reason = f"task {state['task_id']} ended while it held the same business key"
        await intents.mark("doubt", reason)
