"""Commands that look at tasks."""

from typing import TYPE_CHECKING, Any

import click

from stepline.operators.cli.decisions import print_request
from stepline.operators.cli.output import (
    describe_entry,
    json_option,
    print_table,
    shown,
    to_json,
    with_client,
)

if TYPE_CHECKING:
    from stepline.operators.client import Client

_STATUSES = [
    *("queued", "ready", "running", "stalled", "waiting"),
    *("completed", "insufficient_information", "failed", "cancelled"),
]
_COLUMNS = ["task_id", "event_id", "status", "step", "owner", "why"]


@click.group()
def tasks() -> None:
    """Look at tasks, and cancel, retry or resolve them."""


@tasks.command("list")
@click.option("--agent", help="Only this agent's tasks.")
@click.option("--status", type=click.Choice(_STATUSES), help="Only tasks with this status.")
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True)
@json_option
def list_tasks(agent: str | None, status: str | None, limit: int, as_json: bool) -> None:
    """List unfinished tasks, then finished ones, each newest first."""
    found = with_client(lambda client: client.tasks(agent=agent, status=status, limit=limit))
    if as_json:
        return click.echo(to_json(found))
    if not found:
        return click.echo("No tasks.")
    header = [name.replace("_", " ").upper() for name in _COLUMNS]
    print_table([header, *([shown(task[name], 200) for name in _COLUMNS] for task in found)])
    if len(found) == limit:
        click.echo(f"Showing {limit}; --limit shows more.", err=True)
    return None


@tasks.command()
@click.argument("reference", metavar="ID")
@json_option
def show(reference: str, as_json: bool) -> None:
    """Show a task and its journal, by task ID or event ID."""

    async def read(client: "Client") -> dict[str, Any]:
        first, *others = await client.find(reference)
        if others:
            choices = "\n".join([first, *others])
            raise click.ClickException(f"This event has several tasks. Show one of:\n{choices}")
        return await client.task(first)

    task = with_client(read)
    if as_json:
        return click.echo(to_json(task))
    journal, outcome, requests = task.pop("journal"), task.pop("outcome"), task.pop("requests")
    task["output"] = outcome and outcome["output"]
    print_table([[name, shown(value, 2000)] for name, value in task.items()])
    click.echo("" if journal else "\nIts journal has expired.")
    print_table(
        [
            [
                e["at"],
                shown(e["path"].removeprefix("/")),
                describe_entry(e["kind"], e["value"], 120),
            ]
            for e in journal
        ]
    )
    for request in requests:
        print_request(request)
    return None
