"""Shows an app's tools as a model sees them, and tries one read."""

import contextlib
from collections.abc import Mapping
from typing import Any

from stepline.agents.handler.task import Task
from stepline.agents.models import tokens
from stepline.agents.program import offer_of
from stepline.schemas.definitions import App
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import exact_json
from stepline.state.journal.entries import CallFailure, CallResult, Entry
from stepline.tools.catalogue import Catalogue

from .simulation import Simulation, agent_name

# What could keep the trial's event from reaching its one call.
_PLAIN_AGENT: dict[str, Any] = {
    **dict.fromkeys(("event_schema", "filter", "records", "memory", "fallback", "output_schema")),
    **dict.fromkeys(("model", "verdict_schema", "attachments", "task_type")),
    "event_id": [],
}


async def describe(app: App, agent: str | None, only: str | None) -> list[dict[str, Any]]:
    names = app.agents[agent_name(app, agent)].tools if agent else list(app.tools)
    described = []
    async with contextlib.aclosing(Catalogue(app)) as catalogue:
        for name in [_known(only, names)] if only else names:
            tool = catalogue.tools[name]
            await tool.invoker.start()
            offer, source = offer_of(name, tool).offer, tool.definition.described
            text = exact_json.dumps([name, offer.description, offer.parameters]).decode()
            described.append(
                {
                    "name": name,
                    "effect": tool.definition.effect,
                    "fewest_tokens": tokens.fewest(text),
                    "most_tokens": tokens.most_for_tools([offer]),
                    "description": offer.description,
                    "parameters": offer.parameters,
                    "notes": list(dict.fromkeys(source.notes)) if source else [],
                }
            )
    return described


def _known(name: str, names: list[str]) -> str:
    if name not in names:
        raise SteplineError(f"There is no tool '{name}'. Tools: {', '.join(names) or 'none'}.")
    return name


async def try_read(
    app: App,
    agent: str | None,
    name: str,
    arguments: dict[str, Any],
    event: Any,
    headers: Mapping[str, str | None],
) -> dict[str, Any]:
    """Call the real tool through the gateway, with no Kafka and no Redis."""
    tool = app.tools[_known(name, list(app.tools))]
    if tool.effect != "read":
        raise SteplineError(f"'{name}' is a write, and only a read can be tried.")

    async with contextlib.aclosing(Catalogue(app)) as catalogue:  # Names as they are listed.
        arguments = offer_of(name, catalogue.tools[name]).own_arguments(arguments)

    async def handle(task: Task[Any, Any]) -> Any:
        return await task.call(name, **arguments)

    users = (own for own, its in app.agents.items() if name in its.tools)
    chosen = agent_name(app, agent or next(users, next(iter(app.agents))))
    trial = app.agents[chosen].model_copy(
        update=_PLAIN_AGENT | {"handler": handle, "tools": [name]}
    )
    alone = tool.model_copy(update={"requires": [], "max_retries": 0})
    app = app.model_copy(update={"agents": {chosen: trial}, "tools": app.tools | {name: alone}})
    entries: list[Entry] = []
    result = await Simulation(app, on_entry=entries.append, stop_at_wait=True).run(
        event, None, headers
    )
    for entry in entries:
        if isinstance(entry, CallResult):
            return {"status": "ok", "data": entry.data}
        if isinstance(entry, CallFailure):
            return {"status": "error", "cause": entry.cause, "message": entry.reason}
    return {"status": "error", "cause": result.cause or result.status, "message": result.reason}
