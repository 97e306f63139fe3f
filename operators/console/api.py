"""The console's operations."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, create_model

from stepline.operators import task_lists
from stepline.operators.client import Client
from stepline.operators.replays import launching, planning
from stepline.operators.replays.selection import Selection
from stepline.operators.trials.simulation import agent_name
from stepline.schemas.definitions import App
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import exact_json

from . import events, shown
from .access import User
from .inbox import Inbox
from .letters import Letters

Limit = Annotated[int, Field(ge=1, le=1000)]
Work = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class Asker:
    app: App
    client: Client
    user: User
    inbox: Inbox
    letters: Letters


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    role: str | None
    work: Work
    parameters: type[BaseModel]

    async def run(self, asker: Asker, given: Any, in_path: Mapping[str, str]) -> Any:
        if not isinstance(given, dict):
            raise SteplineError("The body must be a JSON object.")
        return await self.work(asker, **dict(self.parameters.model_validate(given | dict(in_path))))


OPERATIONS: list[Operation] = []


def operation(request_line: str, role: str | None = None) -> Callable[[Work], Work]:
    """The function's parameters come from the path, and from the query or the body."""

    def register(work: Work) -> Work:
        fields: dict[str, Any] = {
            p.name: (p.annotation, ... if p.default is p.empty else p.default)
            for p in list(inspect.signature(work).parameters.values())[1:]
        }
        model = create_model(work.__name__, __config__=ConfigDict(extra="forbid"), **fields)
        method, path = request_line.split()
        OPERATIONS.append(Operation(method, path, role, work, model))
        return work

    return register


@operation("GET /me")
async def me(asker: Asker) -> Any:
    """Return the caller's name, roles and groups, and the console's currency."""
    return vars(asker.user) | {"currency": asker.app.console.currency}


@operation("GET /agents")
async def agents(asker: Asker) -> Any:
    """Return each agent's lag, counts and workers, and what holds it up."""
    return await asker.client.agents()


@operation("POST /agents/{agent}/pause", "operator")
async def pause(asker: Asker, agent: str, reason: str = "") -> None:
    """Pause an agent on all workers. The `reason` is shown wherever the pause is."""
    await asker.client.pause(agent, by=asker.user.name, reason=reason)


@operation("POST /agents/{agent}/resume", "operator")
async def resume(asker: Asker, agent: str) -> None:
    """Let a paused agent go on."""
    await asker.client.resume(agent, by=asker.user.name)


@operation("GET /agent-names")
async def agent_names(asker: Asker) -> Any:
    """Return the names of all agents that have run."""
    return [facts["name"] for facts in (await asker.client._servers.agents()).values()]


@operation("GET /tasks")
async def tasks(
    asker: Asker,
    search: str = "",
    agent: str = "",
    status: str = "",
    after: str = "",
    limit: Limit = 50,
) -> Any:
    """List unfinished tasks and then finished ones, each newest first, up to `limit`.

    `search` takes a task ID, an event ID, a key or a trace ID. `agent` and `status` narrow the
    list. For the next page, give the last task's `cursor` as `after`.
    """
    servers, of, standing = asker.client._servers, agent or None, status or None
    if search.strip():
        return await task_lists.search(
            servers, search, limit, agent=of, status=standing, after=after
        )
    return await task_lists.list_tasks(servers, of, standing, limit, after)


@operation("GET /events")
async def events_without_task(asker: Asker, search: Annotated[str, Field(pattern=r"\S")]) -> Any:
    """Look on Kafka for an event that has no task, by the text in `search`.

    The reply says whether the event has not been started, was filtered, or is a dead letter.
    """
    return await events.find(asker.client._servers, asker.letters, asker.app, search.strip())


@operation("GET /tasks/{task_id}")
async def task(asker: Asker, task_id: str) -> Any:
    """Return one task, with its journal, its outcome and its open requests."""
    found = shown.annotated(asker.app, await asker.client.task(task_id))
    return found | {"requests": await asker.inbox.with_their_kin(found["requests"])}


@operation("GET /tasks/{task_id}/diagnosis")
async def diagnosis(asker: Asker, task_id: str) -> Any:
    """Count a task's records at each hop to the model, and say where any were lost."""
    return await asker.client.diagnose(task_id)


@operation("GET /tasks/{task_id}/audit")
async def audit(asker: Asker, task_id: str) -> Any:
    """Return a task's calls, refusals, requests and decisions."""
    return await asker.client.audit(task_id)


@operation("POST /tasks/{task_id}/cancel", "operator")
async def cancel(asker: Asker, task_id: str, reason: str = "") -> None:
    """Cancel a task. The `reason` is recorded in its outcome."""
    await asker.client.cancel(task_id, by=asker.user.name, reason=reason)


