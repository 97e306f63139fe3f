"""What a person can do to tasks, from Python or through the command line."""

import contextlib
import os
from collections.abc import Collection
from typing import Any, Self

from stepline.consumers.recovery import orders
from stepline.schemas import settings
from stepline.schemas.errors import JsonError, ShapeError, SteplineError
from stepline.schemas.support import Shape, clock, exact_json
from stepline.state.redis.store import RedisStore
from stepline.state.store import UNFINISHED
from stepline.tools import audit

from . import (
    costs,
    dead_letters,
    diagnosis,
    overview,
    reports,
    retrying,
    signalling,
    skipping,
    task_lists,
)
from .privacy import erasing, exporting
from .privacy.inventory import Subject
from .reports import Report
from .servers import Servers

Key = str | bytes
_YES_OR_NO = ("approval", "confirmation", "budget")


class Client:
    """Does from Python what the commands do to agents, tasks and dead letters.

    Use it as `async with Client() as client`. The arguments default to `STEPLINE_REDIS`,
    `STEPLINE_KAFKA` and `STEPLINE_NAMESPACE`. A `Report` is a dict of JSON data, as the matching
    command prints with `--json`. `by` names who acts, and is recorded. Whatever the client cannot
    do raises `SteplineError`.
    """

    def __init__(
        self, redis: str | None = None, *, kafka: str | None = None, namespace: str | None = None
    ) -> None:
        self._url = redis or settings.redis_url()
        self._kafka = kafka
        self._namespace = settings.namespace() if namespace is None else namespace
        self._stack = contextlib.AsyncExitStack()
        self._store: RedisStore
        self._servers: Servers

    async def __aenter__(self) -> Self:
        self._store = await RedisStore.open(self._url, self._namespace)
        self._stack.push_async_callback(self._store.aclose)
        self._servers = Servers(self._store, self._kafka, self._stack)
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._stack.__aexit__(*error)

    async def agents(self) -> list[Report]:
        """Return each agent's lag, its counts of tasks, its workers, and what holds it up."""
        return await overview.of_agents(self._servers)

    async def pause(self, agent: str, *, by: str, reason: str = "") -> None:
        """Stop the agent on all workers, once its calls in flight have been journaled."""
        await self._set_paused(agent, {"by": by, "reason": reason})

    async def resume(self, agent: str, *, by: str) -> None:
        """Let a paused agent go on."""
        await self._set_paused(agent, None, resumed_by=by)

    async def _set_paused(self, agent: str, paused: Report | None, **more: str) -> None:
        for agent_id in await self._servers.agents(agent):
            control = self._store.control(agent_id)
            await control.set_flags(more, ring=False)
            await orders.pause(control, paused)
            await self._servers.copy_orders(agent_id)

    async def skip(self, agent: str, position: str, *, by: str) -> Report:
        """Give up the damaged batch at `TOPIC:PARTITION:OFFSET`. A dead letter names its range."""
        return await skipping.skip(self._servers, agent, position, by)

    async def costs(self, *, days: int = 7, agent: str | None = None) -> Report:
        """Return the tokens and cost of the last `days`, and of as many days before them."""
        return await costs.report(self._servers, days, agent)

    async def dead_letters(
        self, *, agent: str | None = None, cause: str | None = None, limit: int = 20
    ) -> list[Report]:
        """Return the dead letters that are neither redriven nor dismissed, by agent and cause.

        Each group has its count, and its newest letters up to `limit`.
        """
        return await dead_letters.grouped(self._servers, agent, cause, limit)

    async def dead_letter(self, letter_id: str) -> Report:
        """Return one dead letter, with its original record."""
        return await dead_letters.one(self._servers, letter_id)

    async def redrive(
        self,
        ids: Collection[str] = (),
        *,
        by: str,
        agent: str | None = None,
        cause: str | None = None,
    ) -> Report:
        """Run dead letters again: those with these IDs, or else all that match."""
        return await dead_letters.redrive(self._servers, ids, agent, cause, by)

    async def dismiss(
        self,
        ids: Collection[str] = (),
        *,
        by: str,
        agent: str | None = None,
        cause: str | None = None,
    ) -> Report:
        """Take dead letters off the list without running them. Kafka keeps them."""
        return await dead_letters.dismiss(self._servers, ids, agent, cause, by)

    async def search(self, text: str, *, limit: int = 50) -> list[Report]:
        """Return the tasks that have this task ID, event ID, key or trace ID."""
        return await task_lists.search(self._servers, text, limit)

    async def tasks(
        self, *, agent: str | None = None, status: str | None = None, limit: int = 50
    ) -> list[Report]:
        """Return the unfinished tasks and then the finished ones, each newest first."""
        return await task_lists.list_tasks(self._servers, agent, status, limit)

    async def find(self, event_id: str) -> list[str]:
        """Return the IDs of an event's tasks. Raises `SteplineError` if there are none."""
        return await reports.find(self._servers, event_id)

    async def task(self, task_id: str) -> Report:
        """Return one task, with its journal, its outcome and its open requests."""
        return await reports.details(self._servers, task_id)

    async def requests(self, *, agent: str | None = None, limit: int | None = None) -> list[Report]:
        """Return every request that waits for a person, oldest first."""
        return await reports.list_requests(self._servers, agent, limit)

    async def audit(self, task_id: str) -> list[Report]:
        """Return a task's calls, refusals, requests and decisions, as on the audit topic."""
        event, journal = await reports.journal_of(self._servers, task_id)
        return [record.model_dump() for record in audit.trail(event, journal.history)]

    async def diagnose(self, task_id: str) -> Report:
        """Count a task's records at each hop to the model, and say where any were lost."""
        _, journal = await reports.journal_of(self._servers, task_id)
        return diagnosis.diagnose(journal)

    async def contracts(self, tool: str | None = None) -> list[Report]:
        """Return, for each tool, how its replies broke its contract and which fields are new."""
        return [await self._store.drift.report(name) for name in await self._tools(tool)]

    async def acknowledge_contract(self, tool: str) -> None:
        """Forget what `contracts` reports for a tool, and which tasks it affected."""
        await self._store.drift.acknowledge(*await self._tools(tool))

    async def retry_unconfirmed(self, tool: str, *, by: str) -> Report:
        """Retry the tasks that ended because this tool broke its contract, oldest first."""
        counts = {"retried": 0, "needed_no_retry": 0, "journal_expired": 0}
        for task_id in await self._store.drift.affected(*await self._tools(tool)):
            stored = await self._store.read(task_id, last_entry=0)
            if stored and stored.snapshot.status not in ("insufficient_information", "failed"):
                counts["needed_no_retry"] += 1
                if stored.snapshot.status in UNFINISHED:
                    continue
            elif stored and (await reports.read(self._servers, task_id)).entries:
                await self.retry(task_id, by=by)
                counts["retried"] += 1
                continue
            else:
                counts["journal_expired"] += 1
            await self._store.drift.forget_task(tool, task_id)
        return dict(counts)

    async def _tools(self, only: str | None) -> list[str]:
        known = await self._store.drift.tools()
        if only is not None and only not in known:
            raise SteplineError(
                f"No tool '{only}' has replied. Known: {', '.join(known) or 'none'}."
            )
        return known if only is None else [only]

    async def approve(
        self,
        task_id: str,
        *,
        by: str,
        group: str | None = None,
        request: str | None = None,
        arguments: dict[str, Any] | None = None,
        data: Any = None,
    ) -> Report:
        """Approve a write, confirm a reply, or let a task exceed its budget.

        If the task has made several requests, give the `id` of one as `request`. If the request
        names a group, give it as `group`. `arguments` changes those arguments of a write that it
        names. `data` gives the true fields of a reply that is to be confirmed.
        """
        asked = await self._open_request(task_id, _YES_OR_NO, request, group)
        decision: dict[str, Any] = {"approved": True}
        if (arguments and asked["kind"] != "approval") or (
            data is not None and asked["kind"] != "confirmation"
        ):
            raise SteplineError("Only a write takes other arguments, and only a reply other data.")
        if asked["kind"] == "confirmation" and (data is not None or asked["data"] is None):
            decision["data"] = _checked(asked["answer_schema"], data, "data (give it with --data)")
        if arguments:
            edited = asked["arguments"] | arguments
            schema = {"unevaluatedProperties": False, **asked["answer_schema"]}
            decision["arguments"] = _checked(schema, edited, "edited arguments")
        return await self._answer(asked, by, decision)

    async def reject(
        self,
        task_id: str,
        *,
        by: str,
        reason: str,
        group: str | None = None,
        request: str | None = None,
    ) -> Report:
        """Refuse a write, a reply, or more spending. For a write, the model is told the `reason`.

        `request` and `group` are as for `approve`.
        """
        asked = await self._open_request(task_id, _YES_OR_NO, request, group)
        return await self._answer(asked, by, {"approved": False, "reason": reason})

    async def resolve(
        self,
        task_id: str,
        *,
        by: str,
        happened: bool,
        result: Any = None,
        group: str | None = None,
        request: str | None = None,
    ) -> Report:
        """Say whether a write with an unknown result happened.

        If it did, give its `result`, with the fields of the tool's contract. If it did not, it is
        sent again. `request` and `group` are as for `approve`.
        """
        asked = await self._open_request(task_id, ("unknown_write",), request, group)
        if happened:
            result = _checked(asked["answer_schema"], result, "result")
            return await self._answer(asked, by, {"happened": True, "result": result})
        if clock.now_ms() < clock.from_text(asked["settles_at"]):
            raise SteplineError(
                f"The write could still arrive until {asked['settles_at']}. "
                "Look at the server again after that, then answer."
            )
        return await self._answer(asked, by, {"happened": False})

    async def cancel(self, task_id: str, *, by: str, reason: str = "") -> None:
        """End a task as `cancelled`, once its calls in flight have been journaled."""
        await signalling.cancel(self._servers, task_id, by, reason)

    async def signal(self, task_id: str, name: str, data: Any = None, *, by: str = "") -> None:
        """Send a task a signal, before or after it begins to wait for it.

        `task.wait_for_signal(name)` returns the `data`, or True if there is none. Sending fails if
        the task has ended, or if no worker has read its event yet.
        """
        await signalling.send(self._servers, task_id, name, data, by)

    async def retry(self, task_id: str, *, by: str) -> int:
        """Let a task that did not complete go on from the step that ended it.

        Finished steps do not run again. Returns the number of the task's new generation.
        """
        return await retrying.retry(self._servers, task_id, by)

    async def plan_erasure(self, *, user: str | None = None, key: Key | None = None) -> Report:
        """Return what `erase` would remove and what would remain, and change nothing."""
        return await erasing.plan(self._servers, Subject.named(user, key))

    async def erase(self, *, by: str, user: str | None = None, key: Key | None = None) -> Report:
        """Erase one customer's data for good, and return a receipt.

        Give either `user`, or `key` for an event key's memory and its tasks that have no user.
        """
        return await erasing.erase(self._servers, Subject.named(user, key), by)

    async def export(self, *, user: str | None = None, key: Key | None = None) -> Report:
        """Return all that Stepline holds on a user or an event key.

        This reads the agents' topics from the start, so it takes longer the more they hold.
        """
        return await exporting.export(self._servers, Subject.named(user, key))

    async def _open_request(
        self, task_id: str, kinds: tuple[str, ...], request_id: str | None, group: str | None
    ) -> Report:
        task = await self.task(task_id)
        await self._store.bells.read()  # Deadlines are by Redis's clock.
        replays = [n for n, entry in enumerate(task["journal"]) if entry["kind"] == "replay"]
        ever_asked = {
            entry["path"]
            for entry in task["journal"][max(replays, default=0) :]
            if entry["kind"] == "request" and entry["value"]["kind"] in kinds
        }
        found = [
            r for r in task["requests"] if r["kind"] in kinds and request_id in (None, r["id"])
        ]
        if not found:
            what = "request for approval" if kinds == _YES_OR_NO else "write with an unknown result"
            raise SteplineError(
                f"The task has no such open {what}: it is {task['status']}, and "
                "someone may have decided already. See `stepline approvals list`."
            )
        # Or a decision meant for an earlier request could land on one that nobody has read.
        if request_id is None and len(ever_asked) > 1:
            choices = ", ".join(f"{r['id']} ({r['tool'] or r['kind']})" for r in found)
            raise SteplineError(f"The task has made several requests. Name one: {choices}.")
        asked: Report = found[0]
        if asked["group"] and group != asked["group"]:
            raise SteplineError(
                f"Only the group '{asked['group']}' may decide this. Name it if you speak for it."
            )
        if asked["expires_at"] and clock.now_ms() >= clock.from_text(asked["expires_at"]):
            raise SteplineError(f"The request expired at {asked['expires_at']}.")
        return asked

    async def _answer(self, asked: Report, by: str, decision: dict[str, Any]) -> Report:
        if not by.strip():
            raise SteplineError("Say who decides; the name is recorded.")
        decision |= {"by": by, "group": asked["group"], "at": clock.to_text(clock.now_ms())}
        # The nonce tells this decision from an identical one made at the same moment.
        payload = exact_json.dumps(decision | {"nonce": os.urandom(6).hex()})
        first = await self._store.signal(asked["task_id"], asked["id"], payload)
        if first != payload:
            winner = exact_json.loads(first or b"null")
            came_first = f"{winner['by']} decided first" if winner else "the request is over"
            raise SteplineError(f"Your decision was not recorded: {came_first}.")
        shown = {name: asked[name] for name in ("task_id", "id", "tool", "arguments")}
        return shown | decision


def _checked(schema: dict[str, Any], value: Any, what: str) -> Any:
    try:
        return Shape(schema).parse(exact_json.loads(exact_json.dumps(value)))
    except (ShapeError, JsonError) as error:
        expected = exact_json.dumps(schema).decode()
        raise SteplineError(f"Cannot take the {what}: {error}. Expected: {expected}") from None
