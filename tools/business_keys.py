"""A business key lets one write through, whichever task or agent asks for it."""

from typing import Any

from stepline.schemas import exact_json, expressions
from stepline.schemas.errors import StepFailed
from stepline.schemas.expressions import Expression
from stepline.state.run import Wait
from stepline.state.store import UNFINISHED
from stepline.tools.calls import Call
from stepline.tools.intents import Intents

_CHECK_RUNNING_HOLDER_MS = 500
_CHECK_WAITING_HOLDER_MS = 5000


def key_of(call: Call, rule: Expression) -> str:
    try:
        value = expressions.evaluate(rule, call.variables())
        if value is None or value == "":
            raise expressions.ExpressionError("it is empty")
        # Order 7 and order "7" are the same order.
        return exact_json.digest(call.name, str(value) if isinstance(value, int) else value)[:32]
    except (expressions.ExpressionError, exact_json.JsonError) as error:
        problem = f"The call was not sent, because its business key failed: {error}."
        raise StepFailed(problem, cause="no_business_key") from None


class BusinessKey:
    def __init__(self, call: Call, key: str) -> None:
        self._call = call
        self._store = call.run.journal.store
        self._name = f"write:{key}"
        self._holder = {"task_id": call.event.task_id, "step": call.path}
        self._mine = exact_json.dumps(self._holder)

    async def earlier_result(self) -> dict[str, Any] | None:
        """The result of the write that used this key. Parks while another task holds it."""
        return await self._inspect(await self._store.get(self._name))

    async def reserve(self, intents: Intents) -> dict[str, Any] | None:
        """Hold the key for this call, or return the result of the write that used it."""
        replicas = self._call.execution.wait_for_replicas
        current = await self._store.swap(self._name, None, self._mine, replicas=replicas)
        while current != self._mine:
            if result := await self._inspect(current):
                return result
            if current and not intents.doubtful:
                await self._inherit_doubt(intents, exact_json.loads(current)["task_id"])
            current = await self._store.swap(self._name, current, self._mine, replicas=replicas)
        return None

    async def _inspect(self, current: bytes | None) -> dict[str, Any] | None:
        if current is None or current == self._mine:
            return None
        state = exact_json.loads(current, max_depth=exact_json.ENVELOPE_DEPTH)
        if "data" in state:
            ours = self._holder.items() <= state.items()
            return {"data": state["data"]} | ({} if ours else {"done_by": state["task_id"]})
        holder = await self._store.read(state["task_id"])
        if holder and holder.snapshot.status in UNFINISHED:
            running = holder.snapshot.status == "running"
            delay = _CHECK_RUNNING_HOLDER_MS if running else _CHECK_WAITING_HOLDER_MS
            reason = f"task {state['task_id']} holds the business key of {self._call.name}"
            await self._call.run.park(Wait(reason, self._call.run.journal.now_ms() + delay))
        # The holder may have finished properly since the key was read.
        latest = await self._store.get(self._name)
        return None if latest == current else await self._inspect(latest)

    async def _inherit_doubt(self, intents: Intents, task_id: str) -> None:
        call = self._call
        details = {
            "arguments": call.arguments,
            "key": call.idempotency_key,
            "send_by": call.run.journal.now_ms(),
            "business_key": True,
        }
        await intents.add(details, call.execution.wait_for_replicas)
        await intents.mark("doubt", f"task {task_id} ended while it held the same business key")

    async def keep(self, data: Any, seconds: float) -> None:
        done = exact_json.dumps(self._holder | {"data": data})
        replicas = self._call.execution.wait_for_replicas
        await self._store.swap(self._name, self._mine, done, int(seconds * 1000), replicas)

    async def free(self) -> None:
        await self._store.swap(self._name, self._mine, None)
