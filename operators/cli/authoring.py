"""Commands for someone who is writing an agent."""

import asyncio
import dataclasses
import json
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from stepline.schemas.errors import SteplineError

from .output import app_argument, json_option, parse_json, shown, to_json, with_task

if TYPE_CHECKING:
    from stepline.schemas.definitions import App
    from stepline.state.journal.entries import Entry
    from stepline.tools.calls import ReadyTool

_STARTER = Path(__file__).parents[1] / "starter"
# By each folder of starter/: the arguments of `stepline try`, and the extra that it needs.
_TEMPLATES = {
    "help-desk": ("app.yaml tickets.jsonl", None),
    "market-watch": ("app.yaml prices.jsonl --key ACME", None),
    "existing-agent": ("app:app tickets.jsonl", "pydantic-ai"),
}


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option(
    "--template",
    type=click.Choice(list(_TEMPLATES)),
    default="help-desk",
    show_default=True,
    help="Which project to write.",
)
def init(folder: Path, template: str) -> None:
    """Write a small project that runs as it stands, with no API key.

    The files go into FOLDER, by default the current one. No file is overwritten. Each template
    comes with sample events and a test:

    \b
    help-desk       Looks up an order, and replies on the ticket.
    market-watch    Remembers each symbol's price, and alerts on a move.
    existing-agent  Runs a Pydantic AI agent, with an approved refund.
    """
    arguments, extra = _TEMPLATES[template]
    files = [file for file in (_STARTER / template).iterdir() if file.is_file()]
    if taken := sorted(file.name for file in files if (folder / file.name).exists()):
        raise SteplineError(f"{folder} already has {', '.join(taken)}. Name a new folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, folder / file.name)
    except OSError as error:
        raise SteplineError(f"Cannot write to {folder}: {error.strerror}.") from None
    click.echo(f"Wrote {', '.join(sorted(file.name for file in files))} to {folder}.")
    if extra:
        click.echo(
            f"It needs Stepline's `{extra}` extra. If you do not have that yet, add it "
            f'as in: pip install ".[{extra}]"'
        )
    click.echo(f"In that folder, start with: stepline try {arguments}")


@click.command("try")
@app_argument
@click.argument("event", required=False)
@click.option(
    "--task", metavar="ID", help="In place of EVENT, run the journal of this task or event ID."
)
@click.option(
    "--go-on",
    is_flag=True,
    help="With --task, also run the failed step and what follows. The model, reads and steps are"
    " then really called.",
)
@click.option(
    "--pdb",
    "debug",
    is_flag=True,
    help="Open the debugger at the first exception of a handler, step or tool.",
)
@click.option("--raw", is_flag=True, help="EVENT is a file with one record's value, as on Kafka.")
@click.option("--agent", help="Which agent, if the app has several.")
@click.option("--key", help="The event's Kafka key.")
@click.option("--user", help="Whom the task acts for, as in the header stepline-user.")
@click.option("--tenant", help="The task's tenant, as in the header stepline-tenant.")
@click.option("--send-writes", is_flag=True, help="Really send writes, asking for approvals here.")
@json_option
def try_event(
    app: "App",
    event: str | None,
    task: str | None,
    go_on: bool,
    debug: bool,
    raw: bool,
    agent: str | None,
    key: str | None,
    send_writes: bool,
    as_json: bool,
    **who: Any,
) -> None:
    """Run one event with no servers, and print each step.

    EVENT is JSON, or a file whose first event is taken. The model and read tools are really called.
    Writes are not sent, sleeps are skipped, and nothing is published.

    With `--task`, your code gets the results in that task's journal, and stops where they end. No
    model, tool or step is called, and the real task is not changed.
    """
    from stepline.operators.trials import real_tasks
    from stepline.operators.trials.simulation import Simulation, identity_headers
    from stepline.schemas.support import logs
    from stepline.tools.kinds.functions import on_exception

    from . import timeline

    def print_entry(entry: "Entry") -> None:
        if entry.KIND not in ("outcome", "answer") and (send_writes or entry.KIND != "intent"):
            text = timeline.describe(entry, 300)
            click.echo(f"{shown(entry.path.removeprefix('/')):<20}  {text}", err=as_json)

    def approve(request: Any) -> bool:
        call = shown(f"{request['tool']}({to_json(request['arguments'])})")
        return not send_writes or click.confirm(f"Approve {call}?", err=True)

    logs.configure("error")  # Each step says what the warnings would.
    if (event is None) == (task is None) or (task and send_writes) or (go_on and not task):
        raise click.UsageError(
            "Give EVENT or --task. --send-writes goes with the first, and --go-on with the second."
        )
    simulation = Simulation(app, agent, approve=approve, on_entry=print_entry, describe_first=True)
    if not send_writes:
        simulation.replace_tools = _withhold_writes
    if debug:
        on_exception.set(_debugger())
    if task:
        fetch = partial(real_tasks.checkpoint_of, retries_failure=go_on)
        checkpoint = with_task(task, lambda client, task_id: fetch(client._servers, task_id))
        simulation.agent, simulation.only_replays = real_tasks.agent_of(app, checkpoint), not go_on
        simulation.model = None if go_on else _no_model
        for entry in real_tasks.entries_of(checkpoint):
            if entry.KIND not in ("published", "note", "intent"):
                print_entry(entry)
        result = asyncio.run(simulation.resume(checkpoint))
    else:
        data = _bytes_in(Path(str(event))) if raw else _one_event(str(event))
        result = asyncio.run(simulation.run(data, key, identity_headers(**who)))
    if as_json:
        result.journal = None
        click.echo(to_json({k: v for k, v in dataclasses.asdict(result).items() if k != "journal"}))
    else:
        click.echo(f"{result.status}: {shown(result.reason or result.output)}")
    sys.exit(result.status not in ("completed", "filtered", "skipped"))


def _debugger() -> Callable[[BaseException], None]:
    import pdb
    import traceback

    seen: list[BaseException] = []

    def post_mortem(error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if not seen:  # Each retry would stop here again.
            seen.append(error)
            click.echo("".join(traceback.format_exception(error)))
            pdb.post_mortem(error.__traceback__)

    return post_mortem


async def _no_model(*_: object) -> NoReturn:
    raise AssertionError("a replay asks no model")


def _bytes_in(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SteplineError(f"Cannot read {path}: {error.strerror}.") from None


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
        if tool.definition.effect == "write" and not tool.definition.publish:
            stand_ins.withhold(tool)


@click.command()
@app_argument
@click.option("--title", default="Stepline app", help="The document's title.")
def asyncapi(app: "App", title: str) -> None:
    """Print an AsyncAPI 3 document of the app's topics.

    It has every topic that the app reads or writes, with the schemas that the app states. It does
    not ask the registry, or include the files that a schema refers to.
    """
    from stepline.operators.asyncapi import document

    click.echo(json.dumps(json.loads(to_json(document(app, title))), indent=2))


COMMANDS = (init, try_event, asyncapi)
