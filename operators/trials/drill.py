"""Sends generated records through an agent with a tight window, and counts them at each hop."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from stepline.agents.models import routes, tokens
from stepline.operators import diagnosis
from stepline.schemas.definitions import Agent, App, Contract, ContractField, RecordList, Records
from stepline.schemas.definitions.access import IdentityRules
from stepline.schemas.errors import Refused, SteplineError
from stepline.tools.calls import ReadyTool
from stepline.tools.contracts.check import ContractCheck
from stepline.tools.contracts.pointers import parts_of
from stepline.tools.downstream.transport import Transport
from stepline.tools.kinds.invoker import Attempt, Invoker, RawReply

from . import probe, stand_ins
from .simulation import Simulation, agent_name
from .trial_model import TrialModel

RECORDS = 100
_PAGE = 20
_TIGHT_WINDOW = 2500
_TEXTS = [
    "delivered on time",
    "delayed at customs",
    "订单已发货",
    "note with \x00 inside",
    'says "no"',
]
_LOOSENED: dict[str, Any] = {"bind": {}, "requires": [], "cache": None, "job": None}


async def drill(
    app: App, agent: str | None, tool: str | None, *, offline: bool, probe_tokens: int
) -> dict[str, Any]:
    name = agent_name(app, agent)
    own = app.agents[name]
    if own.model is None or own.handler:
        raise SteplineError(f"'{name}' has no model loop, so there is nothing to drill.")
    source = _source(app, own, tool)
    tight = _tightened(app, own, source)
    async with contextlib.aclosing(Transport()) as transport:
        real = None if offline else routes.connect(own.preferred_models[0], transport)
        simulation = Simulation(
            app.model_copy(update={"agents": {name: tight}}),
            name,
            TrialModel(real, source, {}),
            lambda tools: _replace(tools, source),
            approve=lambda _: True,
        )
        event = _document(tight.records, _records(tight.records, {})) if tight.records else {}
        result = await simulation.run(event, None)
        if result.status == "waiting":
            raise SteplineError(f"The drill cannot go on, because {result.reason}. Try --offline.")
        caps = (
            await probe.find_caps(own.preferred_models[0], transport, probe_tokens)
            if real and probe_tokens
            else None
        )
    report = diagnosis.diagnose(simulation.journal)
    arrived = bool(report["lists"]) and not report["lists"][0]["never_received"]
    passed = arrived and not report["lost"] and not (caps and caps["problem"])
    outcome = {"status": result.status, "reason": result.reason}
    return {"passed": passed, **outcome, **report, "probe": caps}


def _source(app: App, agent: Agent, chosen: str | None) -> str | None:
    """The tool to drill, or None for the event's own list."""
    tools = [name for name in agent.tools if app.tools[name].records]
    if chosen in tools or (chosen is None and (tools or agent.records)):
        return chosen or next(iter(tools), None)
    known = ", ".join(tools) or "none"
    raise SteplineError(f"A drill needs a tool or an event with `records`. Such tools: {known}.")


def _tightened(app: App, agent: Agent, source: str | None) -> Agent:
    """The agent with a window that its records overflow, and without rules on real events."""
    first = agent.preferred_models[0]
    offered = [[app.tools[name].description, app.tools[name].parameters] for name in agent.tools]
    offered = [[text, schema if isinstance(schema, dict) else {}] for text, schema in offered]
    window = _TIGHT_WINDOW + 2 * tokens.most_in([agent.instructions, offered])
    window = min(window, first.context_tokens or window)
    changes: dict[str, Any] = dict.fromkeys(
        ["event_schema", "filter", "task_type", "fallback", "memory", "attachments"]
    )
    changes |= {
        "event_id": [],
        "identity": IdentityRules(),
        "records": None if source else agent.records,
    }
    model = first.model_copy(update={"context_tokens": window, "max_output_tokens": None})
    return agent.model_copy(update=changes | {"model": model})


def _put(document: Any, pointer: str, value: Any) -> Any:
    if not pointer:
        return value
    *parents, last = parts_of(pointer)
    node = document
    for part in parents:
        node = node.setdefault(part, {}) if isinstance(node, dict) else {}
    if isinstance(node, dict):
        node[last] = value
    return document


def _records(spec: RecordList, fields: Mapping[str, ContractField]) -> list[Any]:
    pointers = [field.path for field in fields.values() if field.path]
    pointers = pointers or [f"/{name}" for name in (*spec.key_fields, "note")]
    records = []
    for number in range(1, RECORDS + 1):
        record: dict[str, Any] = {}
        for place, pointer in enumerate(pointers):
            _put(record, pointer, _TEXTS[(number + place) % len(_TEXTS)])
        _put(
            record,
            pointers[-1],
            "A longer text, so that it takes several batches. " * 2 + _TEXTS[number % len(_TEXTS)],
        )
        records.append(_put(record, spec.id, f"drill-{number:03}"))
    return records


def _document(spec: RecordList, items: list[Any]) -> Any:
    document = _put({}, spec.items, items)
    return _put(document, spec.total, RECORDS) if spec.total else document


@dataclasses.dataclass
class _Source(Invoker):
    """Serves the records in the tool's own style of paging."""

    spec: Records
    left: list[Any]

    def check(self, arguments: dict[str, Any]) -> None: ...

    async def invoke(self, attempt: Attempt) -> RawReply:
        turn, size = self.spec.next, _PAGE if self.spec.next else RECORDS
        page, self.left = self.left[:size], self.left[size:]
        body, headers = _document(self.spec, page), {}
        if self.spec.total_header:
            headers[self.spec.total_header.lower()] = str(RECORDS)
        if turn and self.left:
            link = f"?left={len(self.left)}"
            headers["link"] = f'<{link}>; rel="next"'
            if pointer := turn.cursor or turn.url:
                _put(body, pointer, link)
        return RawReply(body, headers=headers)


def _replace(tools: dict[str, ReadyTool], source: str | None) -> None:
    def refuse(**_: Any) -> None:
        raise Refused("This tool is not available now.")

    for name, tool in tools.items():
        if name == source and tool.definition.records:
            spec = tool.definition.records.model_copy(update={"limit": None, "expected": None})
            listed = tool.contract.editions[-1].fields or {}
            # Generated values cannot satisfy a schema or a rule, so only the mapping is kept.
            fields = {key: ContractField(path=f.path, optional=True) for key, f in listed.items()}
            tool.contract = ContractCheck(Contract(fields=fields or None))
            tool.invoker, tool.credentials = _Source(spec, _records(spec, fields)), None
            tool.definition = tool.definition.model_copy(update=_LOOSENED | {"records": spec})
        elif tool.definition.effect == "write":
            stand_ins.withhold(tool)
        else:
            stand_ins.replace(tool, refuse)