@operation("POST /tasks/{task_id}/signal", "operator")
async def signal(asker: Asker, task_id: str, name: str, data: Any = None) -> None:
    """Send a task the signal `name`. The task gets the `data`, or true if there is none."""
    await asker.client.signal(task_id, name, data, by=asker.user.name)


@operation("POST /tasks/{task_id}/retry", "operator")
async def retry(asker: Asker, task_id: str) -> Any:
    """Let a task go on from the step that ended it, and return its new generation."""
    return {"generation": await asker.client.retry(task_id, by=asker.user.name)}


@operation("GET /requests")
async def requests(asker: Asker, limit: Limit = 50) -> Any:
    """List the requests that wait for a person, oldest first, up to `limit`."""
    # A browser would round large numbers, and an approver must see the exact ones.
    found = await asker.client.requests(limit=limit)
    return [r | {"arguments_json": exact_json.dumps(r["arguments"]).decode()} for r in found]


@operation("GET /inbox")
async def inbox(
    asker: Asker,
    search: str = "",
    agent: str = "",
    tool: str = "",
    kind: str = "",
    group: str = "",
    after: str = "",
    limit: Limit = 20,
) -> Any:
    """Return a page of up to `limit` open requests, oldest first.

    `search` finds those that have all of its words. `agent`, `tool`, `kind` and `group` narrow the
    list. For the next page, give this page's `next` as `after`.
    """
    labels = {"agent": agent, "tool": tool, "kind": kind, "group": group}
    return await asker.inbox.page(search, {k: v for k, v in labels.items() if v}, after, limit)


@operation("GET /inbox/standing")
async def standing(asker: Asker, tasks: Annotated[str, Field(max_length=8000)]) -> Any:
    """Return the open requests and the decisions of `tasks`, a list of IDs with commas between."""
    ids = tasks.split(",")
    return dict(zip(ids, await asyncio.gather(*map(asker.inbox.standing, ids)), strict=True))


async def _decider(asker: Asker, task_id: str, request: str) -> dict[str, Any]:
    asked = (await asker.client.task(task_id))["requests"]
    group = next((item["group"] for item in asked if item["id"] == request), None)
    if group and asker.user.groups is not None and group not in asker.user.groups:
        raise SteplineError(f"Only the group '{group}' may decide this, and you are not in it.")
    return {"by": asker.user.name, "group": group, "request": request}


@operation("POST /tasks/{task_id}/approve", "approver")
async def approve(
    asker: Asker,
    task_id: str,
    request: str,
    arguments: dict[str, Any] | None = None,
    data: Any = None,
) -> Any:
    """Approve the request whose ID is `request`.

    `arguments` changes arguments of a write, and `data` gives the true fields of a reply.
    """
    who = await _decider(asker, task_id, request)
    return await asker.client.approve(task_id, arguments=arguments, data=data, **who)


@operation("POST /tasks/{task_id}/reject", "approver")
async def reject(asker: Asker, task_id: str, request: str, reason: str = "") -> Any:
    """Reject the request whose ID is `request`. For a write, the model is told the `reason`."""
    return await asker.client.reject(
        task_id, reason=reason, **await _decider(asker, task_id, request)
    )


@operation("POST /tasks/{task_id}/resolve", "approver")
async def resolve(
    asker: Asker, task_id: str, request: str, happened: bool, result: Any = None
) -> Any:
    """Say whether the write in doubt that `request` names `happened`.

    If it did, give its `result`. If it did not, it is sent again.
    """
    who = await _decider(asker, task_id, request)
    return await asker.client.resolve(task_id, happened=happened, result=result, **who)


@operation("GET /dead-letters")
async def dead_letters(
    asker: Asker, agent: str | None = None, cause: str | None = None, limit: Limit = 20
) -> Any:
    """List the dead letters by agent and cause, with up to `limit` of each group.

    `agent` and `cause` narrow the list.
    """
    return await asker.client.dead_letters(agent=agent, cause=cause, limit=limit)


@operation("GET /letters")
async def letters(
    asker: Asker,
    search: str = "",
    agent: str = "",
    cause: str = "",
    after: str = "",
    limit: Limit = 50,
) -> Any:
    """Return a page of up to `limit` dead letters.

    `search`, `agent` and `cause` narrow the list. For the next page, give this page's `next` as
    `after`.
    """
    labels = {name: text for name, text in {"agent": agent, "cause": cause}.items() if text}
    return await asker.letters.page(search, labels, after, limit)


@operation("GET /dead-letters/{letter_id}")
async def dead_letter(asker: Asker, letter_id: str) -> Any:
    """Return one dead letter, with its original record."""
    return await asker.client.dead_letter(letter_id)


