"""Passes saved and derived replies through the real gateway and agent."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from stepline.agents.models import routes
from stepline.schemas.definitions import App, ContractField, loading
from stepline.schemas.definitions.rehearsal import Rehearsal, Sample
from stepline.schemas.errors import Refused, SteplineError
from stepline.schemas.support import exact_json, withheld
from stepline.state.journal.entries import Entry, Intent
from stepline.tools.calls import ReadyTool
from stepline.tools.catalogue import Catalogue
from stepline.tools.contracts.generated import GeneratedCheck
from stepline.tools.kinds.invoker import RawReply
from stepline.tools.recording import calls_in

from . import derivation, stand_ins
from .derivation import Case, Derivation
from .simulation import Result, Simulation, agent_name, identity_headers, is_in_outage
from .trial_model import TrialModel

_FAILURE_PATHS = {"stop": "failed", "ask": "waiting"}


@dataclass(slots=True)
class Row:
    """One sample's trial. It passed if there are no `misses`."""

    tool: str
    kind: str
    sample: str
    expected: str
    status: str
    misses: list[str] = field(default_factory=list)


def sample_files(app: object, given: Sequence[Path]) -> list[Path]:
    beside = Path(str(app)).parent if Path(str(app)).is_file() else Path()
    places = given or [beside / "rehearsals"]
    patterns = ("*.yaml", "*.yml", "*.json")
    files = [
        f
        for p in places
        for f in (sorted(f for s in patterns for f in p.glob(s)) if p.is_dir() else [p])
    ]
    if not files or (not given and not places[0].is_dir()):
        raise SteplineError(
            f"There are no samples in {places[0]}. Save some there, or name a file."
        )
    return files


async def rehearse(
    app: App,
    files: Iterable[Path],
    *,
    offline: bool,
    on_row: Callable[[Row], None] = lambda _: None,
) -> list[Row]:
    rehearsals = [loading.load_file(file, Rehearsal) for file in files]
    rows = []
    async with contextlib.aclosing(Catalogue(app)) as catalogue:
        for rehearsal in rehearsals:
            stage = _Stage(catalogue, rehearsal, offline)
            for case in stage.cases():
                rows.append(await stage.play(case))
                on_row(rows[-1])
    return rows


