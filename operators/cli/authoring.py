"""Commands for someone who is writing an agent."""

import asyncio
import dataclasses
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stepline.schemas.errors import SteplineError

from .output import app_argument, json_option, parse_json, shown, to_json

if TYPE_CHECKING:
    from stepline.schemas.definitions import App
    from stepline.state.journal.entries import Entry
    from stepline.tools.calls import ReadyTool

_STARTER = Path(__file__).parents[1] / "starter"


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
def init(folder: Path) -> None:
    """Write a small project that runs as it stands."""
    files = [file for file in _STARTER.iterdir() if file.is_file()]
    if taken := sorted(file.name for file in files if (folder / file.name).exists()):
        raise SteplineError(f"{folder} already has {', '.join(taken)}. Name a new folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, folder / file.name)
    except OSError as error:
        raise SteplineError(f"Cannot write to {folder}: {error.strerror}.") from None
    click.echo(f"Wrote {', '.join(sorted(file.name for file in files))} to {folder}.")
    click.echo("In that folder, start with: stepline try app.yaml tickets.jsonl")


@click.command("try")
@app_argument
@click.argument("event")
@click.option("--agent", help="Which agent, if the app has several.")
@click.option("--key", help="The event's Kafka key.")
@click.option("--user", help="Whom the task acts for, as in the header stepline-user.")
@click.option("--tenant", help="As in the header stepline-tenant.")
@click.option("--send-writes", is_flag=True, help="Really send writes, asking for approvals here.")
@json_option
def try_event(
    app: "App",
    event: str,
    agent: str | None,
    key: str | None,
    send_writes: bool,
    as_json: bool,
    **who: Any,
) -> None:
    """Run one event with no servers, and print each step.

    EVENT is JSON, or a file whose first event is taken. The model and read tools are really
    called. Sleeps are skipped.
    """
    from stepline.operators.trials.simulation import Simulation, identity_headers
    from stepline.schemas.support import logs

    from . import timeline

    def print_entry(entry: "Entry") -> None:
        if entry.KIND not in ("outcome", "answer") and (send_writes or entry.KIND != "intent"):
            text = timeline.describe(entry, 300)
            click.echo(f"{shown(entry.path.removeprefix('/')):<20}  {text}", err=as_json)

    def approve(request: Any) -> bool:
        call = shown(f"{request['tool']}({to_json(request['arguments'])})")
        return not send_writes or click.confirm(f"Approve {call}?", err=True)

    logs.configure("error")  # Each step says what the warnings would.
    data = _one_event(event)
    simulation = Simulation(app, agent, approve=approve, on_entry=print_entry, describe_first=True)
    if not send_writes:
        simulation.replace_tools = _withhold_writes
    result = asyncio.run(simulation.run(data, key, identity_headers(**who)))
    if as_json:
        click.echo(to_json(dataclasses.asdict(result)))
    else:
        click.echo(f"{result.status}: {shown(result.reason or result.output)}")
    sys.exit(result.status not in ("completed", "filtered", "skipped"))


def _one_event(given: str) -> Any:
    from stepline.producers.files.formats import read_events

    if given.lstrip()[:1] in ("{", "[", '"'):
        return parse_json(given, "EVENT")
    for _, event in read_events(Path(given)):
        return event
    raise SteplineError(f"{given} holds no event.")


def _withhold_writes(tools: "dict[str, ReadyTool]") -> None:
    from stepline.operators.trials import stand_ins

    for tool in tools.values():
        if tool.definition.effect == "write":
            stand_ins.withhold(tool)


COMMANDS = (init, try_event)