@operation("POST /dead-letters/redrive", "operator")
async def redrive(
    asker: Asker, ids: tuple[str, ...] = (), agent: str | None = None, cause: str | None = None
) -> Any:
    """Run dead letters again: those with the `ids`, or else all of an `agent` or a `cause`."""
    if bool(ids) == bool(agent or cause):
        raise SteplineError("Give ids, or else an agent or a cause.")
    return await asker.client.redrive(ids, by=asker.user.name, agent=agent, cause=cause)


@operation("POST /dead-letters/dismiss", "operator")
async def dismiss(
    asker: Asker, ids: tuple[str, ...] = (), agent: str | None = None, cause: str | None = None
) -> Any:
    """Take dead letters off the list: those with the `ids`, or all of an `agent` or a `cause`."""
    if bool(ids) == bool(agent or cause):
        raise SteplineError("Give ids, or else an agent or a cause.")
    return await asker.client.dismiss(ids, by=asker.user.name, agent=agent, cause=cause)


@operation("GET /replays")
async def replays(asker: Asker) -> Any:
    """List the latest replays."""
    return await launching.latest(asker.client._servers)


@operation("GET /replays/{replay_id}")
async def replay(
    asker: Asker, replay_id: str, start: Annotated[int, Field(ge=0)] = 0, limit: Limit = 25
) -> Any:
    """Return one replay, with up to `limit` of its changes and tasks from the number `start` on."""
    servers = asker.client._servers
    found = await launching.one(servers, replay_id)
    return found | {
        "changes": await launching.changes(servers, replay_id, start, limit),
        "tasks": await launching.tasks(servers, replay_id, start, limit),
    }


@operation("POST /replays", "operator")
async def start_replay(asker: Asker, selection: Selection, only_plan: bool = False) -> Any:
    """Plan a replay and start it. With `only_plan`, return the plan and its `plan_id` instead.

    The keys of `selection` mean what the options of `stepline replay` mean.
    """
    name = agent_name(asker.app, selection.agent)
    async with planning.planned(asker.client._servers, asker.app, name, selection) as plan:
        report = plan.report()
        rebuilt, replay_id = (None, None) if only_plan else await plan.carry_out(asker.user.name)
        plan_id = await plan.draft() if only_plan and not plan.needs_rebuild else None
    return {"plan": report, "rebuilt": rebuilt, "id": replay_id, "plan_id": plan_id}


@operation("POST /replays/{replay_id}/start", "operator")
async def start_plan(asker: Asker, replay_id: str) -> Any:
    """Start exactly the plan whose `plan_id` is in the path. A plan can be started for an hour."""
    await launching.start(asker.client._servers, replay_id, asker.user.name)
    return {"id": replay_id}


@operation("POST /replays/{replay_id}/cancel", "operator")
async def cancel_replay(asker: Asker, replay_id: str) -> None:
    """Start no more of a replay's tasks. Those that have begun go on."""
    await launching.cancel(asker.client._servers, replay_id, asker.user.name)


@operation("GET /contracts")
async def contracts(asker: Asker) -> Any:
    """Return, for each tool, how its replies broke its contract and which fields are new."""
    return await asker.client.contracts()


@operation("POST /contracts/{tool}/retry", "operator")
async def retry_unconfirmed(asker: Asker, tool: str) -> Any:
    """Retry the tasks that ended because this tool's replies broke its contract."""
    return await asker.client.retry_unconfirmed(tool, by=asker.user.name)


@operation("POST /contracts/{tool}/acknowledge", "operator")
async def acknowledge(asker: Asker, tool: str) -> None:
    """Forget what has been reported for this tool."""
    await asker.client.acknowledge_contract(tool)


@operation("GET /costs")
async def costs(asker: Asker, days: int = 7, agent: str | None = None) -> Any:
    """Return the tokens and cost of the last `days`, of all agents or of one `agent`."""
    return await asker.client.costs(days=days, agent=agent)


# The subject is in the body, since a proxy would log a query.
@operation("POST /subjects/erase", "operator")
async def erase(
    asker: Asker, user: str | None = None, key: str | None = None, only_plan: bool = False
) -> Any:
    """Erase a customer, named by `user` or by event `key`, and return a receipt.

    With `only_plan`, return what would be removed and change nothing.
    """
    if only_plan:
        return await asker.client.plan_erasure(user=user, key=key)
    return await asker.client.erase(user=user, key=key, by=asker.user.name)


@operation("POST /subjects/export", "operator")
async def export(asker: Asker, user: str | None = None, key: str | None = None) -> Any:
    """Return all that Stepline holds on a customer, named by `user` or by event `key`."""
    return await asker.client.export(user=user, key=key)
