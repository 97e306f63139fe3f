"""Hands work to another agent, as a task of its own that belongs to this task's turn.

A child reports its outcome in a signal. A parent that finds none looks at the child itself, so it
also goes on after Redis has lost the signal, or the child.
"""

import asyncio
import dataclasses
from functools import cached_property
from typing import Any

from stepline.agents import stored_tasks
from stepline.schemas.definitions import App
from stepline.schemas.errors import BadEvent, JsonError, StepFailed, Unavailable
from stepline.schemas.support import exact_json, secrets
from stepline.schemas.wire import Event, Intake, task_ids
from stepline.schemas.wire.events import Delegation
from stepline.state.journal import Journal, codec, entries
from stepline.state.journal.entries import Delegated, Ended, Json, Replayed, Retried, Returned
from stepline.state.runs import Run, Wait
from stepline.state.store import CANCEL, FROM_CHILD, UNFINISHED, StoredTask
from stepline.tools.policy import gates

from .peers import Peers

FAILED = "child_failed"
# In the parent's journal, these causes would say something of the parent's own calls.
_NOT_PASSED_ON = (entries.UNCONFIRMED, entries.VIOLATION, entries.STALE, "abandoned")
_AGAIN_MS = 1000


def report_name(task_id: str, generation: int) -> str:
    return f"{FROM_CHILD}{task_id}:{generation}"


