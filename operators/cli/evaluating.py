"""Commands that check a prompt against saved cases, and make cases of real tasks."""

import asyncio
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stepline.schemas.errors import SteplineError

from .output import app_argument, json_option, money, print_table, shown, to_json, with_client

if TYPE_CHECKING:
    from stepline.operators.client import Client
    from stepline.schemas.definitions import App

Report = dict[str, Any]
_FILE = click.Path(dir_okay=False, path_type=Path)
_ENDINGS = ["completed", "insufficient_information", "failed"]
_MARKS_IN_A_LINE = 50


@click.command("eval")
@app_argument
@click.argument("file", metavar="CASES", type=_FILE)
@click.option("--agent", help="Which agent, if the app has several and a case names none.")
@click.option(
    "--repeat", type=click.IntRange(1, 1000), default=1, help="How often to run each case."
)
@click.option(
    "--pass-rate",
    type=click.FloatRange(0, 1),
    default=1.0,
    show_default=True,
    help="The share of all runs that must pass.",
)
@click.option(
    "--jobs",
    type=click.IntRange(1, 200),
    default=8,
    show_default=True,
    help="How many runs go side by side.",
)
@click.option("--save", type=_FILE, help="Write this run to a file, for --compare.")
@click.option(
    "--compare",
    type=_FILE,
    help="Show what changed since this saved run. A change alone is no failure.",
)
@click.option("--junit", type=_FILE, help="Write JUnit XML to this file.")
@json_option
def evaluate(app: "App", file: Path, as_json: bool, **options: Any) -> None:
    """Check an agent against saved cases, with no servers.

    Only the model is called, and no write is sent. The exit status is 1 if too few runs pass.

    CASES is a file with one JSON object per line. Only `event` is required:

    \b
    event    The event.
    events   Later events of a conversation, each as [seconds, event].
    tools    By tool name, the raw reply to every call.
    expect   A rule over status, output and calls. By default,
             status == "completed".
    name     Names the case in reports. By default, a hash.
    agent    Which agent runs.
    key, user, tenant, headers, memory, now
             The event's key, identity and headers, its key's memory,
             and the time at which it runs.
    results, steps
             Checked results, as `stepline tasks export` writes them.
    """
    from stepline.operators.evaluation import cases, reporting, running
    from stepline.schemas.support import logs

    logs.configure("error")
    found, evaluation = cases.read(file), running.Evaluation(app, options["agent"])
    for line, case in found.values():
        try:
            evaluation.check(case)
        except SteplineError as error:
            raise SteplineError(f"{file}:{line}: {error}") from None
    # Before any money is spent.
    earlier = reporting.saved(options["compare"]) if options["compare"] else None
    for target in filter(None, (options["save"], options["junit"])):
        _write(target, b"", "ab")
    total, done = len(found) * options["repeat"], 0

    def tick(trial: running.Trial) -> None:
        nonlocal done
        done += 1
        count = f" {done} of {total}\n" if done % _MARKS_IN_A_LINE == 0 or done == total else ""
        click.echo(("x" if trial.miss else ".") + count, nl=False, err=True)

    trials = asyncio.run(evaluation.run(found, options["repeat"], options["jobs"], tick))
    report = reporting.of(trials, options["pass_rate"])
    if options["save"]:
        _write(options["save"], to_json(report).encode() + b"\n")
    if options["junit"]:
        _write(options["junit"], reporting.as_junit(report, file.stem))
    report["comparison"] = earlier and reporting.comparison(earlier, report)
    if as_json:
        click.echo(to_json(report))
    else:
        _print(report, file, options["pass_rate"])
    sys.exit(not report["is_met"])


def _write(path: Path, content: bytes, mode: str = "wb") -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(content)
    except OSError as error:
        raise SteplineError(f"Cannot write {path}: {error.strerror}.") from None


def _print(report: Report, file: Path, pass_rate: float) -> None:
    for trial in (trial for trial in report["trials"] if trial["miss"]):
        click.echo(shown(f"{file}:{trial['line']} ({trial['case']}): {trial['miss']}"))
        titles = {"output": "output", "calls": "calls", "unanswered": "the case has no result for"}
        print_table(
            [[f"  {title}", shown(trial[k], 300)] for k, title in titles.items() if trial[k]]
        )
    if comparison := report["comparison"]:
        _print_comparison(comparison)
    if unanswered := sum(bool(t["unanswered"] and not t["miss"]) for t in report["trials"]):
        click.echo(f"{unanswered} passed although a read or step had no result; --json names it.")
    needed = f" ({pass_rate:.0%} must)" if pass_rate < 1 else ""
    click.echo(
        f"{report['passed']} of {report['total']} passed{needed}. "
        f"{report['tokens']} tokens, cost {money(report['cost'])}."
    )


def _print_comparison(found: Report) -> None:
    for change in found["changes"]:
        click.echo(shown(f"Changed: {change['case']}"))
        sides = ((part, side) for part in change["differs"] for side in ("before", "after"))
        print_table([[f"  {part}", side, shown(change[side][part], 300)] for part, side in sides])
    tokens, cost = found["tokens"], found["cost"]
    click.echo(
        f"Against the saved run: {len(found['changes'])} changed, {len(found['new_cases'])} new, "
        f"{len(found['removed_cases'])} removed. Tokens {tokens['before']:.0f} to "
        f"{tokens['after']:.0f}, cost {money(cost['before'])} to {money(cost['after'])}."
    )


@click.command()
@click.argument("references", metavar="[ID]...", nargs=-1)
@click.option("--agent", help="Without IDs, take only this agent's tasks.")
@click.option(
    "--status",
    type=click.Choice(_ENDINGS),
    default="completed",
    show_default=True,
    help="Without IDs, take tasks with this status.",
)
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    default=20,
    show_default=True,
    help="Without IDs, take this many.",
)
def export(references: tuple[str, ...], agent: str | None, status: str, limit: int) -> None:
    """Print finished tasks as cases for `stepline eval`.

    Each ID is a task ID or an event ID. Without any, the newest tasks are taken. The cases hold
    your customers' data, so read them before you commit them.
    """
    from stepline.operators import reports
    from stepline.operators.evaluation import cases
    from stepline.schemas.wire import task_ids

    async def work(client: "Client") -> None:
        ids = [task_id for reference in references for task_id in await client.find(reference)]
        if not references:
            tasks = await client.tasks(agent=agent, status=status, limit=limit)
            ids = [task["task_id"] for task in tasks]
        if not ids:
            raise SteplineError(f"No task is {status}. Name older ones by their IDs.")
        agents = await client._servers.agents()
        for task_id in ids:
            name = agents[task_ids.split(task_id)[0]]["name"]
            click.echo(
                to_json(cases.of_task(name, *await reports.journal_of(client._servers, task_id)))
            )

    with_client(work)
