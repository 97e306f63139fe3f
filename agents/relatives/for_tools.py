"""Gives the gateway a task's arrivals and children."""

from dataclasses import dataclass
from typing import Any

from stepline.agents import stored_tasks
from stepline.schemas.definitions import Tool
from stepline.schemas.errors import StepFailed
from stepline.state.journal.entries import Joined
from stepline.tools.calls import Call

from . import children
from .arrivals import Arrivals
from .children import Children


def arrival_path(call_path: str) -> str:
    return f"{call_path}/event"


@dataclass
class RelativesOfTask:
    _arrivals: Arrivals
    _children: Children

    async def has_newer_event(self) -> bool:
        return await self._arrivals.has_newer()

    async def perform(self, call: Call, tool: Tool) -> Any:
        if tool.next_event:
            path = arrival_path(call.path)
            if not call.run.journal.get(path):
                await self._arrivals.next_event(path, tool.next_event.timeout_seconds)
            joined = call.run.journal.find(path, Joined)
            events = map(stored_tasks.joined_event, joined.events if joined else ())
            return {"event": next((event.data for event in events), None)}
        about = (str(tool.delegate), call.arguments, call.idempotency_key)
        try:
            return await self._children.output_of(call.path, *about)
        except StepFailed as error:
            # The child's own cause would give the model advice that is not meant for it.
            has_ended = call.run.journal.has_begun(
                f"{call.path}/child{call.run.journal.generation}"
            )
            raise StepFailed(
                str(error), cause=children.FAILED if has_ended else error.cause
            ) from None