@dataclasses.dataclass
class Children:
    _app: App
    _intakes: dict[str, Intake]
    _run: Run
    _event: Event
    _peers: Peers

    def __post_init__(self) -> None:
        self._journal = self._run.journal

    @cached_property
    def _generations(self) -> dict[str, int]:
        """The latest that this task has asked for, of each child that it has ever had."""
        asked = (entry for entry in self._journal.history if isinstance(entry, Delegated))
        return {entry.task_id: entry.generation for entry in asked}

    @cached_property
    def _started(self) -> set[str]:
        return {entry.task_id for entry in self._journal.all(Delegated)}

    async def output_of(self, path: str, agent: str, data: Any, key: str) -> Any:
        """Part of the work of the step at `path`. Raises StepFailed."""
        journal, path = self._journal, f"{path}/child{self._journal.generation}"
        try:
            child = journal.find(path, Delegated) or await self._note(path, agent, data, key)
            outcome = await self._outcome_of(child)
        except Unavailable as error:
            await self._wait_a_moment(str(error))
        if outcome is None:
            reason = f"waiting for a child task of the agent '{agent}'"
            await self._run.waiting.park(Wait(reason, is_for_child=True))
        if not journal.get(f"{path}/returned"):
            usage = {name: count for name, count in outcome["usage"].items() if count}
            returned = Returned(path=f"{path}/returned", status=outcome["status"], usage=usage)
            await self._run.record(returned)
        if outcome["status"] == "completed":
            return outcome["output"]
        cause = FAILED if outcome["cause"] in _NOT_PASSED_ON else outcome["cause"]
        doubt = " One of its writes may have happened." * bool(outcome["unknown_writes"])
        reason = (
            f"The child task of '{agent}' ended as {outcome['status']}: {outcome['reason']}{doubt}"
        )
        raise StepFailed(reason, cause=cause)

    async def _wait_a_moment(self, reason: str) -> Any:
        until = self._journal.now_ms() + _AGAIN_MS
        await self._run.waiting.park(Wait(reason, until, is_back_off=True))

    async def _note(self, path: str, agent: str, data: Any, key: str) -> Delegated:
        gates.refuse_write_on_unconfirmed_data(self._journal)
        data, event_id = self._checked(agent, data), f"{self._event.task_id}/{key[:12]}"
        task_id = task_ids.make(self._app.agent_id(agent), None, "", event_id)
        limits = self._app.agent_session
        if self._delegation["depth"] > limits.max_delegation_depth:
            reason = f"Children nest {limits.max_delegation_depth} deep (max_delegation_depth)."
            raise StepFailed(reason, cause="too_deep")
        if task_id not in self._started and len(self._started) >= limits.max_children:
            reason = f"A task has at most {limits.max_children} children (max_children)."
            raise StepFailed(reason, cause="too_many_children")
        self._started.add(task_id)
        generation = await self._next_generation(task_id) if task_id in self._generations else 1
        child: Json = {"task_id": task_id, "event_id": event_id, "generation": generation}
        return await self._run.record(Delegated(path=path, agent=agent, data=data, **child))

    def _checked(self, agent: str, data: Any) -> Any:
        if agent not in self._app.agents:
            reason = f"The app has no agent '{agent}'. It has: {', '.join(self._app.agents)}."
            raise StepFailed(reason, cause="unknown_agent")
        terms = self._app.agents[agent]
        if agent not in self._intakes:
            self._intakes[agent] = Intake(self._app.agent_id(agent), terms)
        try:
            raw = exact_json.dumps(secrets.scrub(data))
            if len(raw) > terms.max_event_bytes:
                raise BadEvent("too_large", f"It has {len(raw)} bytes, over max_event_bytes.")
            self._intakes[agent].typed(data := exact_json.loads(raw))
        except (BadEvent, JsonError) as error:
            reason = f"The agent '{agent}' cannot take this data. {error}"
            raise StepFailed(reason, cause="invalid_arguments") from None
        return data

    async def _next_generation(self, task_id: str) -> int:
        """A rerun runs its children again, and a retry those that did not complete."""
        stored = await self._peers.look_at(task_id)
        if stored is None:
            return self._generations[task_id] + 1
        if CANCEL in stored.signals:
            await self._wait_a_moment("waiting for a child task to be cancelled")
        is_retry = isinstance(self._journal.this_generation[0], Retried)
        status, generation = stored.snapshot.status, stored.snapshot.generation
        stands = status in UNFINISHED or (is_retry and status == "completed")
        return generation if stands else generation + 1

    async def _outcome_of(self, child: Delegated) -> Json | None:
        if report := self._journal.signals.get(report_name(child.task_id, child.generation)):
            return dict(exact_json.load_stored(report))
        stored = await self._peers.look_at(child.task_id)
        if stored and stored.snapshot.status in UNFINISHED:
            return None
        if stored is None or stored.snapshot.generation < child.generation:
            await self._start(child, stored)
            return None
        if stored.entries and isinstance(last := codec.decode(stored.entries[-1], 1), Ended):
            return last.published
        reason = f"The child task {child.task_id} has ended, but its outcome is no longer kept."
        raise StepFailed(reason, cause=FAILED)

    async def _start(self, child: Delegated, stored: StoredTask | None) -> None:
        self._checked(child.agent, child.data)  # A deploy may have changed the agent.
        await self._run.back_up()
        version, now = self._app.agent_version(child.agent), self._journal.now_ms()
        new = stored_tasks.new_task(self._event_of(child), version, now=now)
        journal = list(stored.entries) if stored and stored.entries else [new.first_entry]
        if opening := self._opening(child, journal, version):
            opening.path, opening.at = f"/generation{child.generation}", now
            journal.append(codec.encode(opening))
        await self._peers.start(child.task_id, new, journal, child.generation)

    def _opening(
        self, child: Delegated, journal: list[bytes], version: str
    ) -> Replayed | Retried | None:
        """A child's writes need approval wherever its parent's would, or its past is unknown."""
        began, replay = self._journal.this_generation[0], self._journal.replay
        window_ms = self._app.agents[child.agent].deduplicate_seconds * 1000
        may_have_run = child.generation > 1 or self._journal.now_ms() - child.at > window_ms
        last = codec.decode(journal[-1], 1)
        if not isinstance(last, Ended) and may_have_run:
            return Replayed(id=replay.id if replay else "rebuild", version=version)
        if isinstance(last, Ended) and isinstance(began, Retried):
            return Retried(by=began.by, step=last.step)
        terms: Json = replay.given() | {"version": version} if replay else {}
        return Replayed(**terms) if terms else None

    @property
    def _delegation(self) -> Delegation:
        own, above = self._event.task_id, self._event.delegation
        depth = above["depth"] + 1 if above else 1
        return {"parent": own, "root": above["root"] if above else own, "depth": depth}

    def _event_of(self, child: Delegated) -> Event:
        parent, wanted = self._event, self._app.agents[child.agent].identity.scope
        traceparent = parent.traceparent(self._journal.generation, child.parent)
        record = dataclasses.replace(
            parent.record,
            timestamp=child.at,
            value=exact_json.dumps(child.data),
            headers=[("traceparent", traceparent.encode())],
        )
        scope = tuple(name for name in wanted if name in parent.identity.scope)
        labels = (dataclasses.replace(parent.identity, scope=scope), parent.task_type)
        about = (child.task_id, child.event_id, record, child.data)
        return Event(*about, {}, *labels, delegation=self._delegation)


async def cancel_open(journal: Journal, peers: Peers, only: list[str] | None = None) -> None:
    """Cancel the children that have not returned: all of them, or those of some steps."""
    request = {"by": "its parent", "reason": f"{journal.claim.task_id} no longer waits for it."}
    await asyncio.gather(
        *(
            peers.signal(child.task_id, CANCEL, exact_json.dumps(request))
            for child in journal.all(Delegated)
            if child.path.endswith(f"/child{journal.generation}")
            and not journal.get(f"{child.path}/returned")
            and (only is None or child.parent in only)
        )
    )