class _Stage:
    def __init__(self, catalogue: Catalogue, rehearsal: Rehearsal, offline: bool) -> None:
        self._app = app = catalogue.app
        self._rehearsal = rehearsal
        self._name = agent_name(app, rehearsal.agent)
        agent = app.agents[self._name]
        for tool in {rehearsal.tool, *rehearsal.other_replies} - {*app.tools_used_by(self._name)}:
            raise SteplineError(f"The samples name the tool '{tool}', which '{self._name}' lacks.")
        self._tool = catalogue.tools[rehearsal.tool]
        self._real: routes.Route | None = None
        if agent.model and not offline:
            self._real = routes.connect(agent.preferred_models[0], catalogue.transport)

    def cases(self) -> Iterator[Case]:
        for sample in self._rehearsal.samples:
            yield Case("saved", sample.name, sample.reply, sample.expect.data, sample)
            if not sample.derive:
                continue
            records = self._tool.definition.records
            items = records.items if records else None
            yield from Derivation(
                sample, self._fields(sample, items), self._rehearsal.arguments, items
            ).cases()

    def _fields(self, sample: Sample, items: str | None) -> dict[str, ContractField]:
        """The listed fields. A tool that lists none shows the model all that it gets."""
        edition = self._tool.contract.edition_for(_raw(sample, sample.reply))
        if edition and edition.fields is not None:
            return edition.fields
        if isinstance(contract := self._tool.contract, GeneratedCheck):
            return derivation.probed_fields(
                sample, items, lambda body: contract.is_as_documented(_raw(sample, body))
            )
        schema = self._tool.contract.result_schema
        names = schema.get("properties") or (sample.reply if isinstance(sample.reply, dict) else {})
        return {
            name: ContractField(
                path=f"/{name}",
                optional="properties" in schema and name not in schema.get("required", ()),
                null_means="null" if {"type": "null"} in _options(schema, name) else None,
            )
            for name in names
        }

    def _failure_status(self) -> str:
        tool = self._tool.definition
        path = tool.contract.on_failure if tool.contract else ""
        if tool.effect == "write" or path == "ask":
            return "waiting"
        return (
            "completed" if tool.optional else _FAILURE_PATHS.get(path, "insufficient_information")
        )

    def _replace(self, case: Case, tools: dict[str, ReadyTool]) -> None:
        def refuse(**_: Any) -> None:
            raise Refused("This tool has no saved reply.")

        replies = self._rehearsal.other_replies
        for name, tool in tools.items():
            if name == self._rehearsal.tool:
                stand_ins.replace(tool, lambda **_: _raw(case.sample, case.reply))
                tool.definition = tool.definition.model_copy(update={"requires": []})
            elif name in replies:
                stand_ins.replace(tool, lambda _reply=replies[name], /, **_: _reply)
            elif tool.definition.effect == "write":
                stand_ins.withhold(tool)
            else:
                stand_ins.replace(tool, refuse)

    async def play(self, case: Case) -> Row:
        rehearsal, entries = self._rehearsal, list[Entry]()
        model = TrialModel(self._real, rehearsal.tool, rehearsal.arguments)
        simulation = Simulation(
            self._app,
            self._name,
            model,
            lambda tools: self._replace(case, tools),
            approve=lambda request: request["kind"] == "approval" or None,
            on_entry=entries.append,
            starts_at=_milliseconds(rehearsal.now) if rehearsal.now else None,
        )
        headers = identity_headers(rehearsal.user, rehearsal.tenant)
        result = await simulation.run(rehearsal.event, rehearsal.key, headers)
        if is_in_outage(result):
            raise SteplineError(
                f"The rehearsal cannot go on, because {result.reason}. Try --offline."
            )
        name = case.name if case.kind == "saved" else f"{case.sample.name}: {case.name}"
        row = Row(rehearsal.tool, case.kind, name, "", result.status)
        self._judge(row, case, result, entries)
        if any(derivation.CANARY.encode() in body for body in model.bodies):
            row.misses.append("an unlisted field reached the model")
        return row

    def _judge(self, row: Row, case: Case, result: Result, entries: list[Entry]) -> None:
        call = next((end.given() for end in calls_in(entries) if end.tool == row.tool), {})
        expect, data, error = case.sample.expect, case.data, case.sample.expect.error
        phrases = expect.must_not_say if case.kind == "saved" else []
        row.expected = expect.status
        if data is derivation.NO_SUCCESS and "error" in call:
            data, error = call["data"], call["error"]
        elif data is derivation.UNCONFIRMED and withheld.is_in(call.get("data")):
            data = call["data"]  # A generated tool goes on without the field.
            phrases = self._rehearsal.must_not_say_unconfirmed
        elif data in (derivation.UNCONFIRMED, derivation.NO_SUCCESS):
            data, row.expected = None, self._failure_status()
        # A rule may hand a derived reply to a person in place of the failure path.
        if case.kind != "saved" and data is None and result.status == "waiting" and result.requests:
            row.expected = "waiting"
        if data is None:
            phrases = [*phrases, *self._rehearsal.must_not_say_unconfirmed]

        if result.status != row.expected:
            row.misses.append(
                f"it ended as {result.status}: {result.reason or 'the reply was accepted'}"
            )
        if call.get("error") != error:
            row.misses.append(f"the business error was {call.get('error')}, not {error}")
        elif exact_json.digest(call.get("data")) != exact_json.digest(
            (data or {}) if error else data
        ):
            row.misses.append(f"the model got {exact_json.dumps(call.get('data')).decode()}")
        written = [entry.arguments for entry in entries if isinstance(entry, Intent)]
        said = exact_json.dumps([result.output, written]).decode().casefold()
        row.misses += [f"it said {phrase!r}" for phrase in phrases if phrase.casefold() in said]


def _options(schema: dict[str, Any], name: str) -> list[Any]:
    return list(schema.get("properties", {}).get(name, {}).get("anyOf", ()))


def _raw(sample: Sample, body: Any) -> RawReply:
    return RawReply(body, sample.http_status, {k.lower(): v for k, v in sample.headers.items()})


def _milliseconds(moment: datetime) -> int:
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
